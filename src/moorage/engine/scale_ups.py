"""Which waiting pods autoscalers are asked to add nodes for.

Autoscalers add nodes for every pod that is `Unschedulable`. Eight pods may each fit their queue's
quota while only two fit it together, so only those two get that reason.
"""

from collections.abc import Sequence
from typing import NamedTuple

from moorage.engine.ledger import Ledger
from moorage.engine.outbox import Outbox
from moorage.engine.tasks import Task, Unit, Waiting, Want
from moorage.queues.accounts import find_blocked

# A review looks at every waiting unit, so a long line is reviewed less often.
_UNITS_PER_PAUSE = 100
_PAUSE_SECONDS = 0.1


class _Request(NamedTuple):
    parts: Sequence[Sequence[Task]]
    """The pods that must start together, then each spare one."""
    waiting: Waiting
    """What the nodes lack."""
    doubtful: bool
    """No node that exists could ever take it, so perhaps no new one can either."""


class ScaleUps:
    def __init__(self, ledger: Ledger, outbox: Outbox) -> None:
        self._ledger = ledger
        self._outbox = outbox
        self._requests: dict[Unit, _Request] = {}
        self._edited = False
        self._version = -1
        self._not_before = 0.0

    def ask(
        self, unit: Unit, want: Want, needed: Sequence[Task], waiting: Waiting, doubtful: bool
    ) -> None:
        """Say that these pods lack nodes. Under a quota, the next review tells them."""
        if not any(task.ask and task.ask.application.bounded for task in want.tasks):
            self._outbox.tell(want.tasks, waiting)
            return
        for task in want.tasks:
            task.waiting = waiting
        together = set(needed)
        spare = [(task,) for task in want.tasks if task not in together]
        self._requests[unit] = _Request([needed, *spare], waiting, doubtful)
        self._edited = True

    def tried(self, unit: Unit) -> None:
        """The unit may now wait for something else, and leave its part of the quota to others."""
        self._edited = self._edited or unit in self._requests

    def next_time(self) -> float | None:
        tree = self._ledger.tree
        stale = self._requests and tree and (self._edited or tree.usage_version != self._version)
        return self._not_before if stale else None

    def review(self) -> None:
        """Suppose that the units start in the order in which they asked, and see which may."""
        ledger, due = self._ledger, self.next_time()
        if due is None or due > ledger.now or ledger.tree is None:
            return
        self._requests = {u: each for u, each in self._requests.items() if _stands(u, each)}
        with ledger.undo.trial():
            for request in sorted(self._requests.values(), key=lambda each: each.doubtful):
                self._judge(request)
        self._edited, self._version = False, ledger.tree.usage_version
        self._not_before = ledger.now + len(self._requests) // _UNITS_PER_PAUSE * _PAUSE_SECONDS

    def _judge(self, request: _Request) -> None:
        blocked = None
        for tasks in request.parts:
            waiting = request.waiting
            if blocked := blocked or find_blocked([task.ask for task in tasks if task.ask]):
                message = f"{waiting.message} With the pods ahead of it, it is {blocked.message}"
                waiting = waiting._replace(message=message, blocked=blocked)
            else:
                for task in tasks:
                    self._ledger.charge(task)
            self._outbox.tell(tasks, waiting)


def _stands(unit: Unit, request: _Request) -> bool:
    """Whether its pods still wait for the nodes that it asked for."""
    return unit.stage is not None and all(
        task.ask is not None
        and not (task.ask.charged or task.leaving)
        and task.waiting is not None
        and task.waiting.kind == "nodes"
        for tasks in request.parts
        for task in tasks
    )
