"""What has lately happened to a running scheduler."""

from collections import deque
from collections.abc import Sequence

from moorage.cluster.usage import total
from moorage.engine.actions import Action, Evict
from moorage.engine.view import View
from moorage.explain.selecting import job_name, queue_name
from moorage.jobs.yunikorn_labels import is_placeholder
from moorage.objects.meta import Object
from moorage.objects.pod import Pod
from moorage.web.dashboard.evictions import Victim, eviction_rows
from moorage.web.dashboard.jobs import user_name
from moorage.web.dashboard.model import Page, Reload, Sample

_EVICTIONS_KEPT = 2000
_SAMPLE_SECONDS = 5.0
_SAMPLES_KEPT = 120


class Recent:
    def __init__(self, view: View) -> None:
        self._view = view
        self.version = 0
        """Rises with all that could change the page."""
        self._victims: dict[str, Victim] = {}
        """By UID, the oldest first."""
        self._evicted = 0
        self._reloads: dict[str, Reload] = {}
        self._trend: deque[Sample] = deque(maxlen=_SAMPLES_KEPT)

    @property
    def evictions(self) -> list[Evict]:
        return [each.eviction for each in self._victims.values() if each.state != "refused"]

    def changed(self, obj: Object, exists: bool) -> None:
        self.version += 1
        victim = self._victims.get(obj.metadata.uid)
        if victim is None or victim.state != "asked" or not isinstance(obj, Pod):
            return
        if not exists or obj.terminating or obj.finished:
            victim.state = "done"
            self._evicted += 1

    def decided(self, actions: Sequence[Action]) -> None:
        self.version += 1
        for action in actions:
            if type(action) is Evict and not is_placeholder(action.pod):
                self._asked(action)

    def _asked(self, eviction: Evict) -> None:
        pod, tasks, taker = eviction.pod, self._view.tasks, eviction.preemptor
        if victim := self._victims.get(pod.uid):  # it is being tried again
            victim.state = "asked"
        elif task := tasks.get(pod.uid):
            by = job_name(taker, tasks.get(taker.uid)) if taker else ""
            whose = job_name(pod, task), queue_name(task), user_name(pod, task)
            self._victims[pod.uid] = Victim(eviction, self._view.now, *whose, by, "asked")
            if len(self._victims) > _EVICTIONS_KEPT:
                self._evicted += self._victims.pop(next(iter(self._victims))).state == "asked"

    def failed(self, action: Action, error: str) -> None:
        victim = self._victims.get(action.pod.uid) if type(action) is Evict else None
        if victim is not None and victim.state == "asked":
            victim.state, victim.error = "refused", error
            self.version += 1

    def reloaded(self, source: str, problem: str, now: float) -> None:
        self._reloads[source] = Reload(now, source, problem)
        self.version += 1

    def sample(self, now: float, waiting: int) -> None:
        if not self._trend or now >= self._trend[-1].time + _SAMPLE_SECONDS:
            requested = self._view.usage().requested
            used = {name: total(column) for name, column in requested.items()}
            self._trend.append(Sample(now, used, waiting))

    def add_to(self, page: Page) -> None:
        page.evictions = eviction_rows(reversed(self._victims.values()))
        page.evicted = self._evicted
        page.trend = list(self._trend)
        page.configuration.reloads = sorted(self._reloads.values(), key=lambda each: -each.time)
