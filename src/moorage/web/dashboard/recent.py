"""What has lately happened to a running scheduler."""

from collections import deque
from collections.abc import Sequence
from itertools import islice

from moorage.cluster.usage import total
from moorage.engine.actions import Action, Evict
from moorage.engine.view import View
from moorage.jobs.yunikorn_labels import is_placeholder
from moorage.web.dashboard.model import EvictionRow, Page, Reload, Sample

MOST_PREEMPTIONS_SHOWN = 500
_EVICTIONS_KEPT = 2000
_SAMPLE_SECONDS = 5.0
_SAMPLES_KEPT = 120


def eviction_row(eviction: Evict, time: float) -> EvictionRow:
    return EvictionRow(time, eviction.pod.key, eviction.node, eviction.displaced_by, eviction.why)


class Recent:
    def __init__(self, view: View) -> None:
        self._view = view
        self.evictions: deque[tuple[float, Evict]] = deque(maxlen=_EVICTIONS_KEPT)
        self._evicted = 0
        self._reloads: dict[str, Reload] = {}
        self._trend: deque[Sample] = deque(maxlen=_SAMPLES_KEPT)

    def decided(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if type(action) is Evict and not is_placeholder(action.pod):
                self._note_eviction(action)

    def _note_eviction(self, action: Evict) -> None:
        if not any(each is action for _, each in islice(reversed(self.evictions), 64)):
            self.evictions.append((self._view.now, action))  # or else it is being tried again
            self._evicted += 1

    def reloaded(self, source: str, problem: str, now: float) -> None:
        self._reloads[source] = Reload(now, source, problem)

    def sample(self, now: float, waiting: int) -> None:
        if not self._trend or now >= self._trend[-1].time + _SAMPLE_SECONDS:
            requested = self._view.usage().requested
            used = {name: total(column) for name, column in requested.items()}
            self._trend.append(Sample(now, used, waiting))

    def add_to(self, page: Page) -> None:
        latest = islice(reversed(self.evictions), MOST_PREEMPTIONS_SHOWN)
        page.preemptions = [eviction_row(each, time) for time, each in latest]
        page.preempted = self._evicted
        page.trend = list(self._trend)
        page.configuration.reloads = sorted(self._reloads.values(), key=lambda each: -each.time)
