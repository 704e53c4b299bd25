"""Which nodes are closed to a pod, because they are down or kept for a queue, now or too soon."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from moorage.cluster.columns import Mask
from moorage.engine.state.clock import Alarms
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.tasks import Gang, Task
from moorage.jobs.limits import own_limit
from moorage.objects.pod import Pod
from moorage.objects.windows import Window

_MALFORMED = "node(s) had a malformed window"
_DOWN = "node(s) were down for maintenance"
_TOO_SOON = "node(s) had a window that begins before the pod is sure to end"
_INSTANT = 0.001
_MOST_KEPT = 256
_WORTH_EVICTING_SECONDS = 3600.0


@dataclass(eq=False)
class Closure:
    """One object serves all the pods to which the same nodes are closed."""

    open: Mask
    reasons: Mapping[str, Mask]


class Windows:
    """The windows that are in force or still to come."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.by_node: dict[str, Window] = {}
        self.begun: dict[str, None] = {}
        """The nodes whose windows have begun, and whose guests have yet to be evicted."""
        self._edges: Alarms[str] = Alarms()
        self._layout = -1
        self._starts: list[float] = []
        self._queues: set[str] = set()
        self._closures: dict[tuple[int, frozenset[str]], Closure] = {}
        self._guest_gang: tuple[Gang | None, float, int, bool] = None, 0.0, 0, False
        self._delay: float | None = None

    def set(self, node: str, window: Window | None) -> None:
        """Also to be called when `due` names the node."""
        clock, self._layout = self._ledger.clock, -1
        self._edges.cancel(node)
        self.begun.pop(node, None)
        if window is None or window.end <= clock.now:
            self.by_node.pop(node, None)
            return
        self.by_node[node] = window
        if window.start <= clock.now and not window.problem:
            self.begun[node] = None
        self._edges.set(node, window.start if window.start > clock.now else window.end)

    def next_time(self) -> float:
        return self._ledger.clock.distant(self._edges.next_time())

    def due(self) -> list[str]:
        """The nodes whose windows begin or end now."""
        return list(self._edges.due(self._ledger.now))

    def closed_to(self, pod: Pod) -> Closure | None:
        if not self.by_node or _belongs_to_its_node(pod):
            return None
        ledger = self._ledger
        if self._layout != ledger.cluster.table.layout or len(self._closures) > _MOST_KEPT:
            self._layout, self._closures = ledger.cluster.table.layout, {}
            self._starts = sorted({window.start for window in self.by_node.values()})
            self._queues = {window.queue for window in self.by_node.values()}
        task = ledger.tasks.get(pod.uid) or Task(pod, None, ledger.now)
        gone_by = self._gone_by(task, pod)
        key = bisect_left(self._starts, gone_by), frozenset(self._queues & _queues_of(task))
        if key not in self._closures:
            self._closures[key] = self._closure(gone_by, key[1])
        return self._closures[key]

    @contextmanager
    def after_evictions(self, seconds: float) -> Iterator[None]:
        """In here, pods are taken to start so much later, and at others' cost."""
        self._delay = seconds
        try:
            yield
        finally:
            self._delay = None

    def is_open(self, node: str, pod: Pod) -> bool:
        closure = self.closed_to(pod)
        return closure is None or bool(closure.open[self._ledger.cluster.table.rows[node]])

    def closing_time(self, tasks: Sequence[Task], nodes: Iterable[str]) -> float:
        """When the first of these nodes will close to these pods, if they have not started."""
        windows, own = filter(None, map(self.by_node.get, nodes)), _queues_of(tasks[0])
        first = min((each.start for each in windows if each.queue not in own), default=math.inf)
        if first == math.inf:
            return first
        now = self._ledger.now
        longest = max(self._gone_by(task, task.pod) for task in tasks) - now
        return self._ledger.clock.distant(max(first - longest, now) + 1)

    def guests_on(self, node: str) -> list[Task]:
        """The pods that must go now that the node's window has begun."""
        now, kept_for = self._ledger.now, self.by_node[node].queue
        return [
            task
            for task in self._ledger.on(node)
            if task.live and task.profile and not _belongs_to_its_node(task.pod)
            if kept_for not in _queues_of(task)
            if self._is_guest(task) or all(each.overdue_at <= now for each in _with_fellows(task))
        ]

    def _gone_by(self, task: Task, pod: Pod) -> float:
        """`pod` is the task's, or one that a question has edited."""
        run = task.limit if pod is task.pod else min(task.limit, own_limit(pod))
        if self._is_guest(task):  # it goes when told to, but nobody should die for a moment of it
            run = 0.0 if self._delay is None else min(run, _WORTH_EVICTING_SECONDS)
        return self._ledger.now + (self._delay or 0.0) + max(run + task.grace, _INSTANT)

    def _is_guest(self, task: Task) -> bool:
        """A member takes its gang with it, so all of them must be interruptible."""
        if (gang := task.gang) is None or not task.interruptible:
            return task.interruptible
        if self._guest_gang[:3] != (key := (gang, gang.changed_at, len(gang.members))):
            self._guest_gang = *key, all(each.interruptible for each in gang.members)
        return self._guest_gang[3]

    def _closure(self, gone_by: float, own: frozenset[str]) -> Closure:
        table, rows = self._ledger.cluster.table, dict[str, list[int]]()
        for node, window in self.by_node.items():
            if window.start < gone_by and window.queue not in own and node in table.rows:
                rows.setdefault(self._reason(window), []).append(table.rows[node])
        everywhere = np.arange(len(table.names))
        reasons = {reason: np.isin(everywhere, each) for reason, each in rows.items()}
        closed = np.zeros(len(everywhere), bool)
        for mask in reasons.values():
            closed |= mask
        return Closure(~closed, reasons)

    def _reason(self, window: Window) -> str:
        if window.problem or window.start > self._ledger.now:
            return _MALFORMED if window.problem else _TOO_SOON
        return f"node(s) were kept for queue {window.queue}" if window.queue else _DOWN


def _queues_of(task: Task) -> set[str]:
    return {queue.path for queue in task.ask.application.queue.lineage} if task.ask else set()


def _with_fellows(task: Task) -> list[Task]:
    return [each for each in task.gang.members if each.live] if task.gang else [task]


def _belongs_to_its_node(pod: Pod) -> bool:
    """Such as its network's agent, which a cordon would not keep off either."""
    controller = pod.controller
    return controller is not None and controller.kind in ("DaemonSet", "Node")
