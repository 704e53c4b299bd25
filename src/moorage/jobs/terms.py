"""What a job says of each of its pods, whichever project's field or mark says it.

The engine sees a pod amended with its terms, so queues, plugins and victims need know no project.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from moorage.jobs.yunikorn_labels import QUEUE
from moorage.objects.duration import parse_duration
from moorage.objects.pod import Pod

HIGHEST_PRIORITY = 1_000_000_000
"""Of any class but the system's own, which only the admission of a pod can grant."""


class Admission(NamedTuple):
    """Another system has given a job its quota."""

    queue: str
    workload: str
    pod_set: str
    pods: int
    """How many pods of that set, or with none of the whole job."""


class Terms(NamedTuple):
    queue: str = ""
    priority_class: str = ""
    priority: int | None = None
    preemption_policy: str = ""
    preemptible: bool | None = None
    """False is a veto, which only critical pods pass."""
    preemptible_below: int | None = None
    """If nothing sets `preemptible`, the priority from which it is False."""
    min_run_time: float = 0.0
    preemption_delay: float = 0.0
    """Where these are longer than its queue's, they count."""
    shares: Mapping[str, float] | None = None
    """Parts of devices that it was given without requesting them, and that its queue pays for."""
    node_selector: Mapping[str, str] | None = None
    inherited: Mapping[str, str] | None = None
    """Annotations of its owner, which count as the pod's own."""
    limit: float | None = None
    """The seconds that its job may run."""
    deadline: float | None = None
    """When its job is stopped, whether or not the pod has started."""
    unsupported: str = ""
    """Names a hard constraint that we do not model."""
    group_unseen: bool = False
    owner_unseen: bool = False
    """It names an object that we have not seen, which may say more."""
    local_queue: str = ""
    workload_class: str = ""
    """Names that mean something only to the objects of the system that admits the job."""
    admission: Admission | None = None
    held: str = ""
    """Why that system has not admitted it."""

    def protects(self, pod: Pod) -> bool:
        if self.preemptible is None and self.preemptible_below is not None:
            return pod.priority >= self.preemptible_below
        return self.preemptible is False

    def amended(self, pod: Pod) -> Pod:
        meta, spec = pod.metadata, pod.spec
        if self.queue or self.inherited:
            queue = {QUEUE: self.queue} if self.queue else {}
            meta = replace(
                meta, annotations={**queue, **(self.inherited or {}), **meta.annotations}
            )
        if self.priority not in (None, spec.priority) and not pod.critical:
            spec = replace(spec, priority=min(self.priority or 0, HIGHEST_PRIORITY))
        if self.preemption_policy == "Never":
            spec = replace(spec, preemption_policy="Never")
        if self.node_selector:
            spec = replace(spec, node_selector={**spec.node_selector, **self.node_selector})
        if meta is pod.metadata and spec is pod.spec:
            return pod
        copy = Pod(meta, spec, pod.status)
        copy.__dict__.update(pod.__dict__)
        return copy


NO_TERMS = Terms()


def seconds_in(duration: str) -> float:
    """As in Volcano and KAI, one that cannot be read is none."""
    try:
        return max(parse_duration(duration), 0.0) if duration else 0.0
    except ValueError:
        return 0.0


def first_said(terms: Iterable[Terms]) -> Terms:
    """Each field from the first that sets it."""
    found = list(NO_TERMS)
    for each in terms:
        for number, unset in enumerate(NO_TERMS if each is not NO_TERMS else ()):
            if found[number] == unset:
                found[number] = each[number]
    return Terms(*found)  # type: ignore[arg-type]
