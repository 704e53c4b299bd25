"""What becomes of an object that cannot be read, recorded or written: it fails alone, by name."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from moorage.kube.decoding import Undecodable
from moorage.objects.container import Container, ResourceRequirements
from moorage.objects.meta import Object
from moorage.objects.pod import Pod, PodSpec, PodStatus

log = logging.getLogger(__name__)

Record = Callable[[Object, str, str, str, str], None]
"""Records an Event, given its object, type, reason, action and note."""

_MOST_UNTOLD = 1000
_HIGHEST_PRIORITY = 2**31 - 1
_WHOLE_NODE = Container(resources=ResourceRequirements({"cpu": "1e30", "memory": "1e30"}))


class Faults:
    """Names an object in the log and in an Event. Events wait until we may write."""

    def __init__(self) -> None:
        self._record: Record | None = None
        self._untold: deque[tuple[Object, str, str, str, str]] = deque(maxlen=_MOST_UNTOLD)

    def record_with(self, record: Record) -> None:
        self._record = record
        while self._untold:
            record(*self._untold.popleft())

    def tell(self, about: Object, type_: str, reason: str, action: str, note: str) -> None:
        if self._record is not None:
            self._record(about, type_, reason, action, note)
        elif type_ == "Warning":
            self._untold.append((about, type_, reason, action, note))

    def unreadable(self, about: Object, note: str) -> None:
        self.tell(about, "Warning", "FailedReading", "Reading", note)

    def failed(self, about: Object, error: Exception) -> None:
        note = f"{about.KIND} {about.key} met a defect in Moorage: {error!r:.500}"
        log.error("%s", note, exc_info=error)
        self.tell(about, "Warning", "SchedulerError", "Scheduling", note)

    @contextmanager
    def contained(self, about: Object) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(about, error)


def running_stand_in(bad: Undecodable[Pod], last_good: Pod | None) -> Pod | None:
    """A pod on a node uses room there, however little of it can be read."""
    pod = bad.remains
    if not pod.spec.node_name:
        return last_good
    if last_good is not None:  # little of a spec can change
        return replace(pod, spec=replace(last_good.spec, node_name=pod.spec.node_name))
    if any(
        "resources" in path or path[-1] in ("containers", "initContainers", "overhead")
        for path in bad.lost
        if path[0] == "spec"
    ):
        return filling_its_node(pod)
    # What cannot be read might forbid evicting it.
    return replace(pod, spec=replace(pod.spec, priority=_HIGHEST_PRIORITY))


def filling_its_node(pod: Pod) -> Pod:
    """Stands for a running pod of unknown size. It is not ours, or it would fill queues too."""
    spec = PodSpec(
        (_WHOLE_NODE,),
        node_name=pod.spec.node_name,
        scheduler_name="",
        priority=_HIGHEST_PRIORITY,
        affinity=pod.spec.affinity,
    )
    return Pod(pod.metadata, spec, PodStatus(pod.status.phase))
