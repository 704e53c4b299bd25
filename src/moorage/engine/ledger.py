"""Who has which room and quota. Changes made inside a trial are undone with it."""

import math
from collections.abc import Callable, Iterable, Iterator

from moorage.cluster.placed import Placed
from moorage.cluster.state import Cluster
from moorage.engine.tasks import Hold, Task, Unit
from moorage.objects.pod import Pod
from moorage.queues import QueueTree

# Above every priority: no pod may overlook such a hold.
FIRM = 2.0**33
# How long past its grace period we go on expecting a pod to leave.
_PATIENCE_SECONDS = 30.0


class Ledger:
    def __init__(self) -> None:
        self.cluster = Cluster()
        self.undo = self.cluster.undo
        self.tasks: dict[str, Task] = {}
        self.tree: QueueTree | None = None
        self.now = 0.0
        self.node_version = 0
        """Counts the changes to nodes that could alter what fits where."""
        self.lowest_priority = math.inf
        """Of any pod ever placed, so that most clusters never look for victims."""
        self.departing: dict[Task, float] = {}
        """The pods on their way out, each with the time after which it counts as stuck."""
        self.awaiting: dict[Task, list[Unit]] = {}
        self._holds: dict[float, dict[Task, None]] = {}
        self._floor = -math.inf

    def place(self, task: Task, node: str, pod: Pod | None = None) -> None:
        pod = pod or task.pod
        self._set_placed(task, Placed(pod, node))
        if (priority := pod.spec.priority or 0) < self.lowest_priority:
            self.lowest_priority = priority

    def lift(self, task: Task) -> None:
        self._set_placed(task, None)

    def _set_placed(self, task: Task, placed: Placed | None) -> None:
        old = task.placed
        if old is not None:
            self.cluster.remove(old)
        if placed is not None:
            self.cluster.add(placed)
        task.placed = placed
        self.undo.record(setattr, task, "placed", old)

    def charge(self, task: Task, charged: bool = True) -> None:
        ask = task.ask
        if ask is not None and ask.charged != charged:
            (QueueTree.charge if charged else QueueTree.uncharge)(ask)
            self.undo.record(self.charge, task, not charged)

    def settle(self, task: Task, charged: bool) -> None:
        """Charge or uncharge for good, outside any trial."""
        if task.ask is not None and self.tree is not None:
            self.charge(task, charged)
            self.tree.commit(task.ask, self.now)

    def take_out(self, task: Task) -> Callable[[], None]:
        """Remove a placed pod from its node and its queue, and return how to put it back."""
        placed, charged = task.placed, bool(task.ask and task.ask.charged)
        self.lift(task)
        self.charge(task, False)

        def put_back() -> None:
            self._set_placed(task, placed)
            self.charge(task, charged)

        return put_back

    def on(self, node: str) -> list[Task]:
        """The pods that are on a node or being bound to it, not those held or only tried there."""
        tasks = (self.tasks[uid] for uid in self.cluster.pods_on.get(node, ()))
        return [task for task in tasks if task.bound or task.bind]

    def set_hold(self, task: Task, hold: Hold | None) -> None:
        old, task.hold = task.hold, hold
        if old is not None:
            del self._holds[old.rank][task]
            if not self._holds[old.rank]:
                del self._holds[old.rank]
        if hold is not None:
            self._holds.setdefault(hold.rank, {})[task] = None
        # The hold's own inverse covers these, so they must not be recorded as well.
        recording, self.undo.recording = self.undo.recording, False
        if old is not None and old.rank >= self._floor:
            self.cluster.remove(old.placed)
        if hold is not None and hold.rank >= self._floor:
            self.cluster.add(hold.placed)
        self.undo.recording = recording
        self.undo.record(self.set_hold, task, old)

    def holders_on(self, node: str) -> list[tuple[Task, Hold]]:
        tasks = (self.tasks[uid] for uid in self.cluster.pods_on.get(node, ()))
        return [(task, task.hold) for task in tasks if task.hold]

    def holders(self) -> Iterator[tuple[Task, Hold]]:
        return ((task, task.hold) for each in self._holds.values() for task in each if task.hold)

    def see_as(self, priority: float) -> None:
        """Show the cluster as a pod of this priority sees it. Not for use inside a trial.

        Holds stay in the columns between decisions, so only a change of priority costs anything.
        """
        before, self._floor = self._floor, priority
        if before != priority:
            for rank, tasks in self._holds.items():
                if (rank >= before) != (rank >= priority):
                    change = self.cluster.add if rank >= priority else self.cluster.remove
                    for task in tasks:
                        assert task.hold is not None
                        change(task.hold.placed)

    def set_leaving(self, task: Task, leaving: bool) -> None:
        task.leaving = leaving
        if task.ask is not None:
            QueueTree.set_preempted(task.ask, leaving)
        self.departing.pop(task, None)
        if task.placed is None:
            return
        if leaving:
            deadline = task.pod.metadata.deletion_timestamp
            grace = task.pod.spec.termination_grace_period_seconds
            end = deadline.timestamp() if deadline else self.now + grace
            if end + _PATIENCE_SECONDS > self.now:
                self.departing[task] = end + _PATIENCE_SECONDS
        self.cluster.on_node_touched(task.placed.node)

    def give_up_on_stuck(self) -> None:
        """A finalizer or a dead node can keep a deleted pod for ever. Stop counting on those."""
        for task in [task for task, limit in self.departing.items() if limit <= self.now]:
            del self.departing[task]
            if task.placed is not None:
                self.cluster.on_node_touched(task.placed.node)

    def set_awaited(self, unit: Unit, tasks: Iterable[Task]) -> None:
        for task in unit.awaited or ():
            self.awaiting[task].remove(unit)
            if not self.awaiting[task]:
                del self.awaiting[task]
        unit.awaited = set(tasks) or None
        for task in unit.awaited or ():
            self.awaiting.setdefault(task, []).append(unit)

    def no_longer_awaited(self, task: Task) -> list[Unit]:
        """The units for which this pod was the last in the way."""
        cleared = []
        for unit in self.awaiting.pop(task, ()):
            assert unit.awaited is not None
            unit.awaited.remove(task)
            if not unit.awaited:
                cleared.append(unit)
        return cleared
