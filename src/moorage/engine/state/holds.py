"""Room that a pending pod owns already, and who may pass it.

| Kind        | May be passed by                                                   |
|-------------|--------------------------------------------------------------------|
| NOMINATION  | a pod of higher priority                                           |
| RECLAIM     | nobody: a borrower of higher priority would only be evicted again  |
| SLOT        | nobody                                                             |

A hold sits in the node columns like a pod, so that every plugin respects it. Room that a job only
waits for is a reservation.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from moorage.cluster.placed import Placed
from moorage.cluster.undo import Trial
from moorage.engine.state import topics
from moorage.engine.state.backlog import Backlog
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.tasks import BY_SERIAL, Hold, HoldKind, Job, Task, priority_of


class Holds:
    """All the holds. Those that the job being decided may pass are taken out of the columns."""

    def __init__(self, ledger: Ledger, backlog: Backlog) -> None:
        self._ledger = ledger
        self._backlog = backlog
        self._by_rank: dict[float, dict[Task, None]] = {}
        self._shown_from = -math.inf

    def all(self) -> Iterator[tuple[Task, Hold]]:
        tasks = sorted(chain(*self._by_rank.values()), key=BY_SERIAL)
        return ((task, task.hold) for task in tasks if task.hold)

    def keep(self, task: Task, kind: HoldKind, place: Placed) -> None:
        """Hold room for a pod, and charge its queue."""
        rank = task.priority if kind is HoldKind.NOMINATION else math.inf
        self.set(task, Hold(kind, Placed(place.pod, place.node, True), rank))
        self._ledger.changes.task(task, place.node, freed=False)
        self._ledger.settle(task, True)

    def drop(self, job: Job) -> None:
        """Free all that is held for a job."""
        self._ledger.set_awaited(job, ())
        holders = [(task, task.nominated) for task in job.pending if task.hold]
        for task, node in holders:
            self.set(task, None)
            self._ledger.changes.task(task, node, freed=True)
            self._ledger.settle(task, False)
        if holders:
            self._backlog.notify(topics.POD_LEFT)

    def set(self, task: Task, hold: Hold | None) -> None:
        cluster, undo = self._ledger.cluster, self._ledger.undo
        old, task.hold = task.hold, hold
        # The hold's own inverse covers the columns, so they must not be recorded as well.
        recording, undo.recording = undo.recording, False
        if old is not None:
            del self._by_rank[old.rank][task]
            if not self._by_rank[old.rank]:
                del self._by_rank[old.rank]
            if old.rank >= self._shown_from:
                cluster.remove(old.placed)
        if hold is not None:
            self._by_rank.setdefault(hold.rank, {})[task] = None
            if hold.rank >= self._shown_from:
                cluster.add(hold.placed)
        undo.recording = recording
        undo.record(self.set, task, old)

    def show_to(self, tasks: Sequence[Task]) -> None:
        """Leave in the columns the holds that these pods must respect. Not for use in a trial.

        They stay so between decisions, so only a change of priority costs anything.
        """
        cluster, priority = self._ledger.cluster, priority_of(tasks)
        before, self._shown_from = self._shown_from, priority
        for rank, holders in self._by_rank.items():
            if (rank >= before) != (rank >= priority):
                for task in holders:
                    assert task.hold is not None
                    (cluster.add if rank >= priority else cluster.remove)(task.hold.placed)

    # The rest lift holds inside a trial.

    @contextmanager
    def trial(self, tasks: Iterable[Task]) -> Iterator[Trial]:
        """A trial without these pods' own holds."""
        with self._ledger.undo.trial() as trial:
            self.lift_own(tasks)
            yield trial

    def lift_own(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task.hold is not None:
                self.set(task, None)
                self._ledger.charge(task, False)

    def lift_on(self, node: str) -> None:
        """For a pod that adds nothing to the node, and so spoils no plan that others have there."""
        for uid in list(self._ledger.cluster.pods_on.get(node, ())):
            if (task := self._ledger.tasks[uid]).hold:
                self.set(task, None)
