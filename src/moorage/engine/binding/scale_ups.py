"""Which waiting pods autoscalers are asked to add nodes for.

Autoscalers add nodes for every pod that is `Unschedulable`. Eight pods may each fit their queue's
quota while only two fit it together, so only those two get that reason.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

from moorage.engine.causes import NoRoom
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.outbox import Outbox
from moorage.engine.state.tasks import Job, Task, Want
from moorage.queues.accounts import find_blocked
from moorage.queues.model import Account, Queue

# A review looks at every job under a bound that has changed, so after a long one it pauses.
_JOBS_PER_PAUSE = 100
_PAUSE_SECONDS = 0.1
_STAGE = attrgetter("stage")


class _Request(NamedTuple):
    parts: Sequence[Sequence[Task]]
    """The pods that must start together, then each spare one."""
    cause: NoRoom
    """What the nodes lack."""
    doubtful: bool
    """No node that exists could ever take it, so perhaps no new one can either."""
    accounts: set[Account]
    told: dict[int, str]
    """By part, the bound that it was last told of, or ""."""


@dataclass
class _Line:
    """The jobs under one outermost bound, in the order in which they first waited for nodes."""

    requests: dict[Job, _Request] = field(default_factory=dict)
    judged_by: object = None
    """The bounds and their use at the last review. None if the jobs have changed since."""
    accounts: set[Account] = field(default_factory=set)

    def bounds(self) -> object:
        return [
            ({**each.used}, each.applications, each.max, each.max_applications)
            for each in self.accounts
        ]


class ScaleUps:
    """The jobs under a quota that wait for nodes."""

    def __init__(self, ledger: Ledger, outbox: Outbox) -> None:
        self._ledger = ledger
        self._outbox = outbox
        self._lines: dict[Queue, _Line] = {}
        self._line_of: dict[Job, _Line] = {}
        self._edited = False
        self._version = -1
        self._not_before = 0.0

    def ask(self, job: Job, want: Want, cause: NoRoom, doubtful: bool) -> None:
        """Say that these pods lack nodes. Under a quota, the next review tells them."""
        accounts = {
            each for task in want.tasks if task.ask for each in task.ask.application.bounded
        }
        if not accounts:
            self._outbox.tell(want.tasks, cause)
            return
        for task in want.tasks:
            task.cause = cause
        needed = want.cheapest()
        together = set(needed)
        spare = [(task,) for task in want.tasks if task not in together]
        top = min(
            (each.queue for each in accounts), key=lambda queue: (len(queue.lineage), queue.serial)
        )
        line = self._lines.setdefault(top, _Line())
        if (old := self._line_of.get(job, line)) is not line:
            del old.requests[job]
        self._line_of[job], line.requests[job] = (
            line,
            _Request([needed, *spare], cause, doubtful, accounts, {}),
        )
        self.tried(job)

    def tried(self, job: Job) -> None:
        """The job may now wait for something else, and leave its part of the quota to others."""
        if job in self._line_of:
            self._line_of[job].judged_by, self._edited = None, True

    def next_time(self) -> float:
        tree = self._ledger.tree
        stale = self._lines and tree and (self._edited or tree.usage_version != self._version)
        return self._not_before if stale else math.inf

    def review(self) -> None:
        """Suppose that the jobs start in the order in which they asked, and see which may."""
        ledger, due, judged = self._ledger, self.next_time(), 0
        if due > ledger.now or ledger.tree is None:
            return
        for top, line in list(self._lines.items()):
            gone = None in map(_STAGE, line.requests)
            if line.judged_by == line.bounds() and not gone:
                continue
            for job in [job for job, each in line.requests.items() if not _stands(job, each)]:
                del line.requests[job], self._line_of[job]
            with ledger.undo.trial():
                for request in sorted(line.requests.values(), key=lambda each: each.doubtful):
                    self._judge(request)
            line.accounts = {
                account for each in line.requests.values() for account in each.accounts
            }
            line.judged_by, judged = line.bounds(), judged + len(line.requests)
            if not line.requests:
                del self._lines[top]
        self._edited, self._version = False, ledger.tree.usage_version
        self._not_before = ledger.now + judged // _JOBS_PER_PAUSE * _PAUSE_SECONDS

    def _judge(self, request: _Request) -> None:
        blocked = None
        for number, tasks in enumerate(request.parts):
            blocked = blocked or find_blocked([task.ask for task in tasks if task.ask])
            for task in () if blocked else tasks:
                self._ledger.charge(task)
            if request.told.get(number) != (said := blocked.message if blocked else ""):
                request.told[number] = said
                self._outbox.tell(tasks, replace(request.cause, quota=blocked))


def _stands(job: Job, request: _Request) -> bool:
    """Whether its pods still wait for the nodes that it asked for."""
    return job.stage is not None and all(
        task.ask is not None
        and not (task.ask.charged or task.leaving)
        and isinstance(task.cause, NoRoom)
        for tasks in request.parts
        for task in tasks
    )
