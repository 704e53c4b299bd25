"""From a chosen node to a bound pod, or back to the backlog; and evictions."""

import heapq
from collections.abc import Callable, Sequence
from itertools import count

from msgspec.structs import replace

from moorage.cluster.placed import Placed
from moorage.engine import topics
from moorage.engine.actions import Abandon, Bind, DeletePod, Evict, Prepare
from moorage.engine.backlog import Backlog
from moorage.engine.ledger import FIRM, Ledger
from moorage.engine.outbox import Outbox
from moorage.engine.planner import Planner
from moorage.engine.search import stands
from moorage.engine.tasks import Gang, Hold, Task, Unit, Waiting
from moorage.framework.binding import Refused
from moorage.framework.step import PluginError
from moorage.queues.gangs import STARTS_WITH

_NO_ANNOTATIONS: dict[str, str] = {}
_ERRORS_WITH_ROOM_KEPT = 8  # about a minute of backoff


class Attempts:
    def __init__(
        self,
        ledger: Ledger,
        backlog: Backlog,
        outbox: Outbox,
        planner: Planner,
        review: Callable[[Gang], None],
        retries: bool,
    ) -> None:
        self._ledger = ledger
        self._backlog = backlog
        self._outbox = outbox
        self._planner = planner
        self._review = review
        self._retries = retries
        self._numbers = count(1)
        self.open: dict[Task, None] = {}
        """The pods that are assumed: placed by us, and not known to be bound."""
        self._preparing: dict[int, tuple[Unit, Sequence[Task]]] = {}
        self._notices: dict[Task, int] = {}
        """For each pod in Permit or PreBind, the backlog's count when it went there."""
        self._rebinds: list[tuple[float, int, Task, Bind]] = []

    def start(self, unit: Unit, tasks: Sequence[Task]) -> None:
        """Commit pods that have just been placed."""
        ledger, attempt = self._ledger, next(self._numbers)
        if isinstance(unit, Gang) and not unit.started:
            unit.half_bound = unit.half_bound or not any(task.bound for task in unit.members)
        slow = False
        binds = []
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
            task.waiting = None
            self.open[task] = None
            if task.ask is not None:
                ledger.settle(task, True)
            if task.gang is not None:
                self._review(task.gang)
        try:
            for bind in binds:
                slow |= _reserve(bind)
        except PluginError as error:
            self._fail(unit, tasks, error)
            return
        self._backlog.notify(topics.POD_ARRIVED)
        if slow:
            self._preparing[attempt] = unit, tasks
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
        unit, tasks = self._preparing.pop(attempt)
        try:
            stale = not all(map(self._still_fits, tasks))
        except PluginError as error:
            self._fail(unit, tasks, error)
            return
        if stale:
            self._requeue(unit, tasks)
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
        task.bind, task.bound = None, True
        if task.gang is not None:
            self._review(task.gang)

    def bind_failed(self, task: Task, message: str) -> None:
        gang, bind = task.gang, task.bind
        assert bind is not None
        if bind.node not in self._ledger.cluster.table.rows:  # no slot is left to keep
            self._requeue(task, [task])
            return
        if gang is None or gang.started or gang.loose or task.leaving:
            self._fail(task, [task], message)
            return
        # Its fellows may be bound already, so it keeps its slot and tries again.
        self._backlog.failed(task, error=True)
        self._outbox.attempts["error", bind.profile.name] += 1
        self._outbox.tell([task], Waiting("error", message))
        heapq.heappush(self._rebinds, (task.retry_at, next(self._numbers), task, bind))

    def is_retrying(self, task: Task) -> bool:
        """Whether its bind has failed, and none is in flight."""
        return any(each is task and task.bind is bind for _, _, each, bind in self._rebinds)

    def next_time(self) -> float | None:
        return self._rebinds[0][0] if self._rebinds else None

    def retry_due(self) -> None:
        while self._rebinds and self._rebinds[0][0] <= self._ledger.now:
            _, _, task, bind = heapq.heappop(self._rebinds)
            if task.bind is not bind:
                continue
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

    def evict(self, victim: Task, reason: str, preemptor: Task | None = None) -> None:
        if victim.placed is None or victim.leaving:
            return
        if self.is_preparing(victim) or self.is_retrying(victim):
            self.cancel(victim)  # it is not running, so it need not be deleted
            return
        self._ledger.set_leaving(victim, True)
        profile = (preemptor or victim).profile
        name = profile.name if profile else ""
        node, message = victim.placed.node, f"{name}: {reason}"
        note, pod = f"Evicted from node {node}: {reason}", None
        if preemptor is not None:
            pod = preemptor.pod
            who = f"{pod.key} of gang {preemptor.gang.name}" if preemptor.gang else pod.key
            note = f"Preempted by pod {pod.uid} on node {node}: {who} needs the room, and {reason}"
            if self._ledger.tree is None:
                message = f"{name}: preempting to accommodate a higher priority pod"
        self._outbox.actions.append(Evict(victim.pod, name, message, note, pod))
        if victim.gang is not None:
            self._review(victim.gang)

    def delete(self, placeholder: Task) -> None:
        if placeholder.leaving:
            return
        self._ledger.set_leaving(placeholder, True)
        if self.is_preparing(placeholder):
            self.cancel(placeholder)
        self.withdraw(placeholder)
        self._outbox.actions.append(DeletePod(placeholder.pod))

    def withdraw(self, unit: Unit) -> None:
        """Take a unit out of the backlog, and free what is held for it."""
        self._backlog.remove(unit)
        self.drop_holds(unit)

    def drop_holds(self, unit: Unit) -> None:
        ledger = self._ledger
        ledger.set_awaited(unit, ())
        holders = [task for task in unit.pending if task.hold]
        for task in holders:
            ledger.set_hold(task, None)
            ledger.settle(task, False)
        if holders:
            self._backlog.notify(topics.POD_LEFT)

    def vacated(self, task: Task) -> None:
        """Wake whoever was waiting for the room that this pod had."""
        self._ledger.departing.pop(task, None)
        for unit in self._ledger.no_longer_awaited(task):
            if unit.stage is not None:
                self._backlog.activate(unit)
        self._backlog.notify(topics.POD_LEFT)

    def _is_patient_with(self, unit: Unit) -> bool:
        """Room that cost evictions, or that a running gang counts on, outlasts a passing error."""
        return self._retries and unit.errors < _ERRORS_WITH_ROOM_KEPT

    def errored(self, unit: Unit, tasks: Sequence[Task], message: str) -> None:
        if not self._is_patient_with(unit):
            self.drop_holds(unit)
        self._backlog.failed(unit, error=True)
        self._outbox.count("error", tasks)
        self._outbox.tell(tasks, Waiting("error", message))
        if self._retries:
            self._backlog.back_off(unit)
        else:
            self._backlog.park(unit, ())

    def _still_fits(self, task: Task) -> bool:
        """The node may have changed, or gone, while the driver was busy."""
        ledger = self._ledger
        assert task.placed is not None
        node = task.placed.node
        row = ledger.cluster.table.rows.get(node)
        if row is None or task.profile is None:
            return False
        with ledger.undo.trial():
            for holder, _ in ledger.holders_on(node):
                ledger.set_hold(holder, None)
            ledger.lift(task)
            return self._planner.pipeline(task).fits_locally(task.pod, row)

    def _release(self, tasks: Sequence[Task]) -> None:
        for task in reversed(tasks):
            bind, task.bind = task.bind, None
            self._notices.pop(task, None)
            if bind is None:
                continue
            del self.open[task]
            for step in reversed(bind.profile.reserve):
                try:
                    if step.unreserve and step.applies(bind.pod):
                        step.unreserve(bind.pod, bind.node)
                except PluginError as error:
                    self._outbox.warn(task.pod, "PluginFailed", str(error))
            self._ledger.lift(task)
            self._ledger.settle(task, False)
            self.vacated(task)
            if task.gang is not None:
                self._review(task.gang)

    def _requeue(self, unit: Unit, tasks: Sequence[Task]) -> None:
        self._release(tasks)
        if isinstance(unit, Task) and unit.gang is None and not unit.leaving and unit.profile:
            self._backlog.activate(unit)

    def _fail(self, unit: Unit, tasks: Sequence[Task], error: PluginError | str) -> None:
        refuser = error.plugin if isinstance(error, Refused) else ""
        step = next((t.bind.profile.steps.get(refuser) for t in tasks if t.bind), None)
        wanted = {topics.NODE_ADDED, *(topics.of_step(step) if step else ())}
        since = min(self._notices.get(task, self._backlog.notices) for task in tasks)
        missed = self._backlog.notified_since(since, wanted)
        places = [task.placed for task in tasks]
        self._release(tasks)
        if any(task.leaving or task.profile is None for task in tasks):
            return
        if kept := _is_missed(tasks[0].gang) and self._is_patient_with(unit):
            for task, placed in zip(tasks, places, strict=True):
                assert placed is not None
                hold = Hold(Placed(placed.pod, placed.node, True), FIRM, False, inherited=True)
                self._ledger.set_hold(task, hold)
                self._ledger.settle(task, True)
        if step is None:
            self.errored(unit, tasks, str(error))
            return
        # Counted as an error so that it waits out its backoff: refused pods wake each other.
        self._backlog.failed(unit, error=True)
        self._outbox.count("unschedulable", tasks)
        self._outbox.tell(tasks, Waiting("nodes", str(error), None, (step.name,)))
        hopeful = self._retries or unit.errors < 2
        if kept or (hopeful and missed):
            self._backlog.back_off(unit)
        else:
            self._backlog.park(unit, wanted if hopeful else ())


def _is_missed(gang: Gang | None) -> bool:
    """Whether the gang has members on nodes, and too few of them."""
    live = [task for task in gang.members if task.live] if gang else []
    return bool(gang and live and not stands(gang, live))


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
