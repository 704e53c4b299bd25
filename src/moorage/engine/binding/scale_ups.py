"""Which waiting pods autoscalers are asked to add nodes for.

Autoscalers add nodes for every pod that is `Unschedulable`. Eight pods may each fit their queue's
quota while only two fit it together, so only those two get that reason.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from moorage.engine.causes import NoRoom
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.outbox import Outbox
from moorage.engine.state.tasks import Job, Task, Want
from moorage.queues.accounts import find_blocked

# A review looks at every waiting job, so a long line is reviewed less often.
_JOBS_PER_PAUSE = 100
_PAUSE_SECONDS = 0.1


class _Request(NamedTuple):
    parts: Sequence[Sequence[Task]]
    """The pods that must start together, then each spare one."""
    cause: NoRoom
    """What the nodes lack."""
    doubtful: bool
    """No node that exists could ever take it, so perhaps no new one can either."""


class ScaleUps:
    """The jobs under a quota that wait for nodes, in the order in which they first did."""

    def __init__(self, ledger: Ledger, outbox: Outbox) -> None:
        self._ledger = ledger
        self._outbox = outbox
        self._requests: dict[Job, _Request] = {}
        self._edited = False
        self._version = -1
        self._not_before = 0.0

    def ask(self, job: Job, want: Want, cause: NoRoom, doubtful: bool) -> None:
        """Say that these pods lack nodes. Under a quota, the next review tells them."""
        if not any(task.ask and task.ask.application.bounded for task in want.tasks):
            self._outbox.tell(want.tasks, cause)
            return
        for task in want.tasks:
            task.cause = cause
        needed = want.cheapest()
        together = set(needed)
        spare = [(task,) for task in want.tasks if task not in together]
        self._requests[job] = _Request([needed, *spare], cause, doubtful)
        self._edited = True

    def tried(self, job: Job) -> None:
        """The job may now wait for something else, and leave its part of the quota to others."""
        self._edited = self._edited or job in self._requests

    def next_time(self) -> float:
        tree = self._ledger.tree
        stale = self._requests and tree and (self._edited or tree.usage_version != self._version)
        return self._not_before if stale else math.inf

    def review(self) -> None:
        """Suppose that the jobs start in the order in which they asked, and see which may."""
        ledger, due = self._ledger, self.next_time()
        if due > ledger.now or ledger.tree is None:
            return
        self._requests = {u: each for u, each in self._requests.items() if _stands(u, each)}
        with ledger.undo.trial():
            for request in sorted(self._requests.values(), key=lambda each: each.doubtful):
                self._judge(request)
        self._edited, self._version = False, ledger.tree.usage_version
        self._not_before = ledger.now + len(self._requests) // _JOBS_PER_PAUSE * _PAUSE_SECONDS

    def _judge(self, request: _Request) -> None:
        blocked = None
        for tasks in request.parts:
            cause = request.cause
            if blocked := blocked or find_blocked([task.ask for task in tasks if task.ask]):
                cause = replace(cause, quota=blocked)
            else:
                for task in tasks:
                    self._ledger.charge(task)
            self._outbox.tell(tasks, cause)


def _stands(job: Job, request: _Request) -> bool:
    """Whether its pods still wait for the nodes that it asked for."""
    return job.stage is not None and all(
        task.ask is not None
        and not (task.ask.charged or task.leaving)
        and isinstance(task.cause, NoRoom)
        for tasks in request.parts
        for task in tasks
    )
