"""Follows our pods from creation to their end, for the history."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from moorage.engine.actions import Action, Evict
from moorage.engine.view import Task, View
from moorage.history.questions import as_stored
from moorage.history.recent import Recent
from moorage.history.records import Outcome, PodRecord, encode_requests
from moorage.jobs.yunikorn_labels import is_placeholder
from moorage.live.driver import Step
from moorage.objects.meta import Object
from moorage.objects.pod import Pod
from moorage.objects.resources import total_of
from moorage.objects.size import Size
from moorage.queues.metadata import user_of

ENDED_KEPT = 20_000
_ONLY_QUEUE = "root.default"


@dataclass
class _Asked:
    """An eviction that has been decided. It is recorded only once the pod is seen to go."""

    eviction: Evict
    displaced_by: str
    refused: bool = False


class Recording:
    """It only looks on, so a standby's is as whole as its leader's, but for who displaced whom."""

    def __init__(self, view: View, now: float) -> None:
        self._view = view
        self.present: dict[str, PodRecord] = {}
        self._asked: dict[str, _Asked] = {}
        self._ended: deque[PodRecord] = deque()
        self._complete_since = now
        self._finished: set[str] = set()
        """The UIDs of the finished pods that still exist."""
        self.undated: dict[str, Outcome] = {}
        """How some of those ended, which did so unseen and do not say when."""
        self.on_change: Callable[[PodRecord], None] = lambda record: None

    def recent(self, now: float) -> Recent:
        return Recent([*self._ended, *self.present.values()], now, self._complete_since)

    def changed(self, pod: Object, exists: bool) -> None:
        if type(pod) is not Pod:
            return
        uid = pod.metadata.uid
        record, task = self.present.get(uid), self._view.tasks.get(uid)
        if task is not None:
            if record is not None or (task.profile is not None and not is_placeholder(pod)):
                self._follow(record, task, pod)
        elif record is not None:
            del self.present[uid]
            self._end(record, pod)
        elif exists and uid not in self._finished:
            self._found_finished(pod)
        if not exists:
            self._finished.discard(uid)
            self.undated.pop(uid, None)
        elif task is None:
            self._finished.add(uid)

    def decided(self, step: Step) -> None:
        for action in step.actions:
            if type(action) is Evict:
                self._ask(action)

    def failed(self, action: Action, error: str) -> None:
        if type(action) is Evict and (asked := self._asked.get(action.pod.uid)):
            asked.refused = True

    def _ask(self, eviction: Evict) -> None:
        record = self.present.get(eviction.pod.uid)
        if record is not None and record.evicted is None:
            preemptor = self.present.get(eviction.preemptor.uid) if eviction.preemptor else None
            by = eviction.preemptor_gang or (preemptor.job if preemptor else "")
            self._asked[record.uid] = _Asked(eviction, by)

    def _follow(self, record: PodRecord | None, task: Task, pod: Pod) -> None:
        if record is None:
            record = self.present[pod.uid] = PodRecord(pod.uid, pod.namespace, pod.key, pod.created)
        before = record.job, record.queue, record.requests, record.started, record.evicted
        record.requests = _requests(pod)
        if task.ask is not None and task.ask.claimed:
            whole = {name: int(count) for name, count in task.ask.claimed.items()}
            record.requests = encode_requests(total_of([pod.requests, whole]))
        if record.started is None:
            self._describe(record, task)
            if pod.spec.node_name:
                record.node, record.started = pod.spec.node_name, min(task.started, self._view.now)
        elif task.gang is not None and record.job_uid:  # its group was read after it
            record.job, record.job_uid = task.gang.name, ""
        if pod.terminating:
            self._note_disruption(record, pod, self._view.now)
        if before != (record.job, record.queue, record.requests, record.started, record.evicted):
            self.on_change(record)

    def _describe(self, record: PodRecord, task: Task) -> None:
        pod, controller = task.pod, task.pod.controller
        if task.gang is not None:
            record.job, record.job_uid = as_stored(task.gang.name)[:600], ""
        elif controller is not None and not task.is_service:
            record.job = as_stored(f"{pod.namespace}/{controller.name}")[:600]
            record.job_uid = as_stored(controller.uid)
        else:
            record.job, record.job_uid = record.pod, record.uid
        application = task.ask.application if task.ask else None
        record.user = as_stored((application.user if application else user_of(pod)).name)
        record.queue = application.queue.path if application else ""
        if self._view.tree is None:
            record.queue = _ONLY_QUEUE
        record.priority, limit = task.priority, task.limit
        record.time_limit = limit if limit < math.inf else None

    def _found_finished(self, pod: Pod) -> None:
        start, end = pod.status.start_time, pod.status.finished_at
        if is_placeholder(pod) or (found := self._view.finished(pod)) is None:
            return
        if start is None or end is None:
            self.undated[pod.uid] = _outcome(pod)
            return
        task, gang, queue = found
        record = PodRecord(pod.uid, pod.namespace, pod.key, pod.created, requests=_requests(pod))
        self._describe(record, task)
        if gang:
            record.job, record.job_uid = as_stored(gang)[:600], ""
        record.queue = queue or record.queue
        record.started = start.timestamp()
        self._end(record, pod)

    def _end(self, record: PodRecord, pod: Pod) -> None:
        now = self._view.now
        if record.started is None and pod.spec.node_name and pod.status.start_time:
            record.started = min(pod.status.start_time.timestamp(), now)  # a watch missed it
        end = min(pod.status.finished_at or now, now) if pod.finished else now
        # The kubelet's times are whole seconds, so ours is better unless the news came late.
        record.ended = max(now if now - end < 2 else end, record.started or record.created)
        record.node = pod.spec.node_name or record.node
        self._note_disruption(record, pod, record.ended)
        self._asked.pop(record.uid, None)
        record.outcome = "evicted" if record.evicted is not None else _own_outcome(pod)
        self.on_change(record)
        self._ended.append(record)
        if len(self._ended) > ENDED_KEPT:
            self._complete_since = max(self._complete_since, self._ended.popleft().ended or 0.0)

    def _note_disruption(self, record: PodRecord, pod: Pod, time: float) -> None:
        """For a pod that is going or has ended."""
        if record.evicted is not None:
            return
        disruption, asked = _disruption(pod), self._asked.get(record.uid)
        # Our mark stays on a pod whose deletion was refused, and one that timed out may be done.
        if asked and (disruption == asked.eviction.message or not (asked.refused or disruption)):
            if pod.terminating or not pod.finished:
                record.evicted, record.displaced_by = time, asked.displaced_by
                record.reason = as_stored(asked.eviction.summary)
        elif disruption is not None:  # by a drain, a taint, or a leader before us
            record.evicted, record.reason = time, as_stored(disruption)


def _disruption(pod: Pod) -> str | None:
    found = pod.condition("DisruptionTarget")
    return found.message or found.reason if found and found.status == "True" else None


def _outcome(pod: Pod) -> Outcome:
    return _own_outcome(pod) if _disruption(pod) is None else "evicted"


def _own_outcome(pod: Pod) -> Outcome:
    if pod.status.phase == "Succeeded":
        return "succeeded"
    return "failed" if pod.status.phase == "Failed" and not pod.terminating else "deleted"


def _requests(pod: Pod) -> str:
    try:
        return _encoded(pod.size)
    except ValueError:
        return "{}"


@lru_cache(maxsize=4096)
def _encoded(size: Size) -> str:
    return encode_requests(size.requests)
