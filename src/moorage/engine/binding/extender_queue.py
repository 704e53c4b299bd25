"""Taking turns at the extenders.

Extenders are written for kube-scheduler, which asks about one pod at a time and places it before
it asks about the next. So do we, for each set of extenders, while all other pods go on.
"""

from dataclasses import dataclass, field
from itertools import count

from moorage.engine.state.backlog import Backlog
from moorage.engine.state.tasks import Job, Stage, Task
from moorage.framework.extenders.advice import Advice
from moorage.framework.step import PluginError
from moorage.queues.ranking import Ranking


@dataclass
class Inquiry:
    """All that the extenders have said during one job's turn."""

    job: Job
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
    proposed: dict[str, set[str]] = field(default_factory=dict)
    approved: dict[str, frozenset[str]] = field(default_factory=dict)
    """By node, the UIDs of the victims that we asked about, and of those in the answer."""
    error: PluginError | None = None
    outdated: bool = False


class ExtenderQueue:
    """The jobs that wait to ask one set of extenders."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self.inquiry: Inquiry | None = None
        self._lines: dict[object, Ranking[Job]] = {}
        self._serials = count()

    @property
    def busy(self) -> bool:
        """A job that left the backlog after its answer came will not be back for it."""
        inquiry = self.inquiry
        return inquiry is not None and bool(inquiry.attempt or inquiry.job.stage is Stage.ACTIVE)

    @property
    def due(self) -> bool:
        return bool(self._lines) and not self.busy

    def join(self, job: Job) -> None:
        self._backlog.park(job, (), stage=Stage.CONSULTING)
        lead = job.pending[0]
        line = self._lines.setdefault(lead.ask and lead.ask.application.queue, Ranking())
        if job not in line.ranks:
            line.put(job, (-lead.pod.priority, job.order, next(self._serials)))

    def call_next(self) -> None:
        """Wake the first of each queue, so that the queues' own order picks among them."""
        self.inquiry = None
        for queue, line in list(self._lines.items()):
            while line.ranks:
                if (job := line.pop()).stage is Stage.CONSULTING:
                    self._backlog.activate(job)
                    break
            if not line.ranks:
                del self._lines[queue]
