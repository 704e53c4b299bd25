"""What has lately happened to a running scheduler."""

import re
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from moorage.engine.actions import Action, Evict
from moorage.engine.engine import Engine
from moorage.objects.pod import Pod
from moorage.queues import is_placeholder
from moorage.web.dashboard.model import Preemption, Reload, Sample, View
from moorage.web.usage import node_usage, total

MOST_PREEMPTIONS_SHOWN = 500
_EVICTIONS_KEPT = 2000
_SAMPLE_SECONDS = 5.0
_SAMPLES_KEPT = 120
_NOTE = re.compile(r"\w+ (?:on|from) node ([^\s:,]+)[:,] (?:(.+?) needs the room, and )?(.*)", re.S)


class Eviction(NamedTuple):
    time: float
    pod: Pod
    node: str
    note: str


def preemption_of(pod: str, note: str, time: float) -> Preemption:
    """`note` is the engine's, without the preemptor's UID."""
    parts = _NOTE.fullmatch(note)
    node, by, reason = parts.groups("") if parts else ("", "", note)
    return Preemption(time, pod, node, by, reason.removeprefix("and "))


class Recent:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.evictions: deque[Eviction] = deque(maxlen=_EVICTIONS_KEPT)
        self._evicted = 0
        self._reloads: dict[str, Reload] = {}
        self._trend: deque[Sample] = deque(maxlen=_SAMPLES_KEPT)

    def decided(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if type(action) is Evict and not is_placeholder(action.pod):
                self._note_eviction(action)

    def _note_eviction(self, action: Evict) -> None:
        pod, note = action.pod, action.note
        if any(each.pod is pod for each in islice(reversed(self.evictions), 64)):
            return  # the write is being tried again
        if action.preemptor is not None:
            note = note.replace(f" by pod {action.preemptor.uid}", "")
        task = self._engine.ledger.tasks.get(pod.uid)
        node = task.placed.node if task and task.placed else pod.spec.node_name
        self.evictions.append(Eviction(self._engine.now, pod, node, note))
        self._evicted += 1

    def reloaded(self, source: str, problem: str, now: float) -> None:
        self._reloads[source] = Reload(now, source, problem)

    def sample(self, now: float, waiting: int) -> None:
        if not self._trend or now >= self._trend[-1].time + _SAMPLE_SECONDS:
            requested = node_usage(self._engine).requested
            used = {name: total(column) for name, column in requested.items()}
            self._trend.append(Sample(now, used, waiting))

    def add_to(self, view: View) -> None:
        latest = islice(reversed(self.evictions), MOST_PREEMPTIONS_SHOWN)
        view.preemptions = [preemption_of(each.pod.key, each.note, each.time) for each in latest]
        view.preempted = self._evicted
        view.trend = list(self._trend)
        view.configuration.reloads = sorted(self._reloads.values(), key=lambda each: -each.time)
