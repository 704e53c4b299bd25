"""Taking turns at the extenders.

Extenders are written for kube-scheduler, which asks about one pod at a time and places it before
it asks about the next. So do we, for each set of extenders, while all other pods go on.
"""

import heapq
from dataclasses import dataclass, field
from itertools import count

from moorage.engine.backlog import Backlog
from moorage.engine.tasks import Stage, Task, Unit
from moorage.framework.extenders.advice import Advice
from moorage.framework.step import PluginError


@dataclass
class Inquiry:
    """All that the extenders have said during one unit's turn."""

    unit: Unit
    notices: int
    """The backlog's count when the turn began."""
    attempt: int = 0
    """The number of the `Consult` in flight, or 0."""
    asked: list[Task] = field(default_factory=list)
    about_victims: bool = False
    placements: int = 0
    clearances: int = 0
    """How many times each kind of question has been asked."""
    advice: dict[Task, Advice] = field(default_factory=dict)
    barred: dict[str, str] = field(default_factory=dict)
    """The nodes not to make room on, with reasons."""
    approved: dict[str, frozenset[str]] = field(default_factory=dict)
    """By node, the UIDs of the victims."""
    error: PluginError | None = None
    outdated: bool = False


class Lane:
    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self.inquiry: Inquiry | None = None
        self._tickets: dict[Unit, int] = {}
        self._lines: dict[object, list[tuple[int, int, int, Unit]]] = {}
        self._serials = count()

    @property
    def busy(self) -> bool:
        """A unit that left the backlog after its answer came will not be back for it."""
        inquiry = self.inquiry
        return inquiry is not None and bool(inquiry.attempt or inquiry.unit.stage is Stage.ACTIVE)

    @property
    def due(self) -> bool:
        return bool(self._lines) and not self.busy

    def join(self, unit: Unit) -> None:
        self._backlog.park(unit, (), stage=Stage.BACKOFF)
        if unit not in self._tickets:
            lead = unit.pending[0]
            line = self._lines.setdefault(lead.ask and lead.ask.application.queue, [])
            heapq.heappush(line, (-lead.pod.priority, unit.order, next(self._serials), unit))
        self._tickets[unit] = unit.ticket

    def call_next(self) -> None:
        """Wake the first of each queue, so that the queues' own order picks among them."""
        self.inquiry = None
        for queue, line in list(self._lines.items()):
            while line:
                unit = heapq.heappop(line)[-1]
                if self._tickets.pop(unit) == unit.ticket:
                    self._backlog.activate(unit)
                    break
            if not line:
                del self._lines[queue]
