"""From a chosen node to a bound pod, or back to the backlog; and evictions."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import count

from msgspec.structs import replace

from moorage.cluster.placed import Placed
from moorage.engine.actions import Abandon, Bind, DeletePod, Evict, Prepare
from moorage.engine.causes import Failure, Refusal
from moorage.engine.placing.placer import Placer
from moorage.engine.state import topics
from moorage.engine.state.clock import Alarms
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Gang, HoldKind, Job, Task
from moorage.framework.binding import Refused
from moorage.framework.step import PluginError
from moorage.jobs.model import STARTS_WITH

_NO_ANNOTATIONS: dict[str, str] = {}
_ERRORS_WITH_ROOM_KEPT = 8  # about a minute of backoff


class Attempts(EnginePart):
    """Pods that we have placed, until each is known to be bound or known not to be."""

    def __init__(
        self,
        state: SharedState,
        placer: Placer,
        review: Callable[[Gang], None],
    ) -> None:
        super().__init__(state)
        self._placer = placer
        self._review = review
        self._numbers = count(1)
        self.open: dict[Task, None] = {}
        """The pods that are assumed: placed by us, and not known to be bound."""
        self._preparing: dict[int, tuple[Job, Sequence[Task]]] = {}
        self._notices: dict[Task, int] = {}
        """For each pod in Permit or PreBind, the backlog's count when it went there."""
        self._rebinds: Alarms[Task] = Alarms()
        """The members of gangs whose binds have failed, and are to be sent again."""
        self.next_time = self._rebinds.next_time

    def start(self, job: Job, tasks: Sequence[Task]) -> None:
        """Commit pods that have just been placed."""
        ledger, attempt = self._ledger, next(self._numbers)
        slow = False
        binds = []
        if job.awaited:
            ledger.set_awaited(job, ())
        job.guests = ()
        self._state.past.started(tasks[0])
        for index, task in enumerate(tasks):
            placed, profile, pod = task.placed, task.profile, task.pod
            assert placed is not None and profile is not None
            annotations = _NO_ANNOTATIONS
            if placed.pod is not pod:
                annotations = dict(placed.pod.annotations.items() - pod.annotations.items())
            if len(tasks) > 1:
                annotations = annotations | {STARTS_WITH: tasks[(index + 1) % len(tasks)].pod.uid}
            task.bind = Bind(
                attempt, placed.pod, placed.node, annotations, profile, task.attempts, task.seen_at
            )
            binds.append(task.bind)
            task.cause, task.placed_at = None, self._clock.now
            self.open[task] = None
            if ledger.arrived(task):
                self._backlog.notify(topics.NEW_KIND_OF_VICTIM)
            if task.ask is not None:
                ledger.settle(task, True)
            if task.gang is not None:
                self._review(task.gang)
        if self._reservations.by_job:
            self._reservations.started(job, tasks)
            for task in tasks:
                self._backlog.wake_overtaken(task)
        try:
            for bind in binds:
                slow |= _reserve(bind)
        except PluginError as error:
            self._fail(job, tasks, error)
            return
        self._backlog.notify(topics.POD_ARRIVED)
        if slow:
            self._preparing[attempt] = job, tasks
            self._notices.update(dict.fromkeys(tasks, self._backlog.notices))
            self._outbox.actions.append(Prepare(attempt, tuple(binds)))
        else:
            self._outbox.actions += binds

    def is_preparing(self, task: Task) -> bool:
        return task.bind is not None and task.bind.attempt in self._preparing

    def is_preparing_gang(self, gang: Gang) -> bool:
        attempts = (self._preparing.get(task.bind.attempt) for task in gang.pending if task.bind)
        return any(each is not None and each[0] is gang for each in attempts)

    def edited(self, task: Task) -> None:
        """If Permit now refuses the pod, it will have judged an old copy."""
        if task in self._notices:
            self._notices[task] = -1

    def prepared(self, attempt: int) -> None:
        if attempt not in self._preparing:
            return
        job, tasks = self._preparing.pop(attempt)
        try:
            stale = not all(map(self._still_fits, tasks))
        except PluginError as error:
            self._fail(job, tasks, error)
            return
        if stale:
            self._requeue(job, tasks)
        else:
            for task in tasks:
                del self._notices[task]
            self._outbox.actions += [task.bind for task in tasks if task.bind]

    def prepare_failed(self, attempt: int, error: PluginError) -> None:
        if attempt in self._preparing:
            self._fail(*self._preparing.pop(attempt), error)

    def bound(self, task: Task) -> None:
        """The pod is on its node for good."""
        if task.bind is not None:
            self._outbox.attempts["scheduled", task.bind.profile.name] += 1
            del self.open[task]
            if task.gang is not None:
                self._rebinds.cancel(task)
        task.bind, task.bound = None, True
        if task.gang is not None:
            self._review(task.gang)

    def bind_failed(self, task: Task, message: str) -> None:
        gang, bind = task.gang, task.bind
        assert bind is not None
        if bind.node not in self._ledger.cluster.table.rows:  # no slot is left to keep
            self._requeue(task, [task])
            return
        if gang is None or gang.under_way or task.leaving:
            self._fail(task, [task], message)
            return
        # Its fellows may be bound already, so it keeps its slot and tries again.
        self._backlog.failed(task, error=True)
        self._outbox.attempts["error", bind.profile.name] += 1
        self._outbox.tell([task], Failure(message))
        self._rebinds.set(task, task.retry_at)

    def retry_due(self) -> None:
        for task in self._rebinds.due(self._clock.now):
            bind = task.bind
            assert bind is not None
            try:
                fits = not task.leaving and self._still_fits(task)
            except PluginError:
                fits = False
            if fits:
                task.bind = replace(
                    bind,
                    attempt=next(self._numbers),
                    pod=task.placed.pod if task.placed else task.pod,
                )
                self._outbox.actions.append(task.bind)
            else:
                self._requeue(task, [task])

    def cancel(self, task: Task) -> None:
        """Give up an assumed pod's node, and those of the pods being prepared with it."""
        assert task.bind is not None
        attempt = task.bind.attempt
        if attempt in self._preparing:
            self._outbox.actions.append(Abandon(attempt))
        self._requeue(*self._preparing.pop(attempt, (task, [task])))

    def evict(
        self, victims: Sequence[Task], reason: str, places: Mapping[Task, Placed] = {}
    ) -> None:
        """`places` are those of the pods that want their room."""
        ledger, by_node = self._ledger, {placed.node: task for task, placed in places.items()}
        counts = Counter(task.gang for task in victims)
        for victim in victims:
            if victim.placed is None or victim.leaving:
                continue
            if self.is_preparing(victim) or victim in self._rebinds:
                self.cancel(victim)  # it is not running, so it need not be deleted
                continue
            ledger.budgets.spend(victim.pod)
            ledger.set_leaving(victim, True)
            node, gang = victim.placed.node, victim.gang
            preemptor = by_node.get(node) or next(iter(places), None)
            profile = (preemptor or victim).profile
            eviction = Evict(
                victim.pod,
                node,
                profile.name if profile else "",
                reason,
                preemptor.pod if preemptor else None,
                preemptor.gang.name if preemptor and preemptor.gang else "",
                ledger.tree is not None or victim.priority >= (preemptor or victim).priority,
                gang.name if gang and gang.rigid and counts[gang] > 1 else "",
            )
            self._outbox.actions.append(eviction)
            if gang is not None:
                self._review(gang)

    def delete(self, placeholder: Task) -> None:
        if placeholder.leaving:
            return
        self._ledger.set_leaving(placeholder, True)
        if self.is_preparing(placeholder):
            self.cancel(placeholder)
        self.withdraw(placeholder)
        self._outbox.actions.append(DeletePod(placeholder.pod))

    def withdraw(self, job: Job) -> None:
        """Take a job out of the backlog, and free what is held for it."""
        self._backlog.remove(job)
        self._holds.drop(job)
        self._reservations.withdraw(job)

    def vacate(self, task: Task) -> None:
        """Take a pod off its node, and wake whoever was waiting for that room."""
        assert task.placed is not None
        self._reservations.left(task, task.placed.node)
        self._ledger.lift(task)
        self._ledger.departing.pop(task, None)
        for job in self._ledger.no_longer_awaited(task):
            if job.stage is not None:
                self._backlog.activate(job)
        self._backlog.notify(topics.POD_LEFT)

    def _is_patient_with(self, job: Job) -> bool:
        """Room that cost evictions, or that a running gang counts on, outlasts a passing error."""
        return job.errors < _ERRORS_WITH_ROOM_KEPT

    def errored(self, job: Job, tasks: Sequence[Task], message: str) -> None:
        if not self._is_patient_with(job):
            self._holds.drop(job)
        self._reservations.withdraw(job)
        self._backlog.failed(job, error=True)
        self._outbox.count("error", tasks)
        self._outbox.tell(tasks, Failure(message))
        job.retry_at = self._clock.distant(job.retry_at)
        self._backlog.back_off(job)

    def _still_fits(self, task: Task) -> bool:
        """The node may have changed, or gone, while the driver was busy."""
        ledger = self._ledger
        assert task.placed is not None
        node = task.placed.node
        row = ledger.cluster.table.rows.get(node)
        if row is None or task.profile is None:
            return False
        with ledger.undo.trial():
            self._holds.lift_on(node)
            ledger.lift(task)
            return self._placer.pipeline(task).fits_locally(task.pod, row)

    def _release(self, tasks: Sequence[Task]) -> None:
        for task in reversed(tasks):
            bind, task.bind = task.bind, None
            self._notices.pop(task, None)
            self._rebinds.cancel(task)
            if bind is None:
                continue
            del self.open[task]
            for step in reversed(bind.profile.reserve):
                try:
                    if step.unreserve and step.applies(bind.pod):
                        step.unreserve(bind.pod, bind.node)
                except PluginError as error:
                    self._outbox.warn(task.pod, "PluginFailed", str(error))
            self._ledger.settle(task, False)
            self.vacate(task)
            if task.gang is not None:
                self._review(task.gang)

    def _requeue(self, job: Job, tasks: Sequence[Task]) -> None:
        self._release(tasks)
        if isinstance(job, Task) and job.gang is None and not job.leaving and job.profile:
            self._backlog.activate(job)

    def _fail(self, job: Job, tasks: Sequence[Task], error: PluginError | str) -> None:
        refuser = error.plugin if isinstance(error, Refused) else ""
        step = next((t.bind.profile.steps.get(refuser) for t in tasks if t.bind), None)
        wanted = {topics.NODE_ADDED, *(topics.of_step(step) if step else ())}
        since = min(self._notices.get(task, self._backlog.notices) for task in tasks)
        missed = self._backlog.notified_since(since, wanted)
        places = [task.placed for task in tasks]
        self._release(tasks)
        if any(task.leaving or task.profile is None for task in tasks):
            return
        gang = tasks[0].gang
        if kept := gang is not None and gang.incomplete and self._is_patient_with(job):
            for task, placed in zip(tasks, places, strict=True):
                assert placed is not None
                self._holds.keep(task, HoldKind.SLOT, placed)
        if step is None:
            self.errored(job, tasks, str(error))
            return
        # Counted as an error so that it waits out its backoff: refused pods wake each other.
        self._backlog.failed(job, error=True)
        self._outbox.count("unschedulable", tasks)
        self._outbox.tell(tasks, Refusal((step.name,), str(error)))
        if job.errors > 1:
            job.retry_at = self._clock.distant(job.retry_at)
        if kept or missed:
            self._backlog.back_off(job)
        else:
            self._backlog.park(job, wanted)


def _reserve(bind: Bind) -> bool:
    """Run the Reserve hooks, and return whether the driver has Permit or PreBind hooks to run."""
    profile, pod = bind.profile, bind.pod
    for step in profile.reserve:
        if step.reserve and step.applies(pod) and (reason := step.reserve(pod, bind.node)):
            raise Refused(step.name, reason)
    for step in profile.permit + profile.pre_bind:  # noqa: SIM110 - runs for every pod
        if step.applies(pod):
            return True
    return False
