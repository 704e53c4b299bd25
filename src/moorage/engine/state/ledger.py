"""Who has which room and quota. Changes made inside a trial are undone with it."""

import math
from collections.abc import Callable, Iterable

from moorage.cluster.nodes import Nodes
from moorage.cluster.placed import Placed
from moorage.cluster.state import Cluster
from moorage.engine.state.budgets import Budgets
from moorage.engine.state.changes import Changes
from moorage.engine.state.clock import Clock
from moorage.engine.state.tasks import BY_SERIAL, Job, Task
from moorage.objects.pod import Pod
from moorage.queues import Blocked, QueueTree
from moorage.queues.billing import bill
from moorage.queues.flavors import Choice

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
        self.changes = Changes()
        self.budgets = Budgets()
        self.node_version = 0
        """Counts the changes to nodes that could alter what fits where."""
        self.lowest_priority = math.inf
        self.any_interruptible = False
        """Both are of any pod ever placed, so that most clusters never look for victims."""
        self._sums: tuple[int, dict[str, float]] = -1, {}
        self.departing: dict[Task, float] = {}
        """The pods on their way out, each with the time after which it counts as stuck."""
        self.awaiting: dict[Task, list[Job]] = {}
        """For each pod, the jobs that wait for it to leave."""

    @property
    def now(self) -> float:
        return self.clock.now

    def blocked(self, tasks: Iterable[Task], had_turn: bool = False) -> Blocked | None:
        """The bound, if any, that keeps these pods from starting together."""
        asks = [task.ask for task in tasks if task.ask] if self.tree else None
        return self.tree.blocked(asks, had_turn) if self.tree and asks else None

    def set_hopeless(self, tasks: Iterable[Task], hopeless: bool) -> None:
        """Pods that cannot start however long they wait hold back nobody under strict FIFO."""
        if self.tree is not None:
            self.tree.set_hopeless([task.ask for task in tasks if task.ask], hopeless)

    def place(self, task: Task, node: str, pod: Pod | None = None) -> None:
        self._set_placed(task, Placed(pod or task.pod, node))

    def arrived(self, task: Task) -> bool:
        """A placement is to last. Returns whether no victim of its kind has been seen before."""
        if self.changes.kept and task.placed is not None:
            self.changes.task(task, task.placed.node, freed=False)
        news = task.priority < self.lowest_priority
        if news:
            self.lowest_priority = task.priority
        if not self.any_interruptible and task.interruptible:
            news = self.any_interruptible = True
        return news

    def free_in_sum(self, name: str) -> float:
        if self._sums[0] != self.cluster.version:
            self._sums = self.cluster.version, {}
        if name not in (sums := self._sums[1]):
            sums[name] = float(Nodes(self.cluster).free(name).clip(0).sum(dtype=float))
        return sums[name]

    def lift(self, task: Task) -> None:
        self._set_placed(task, None)

    def _set_placed(self, task: Task, placed: Placed | None) -> None:
        old = task.placed
        if old is not None:
            self.cluster.remove(old)
        if placed is not None:
            self.cluster.add(placed)
        task.placed = placed
        if self.undo.recording:
            self.undo.record(setattr, task, "placed", old)
        elif self.changes.kept and (spot := placed or old):
            self.changes.task(task, spot.node, freed=old is not None)

    def changed(self, task: Task) -> None:
        """Something about a placed pod has changed that matters to those who want its room."""
        if task.placed is not None:
            self.changes.task(task, task.placed.node, freed=True)
            self.changes.use(task)

    def charge(self, task: Task, charged: bool = True) -> None:
        ask = task.ask
        if ask is not None and ask.charged != charged:
            (QueueTree.charge if charged else QueueTree.uncharge)(ask)
            self.undo.record(self.charge, task, not charged)

    def settle(self, task: Task, charged: bool) -> None:
        """Charge or uncharge for good, outside any trial."""
        if task.ask is not None and self.tree is not None:
            spot = task.placed or (task.hold and task.hold.placed)
            if charged and spot and (self.tree.flavored or task.ask.flavors):
                node = self.cluster.node(spot.node)
                self.tree.bill_on(task.ask, node.labels if node else {})
            self.charge(task, charged)
            self.tree.commit(task.ask, self.now)
            self.changes.use(task)

    def rebill(self, tasks: Iterable[Task]) -> None:
        """The flavours have changed, or the labels of these pods' nodes."""
        for task in tasks:
            if task.ask is not None and task.ask.charged:
                self.settle(task, True)
            elif task.ask is not None:
                self.choose(task, ())

    def choose(self, task: Task, choice: Choice) -> None:
        """Try a pending pod as these flavours, and on their nodes alone."""
        ask = task.ask
        if ask is not None and (choice, bool(choice)) != (ask.flavors, ask.confined):
            self.undo.record(bill, ask, ask.requests, ask.flavors, ask.confined)
            bill(ask, ask.requests, choice, bool(choice))

    def take_out(self, task: Task, from_queue: bool = True) -> Callable[[], None]:
        """Remove a placed pod from its node and its queue, and return how to put it back."""
        placed, charged = task.placed, bool(task.ask and task.ask.charged)
        self.lift(task)
        self.charge(task, charged and not from_queue)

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
            if task.ask.charged and self.tree is not None:  # its queue's turn may come sooner
                self.tree.commit(task.ask, self.now)
        self.departing.pop(task, None)
        if task.placed is None:
            return
        if leaving:
            deadline = task.pod.metadata.deletion_timestamp
            grace = task.pod.spec.termination_grace_period_seconds
            end = deadline.timestamp() if deadline else self.now + grace
            if end + _PATIENCE_SECONDS > self.now:
                self.departing[task] = end + _PATIENCE_SECONDS
        self.changed(task)

    def time_to_leave(self, task: Task) -> float:
        """The longest that we would wait for it, if it were evicted now."""
        until = self.departing.get(task)
        return task.grace + _PATIENCE_SECONDS if until is None else until - self.now

    def give_up_on_stuck(self) -> None:
        """A finalizer or a dead node can keep a deleted pod for ever. Stop counting on those."""
        for task in [task for task, limit in self.departing.items() if limit <= self.now]:
            del self.departing[task]
            self.changed(task)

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
