"""Room that is kept for pending pods, and who may pass it.

| Kind        | May be passed by                                                                |
|-------------|---------------------------------------------------------------------------------|
| NOMINATION  | a pod of higher priority                                                        |
| RECLAIM     | nobody: a borrower of higher priority would only be evicted again               |
| SLOT        | nobody                                                                          |
| RESERVATION | a pod of higher priority or of a DaemonSet; an older gang; a job within its     |
|             | guarantee, if the holder is beyond its own; a pod that is sure to end in time;  |
|             | a job for which that node is being cleared                                      |

A hold sits in the node columns like a pod, so that every plugin respects it.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain

from moorage.cluster.nodes import NodeInfo
from moorage.cluster.placed import Placed
from moorage.cluster.undo import Trial
from moorage.engine.state import topics
from moorage.engine.state.backlog import Backlog
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.tasks import BY_SERIAL, Gang, Hold, HoldKind, Job, Task, Want
from moorage.queues import Queue
from moorage.queues.preemption import guarantor


def _rank(hold: Hold) -> float:
    """The highest priority that has to respect the hold."""
    firm = hold.kind in (HoldKind.RECLAIM, HoldKind.SLOT)
    return math.inf if firm else hold.placed.pod.priority


class Holds:
    """All the holds. Those that the job being decided may pass are taken out of the columns."""

    def __init__(self, ledger: Ledger, backlog: Backlog) -> None:
        self._ledger = ledger
        self._backlog = backlog
        self._by_rank: dict[float, dict[Task, None]] = {}
        self._shown_from = -math.inf

    def all(self) -> Iterator[tuple[Task, Hold]]:
        return iter(_with_holds(chain(*self._by_rank.values())))

    def on(self, node: str) -> list[tuple[Task, Hold]]:
        tasks = (self._ledger.tasks[uid] for uid in self._ledger.cluster.pods_on.get(node, ()))
        return _with_holds(tasks)

    def keep(self, task: Task, kind: HoldKind, place: Placed, until: float = 0.0) -> None:
        """Hold room for a pod, and charge its queue unless that is only a reservation."""
        self.set(task, Hold(kind, Placed(place.pod, place.node, True), until))
        if kind is not HoldKind.RESERVATION:
            self._ledger.settle(task, True)

    def drop(self, job: Job) -> None:
        """Free all that is held for a job."""
        self._ledger.set_awaited(job, ())
        holders = [task for task in job.pending if task.hold]
        for task in holders:
            self.set(task, None)
            self._ledger.settle(task, False)
        if holders:
            self._backlog.notify(topics.POD_LEFT)

    def set(self, task: Task, hold: Hold | None) -> None:
        cluster, undo = self._ledger.cluster, self._ledger.undo
        old, task.hold = task.hold, hold
        # The hold's own inverse covers the columns, so they must not be recorded as well.
        recording, undo.recording = undo.recording, False
        if old is not None:
            rank = _rank(old)
            del self._by_rank[rank][task]
            if not self._by_rank[rank]:
                del self._by_rank[rank]
            if rank >= self._shown_from:
                cluster.remove(old.placed)
        if hold is not None:
            self._by_rank.setdefault(_rank(hold), {})[task] = None
            if _rank(hold) >= self._shown_from:
                cluster.add(hold.placed)
        undo.recording = recording
        undo.record(self.set, task, old)

    def show_to(self, tasks: Sequence[Task]) -> None:
        """Leave in the columns the holds that these pods must respect. Not for use in a trial.

        They stay so between decisions, so only a change of priority costs anything.
        """
        lead, cluster = tasks[0], self._ledger.cluster
        if len(tasks) > 1:
            priority: float = min(task.pod.priority for task in tasks)
        else:
            priority = math.inf if lead.ask and lead.ask.pinned else lead.pod.spec.priority or 0
        before, self._shown_from = self._shown_from, priority
        for rank, holders in self._by_rank.items():
            if (rank >= before) != (rank >= priority):
                for task in holders:
                    assert task.hold is not None
                    (cluster.add if rank >= priority else cluster.remove)(task.hold.placed)

    # The rest lift holds inside a trial.

    @contextmanager
    def trial(self, job: Job, want: Want) -> Iterator[Trial]:
        """A trial without a job's own holds, nor the reservations that it may always pass."""
        passed = self._passable(job, want)
        with self._ledger.undo.trial() as trial:
            for holder in passed:
                self.set(holder, None)
            self.lift_own(want.tasks)
            yield trial
        if trial.kept and passed:
            taken = {task.placed.node for task in want.tasks if task.placed}
            for holder, hold in passed.items():
                if hold.placed.node not in taken:
                    self.set(holder, hold)
            for other in dict.fromkeys(holder.job for holder in passed if holder.hold is None):
                if other.stage is not None:
                    self._backlog.activate(other, urgent=True)  # to reserve afresh

    def lift_own(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task.hold is not None:
                self.set(task, None)
                self._ledger.charge(task, False)

    def lift_on(self, node: str) -> None:
        """For a pod that adds nothing to the node, and so spoils no plan that others have there."""
        for task, _ in self.on(node):
            self.set(task, None)

    def lift_reservations(self, after: float = -math.inf) -> bool:
        """Those that are not needed until this time. Returns whether there were any."""
        later = [task for task, hold in self.all() if hold.reservation and after <= hold.until]
        for task in later:
            self.set(task, None)
        return bool(later)

    def lift_borrowers(self, want: Want) -> bool:
        """The reservations of jobs beyond their guarantees, if this one is within its own."""
        if (queue := _guarantor(want)) is None:
            return False
        reserving = [task for task, hold in self.all() if hold.reservation]
        borrowers = {
            job
            for job in {task.job for task in reserving}
            if job.pending
            and (ask := job.pending[0].ask)
            and queue not in ask.application.queue.lineage
            and not _guarantor(job.want)
        }
        for task in reserving:
            if task.job in borrowers:
                self.set(task, None)
        return bool(borrowers)

    def _passable(self, job: Job, want: Want) -> dict[Task, Hold]:
        """A reservation on a node cleared for the job only claims room that comes later."""
        cleared = dict.fromkeys(task.nominated for task in want.tasks)
        holds = [each for node in cleared for each in self.on(node)]
        if isinstance(job, Gang):
            holds += self._of_younger(job)
        own = want.tasks[0].job
        return {task: hold for task, hold in holds if hold.reservation and task.job is not own}

    def _of_younger(self, gang: Gang) -> Iterator[tuple[Task, Hold]]:
        """A gang passes younger jobs' reservations, or two gangs could each hold half its room."""
        ledger, priority = self._ledger, min(task.pod.priority for task in gang.pending)
        arrival = _arrival(gang)

        @cache
        def yields(other: Job) -> bool:
            if not other.pending or _arrival(other) <= arrival:
                return False
            return not _guarantor(other.want) or bool(_guarantor(gang.want))

        by_node: dict[str, list[tuple[Task, Hold]]] = {}
        lifted = {task for task in gang.pending if task.hold}  # these leave the trial anyway
        for task, hold in self.all():
            if not (hold.reservation and _rank(hold) == priority and yields(task.job)):
                continue
            if task.gang is None:  # even on a full node, or large pods in turn could starve it
                lifted.add(task)
                yield task, hold
            else:
                by_node.setdefault(hold.placed.node, []).append((task, hold))
        sizes = {task.pod.size for task in gang.pending} if by_node else ()
        for name, holds in by_node.items():
            if (row := ledger.cluster.table.rows.get(name)) is not None:
                node = NodeInfo(ledger.cluster, row)
                gone = holds + [each for each in self.on(name) if each[0] in lifted]
                if any(_fits_without(node, size.requests, gone) for size in sizes):
                    yield from holds


def _with_holds(tasks: Iterable[Task]) -> list[tuple[Task, Hold]]:
    return [(task, task.hold) for task in sorted(tasks, key=BY_SERIAL) if task.hold]


def _fits_without(
    node: NodeInfo, requests: Mapping[str, int], holds: Sequence[tuple[Task, Hold]]
) -> bool:
    return all(
        node.free(name) + sum(task.pod.requests.get(name, 0) for task, _ in holds) >= amount
        for name, amount in requests.items()
    )


def _arrival(job: Job) -> tuple[float, int]:
    return min(task.seen_at for task in job.pending), job.order


def _guarantor(want: Want) -> Queue | None:
    asks = [task.ask for task in want.cheapest() if task.ask]
    return guarantor(asks) if asks else None
