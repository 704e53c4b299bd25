"""Who has which room and quota. Changes made inside a trial are undone with it."""

import math
from collections.abc import Callable, Iterable

from moorage.cluster.placed import Placed
from moorage.cluster.state import Cluster
from moorage.engine.state.clock import Clock
from moorage.engine.state.tasks import BY_SERIAL, Job, Task
from moorage.objects.pod import Pod
from moorage.queues import Blocked, QueueTree

# How long past its grace period we go on expecting a pod to leave.
_PATIENCE_SECONDS = 30.0


class Ledger:
    """The pods that we know, where each is placed, and what each is charged to its queue."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.cluster = Cluster()
        self.undo = self.cluster.undo
        self.tasks: dict[str, Task] = {}
        self.tree: QueueTree | None = None
        self.node_version = 0
        """Counts the changes to nodes that could alter what fits where."""
        self.lowest_priority = math.inf
        """Of any pod ever placed, so that most clusters never look for victims."""
        self.departing: dict[Task, float] = {}
        """The pods on their way out, each with the time after which it counts as stuck."""
        self.awaiting: dict[Task, list[Job]] = {}
        """For each pod, the jobs that wait for it to leave."""

    @property
    def now(self) -> float:
        return self.clock.now

    def blocked(self, tasks: Iterable[Task]) -> Blocked | None:
        """The bound, if any, that keeps these pods from starting together."""
        asks = [task.ask for task in tasks if task.ask] if self.tree else None
        return self.tree.blocked(asks) if self.tree and asks else None

    def set_hopeless(self, tasks: Iterable[Task], hopeless: bool) -> None:
        """Pods that cannot start however long they wait hold back nobody under strict FIFO."""
        if self.tree is not None:
            self.tree.set_hopeless([task.ask for task in tasks if task.ask], hopeless)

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
        return sorted((task for task in tasks if task.bound or task.bind), key=BY_SERIAL)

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

    def set_awaited(self, job: Job, tasks: Iterable[Task]) -> None:
        for task in job.awaited or ():
            self.awaiting[task].remove(job)
            if not self.awaiting[task]:
                del self.awaiting[task]
        job.awaited = set(tasks) or None
        for task in job.awaited or ():
            self.awaiting.setdefault(task, []).append(job)

    def no_longer_awaited(self, task: Task) -> list[Job]:
        """The jobs for which this pod was the last in the way."""
        cleared = []
        for job in self.awaiting.pop(task, ()):
            assert job.awaited is not None
            job.awaited.remove(task)
            if not job.awaited:
                cleared.append(job)
        return cleared
