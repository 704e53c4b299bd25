"""The Workloads of a running Kueue: which pods it has admitted, and why it holds the others."""

import hashlib
from collections.abc import Sequence

import msgspec

from moorage.jobs.convention import Convention, Lookup, Membership
from moorage.jobs.conventions.kueue import is_staged
from moorage.jobs.model import MIN_MEMBER, Disruption, Group, JobSettings, JobSpec
from moorage.jobs.terms import NO_TERMS, Admission, Terms
from moorage.jobs.workload import no_gang, of_those_present
from moorage.objects.errors import printable
from moorage.objects.meta import Int32, Object, Part
from moorage.objects.pod import Pod

_KUEUE = "kueue.x-k8s.io/"
_WORKLOAD, _POD_SET, _GATE = f"{_KUEUE}workload", f"{_KUEUE}podset", f"{_KUEUE}admission"
_CLUSTER_QUEUE, _MANAGED = f"{_KUEUE}cluster-queue-name", f"{_KUEUE}managed"
_LOCAL_QUEUE = f"{_KUEUE}queue-name", f"{_KUEUE}local-queue-name"
_CLASS, _GROUP = f"{_KUEUE}priority-class", f"{_KUEUE}pod-group-name"
_PARTIAL = f"{_KUEUE}job-min-parallelism"


class PodCount(Part, frozen=True):
    name: str = "main"
    count: Int32 | None = None


class WorkloadSpec(Part, frozen=True):
    queue_name: str = ""
    pod_sets: tuple[PodCount, ...] = ()
    active: bool = True


class WorkloadAdmission(Part, frozen=True):
    cluster_queue: str = ""
    pod_set_assignments: tuple[PodCount, ...] = ()


class WorkloadCondition(Part, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    said: str = msgspec.field(default="", name="message")

    def __post_init__(self) -> None:
        # Kueue words these from the names of queues and resources, so snapshots may keep them.
        if self.type not in ("QuotaReserved", "Admitted", "Evicted"):
            msgspec.structs.force_setattr(self, "said", "")


class WorkloadState(Part, frozen=True):
    admission: WorkloadAdmission | None = None
    conditions: tuple[WorkloadCondition, ...] = ()
    reclaimable_pods: tuple[PodCount, ...] = ()


class KueueWorkload(Object, frozen=True):
    API_VERSION = "kueue.x-k8s.io/v1beta2"
    OTHER_VERSIONS = ("kueue.x-k8s.io/v1beta1",)
    KIND = "Workload"
    PLURAL = "workloads"

    spec: WorkloadSpec = WorkloadSpec()
    state: WorkloadState = msgspec.field(default=WorkloadState(), name="status")
    """Unlike other objects' statuses, it changes its pods' terms."""

    def condition(self, type_: str, status: str = "True") -> WorkloadCondition | None:
        return next(
            (c for c in self.state.conditions if (c.type, c.status) == (type_, status)), None
        )

    @property
    def counts(self) -> dict[str, int]:
        """By pod set, how many pods are admitted, which may be fewer than it asked for."""
        given = self.state.admission.pod_set_assignments if self.state.admission else ()
        asked = {each.name: 1 if each.count is None else each.count for each in self.spec.pod_sets}
        return asked | {each.name: each.count for each in given if each.count is not None}

    @property
    def why_held(self) -> str:
        """Empty once it is admitted, or has finished."""
        evicted, unready = self.condition("Evicted"), self.condition("Admitted", "False")
        if self.condition("Finished") or (self.state.admission and not (evicted or unready)):
            return ""
        last = self.condition("QuotaReserved", "False") or evicted or unready
        said = last and (last.said or last.reason)
        said = said if self.spec.active else "spec.active is false"
        where = f"Kueue holds its Workload {self.name} in LocalQueue {self.spec.queue_name}"
        return (
            f"{where}: {' '.join(said.split())[:1000] if said else 'it has not been admitted yet'}"
        )


class WorkloadPriorityClass(Object, frozen=True):
    API_VERSION, OTHER_VERSIONS = KueueWorkload.API_VERSION, KueueWorkload.OTHER_VERSIONS
    KIND = "WorkloadPriorityClass"
    PLURAL = "workloadpriorityclasses"
    NAMESPACED = False

    value: Int32 = 0


def _is_gated(pod: Pod) -> bool:
    return any(gate.name == _GATE for gate in pod.spec.scheduling_gates)


def was_admitted(pod: Pod) -> bool:
    """By the pod's own word. Any tenant can write these, as any can leave a job out of Kueue."""
    marked = _POD_SET in pod.labels or _WORKLOAD in pod.annotations or _MANAGED in pod.labels
    return (marked or _CLUSTER_QUEUE in pod.labels) and not _is_gated(pod)


def cluster_queue_of(pod: Pod) -> str:
    return pod.labels.get(_CLUSTER_QUEUE, "")


def minimum_of(job: Object, pod: Pod) -> dict[str, str]:
    """Kueue admits a Job whole or not at all, so that holds where we apply its queue instead."""
    if job.KIND != "Job" or _LOCAL_QUEUE[0] not in job.labels or was_admitted(pod):
        return {}
    return {MIN_MEMBER: job.annotations.get(_PARTIAL, "all")}


def _workload_name(pod: Pod, terms: Terms) -> str:
    """Gated pods do not name theirs, and nor do those of an older Kueue's jobs."""
    if (
        said := pod.annotations.get(_WORKLOAD)
        or pod.labels.get(_GROUP)
        or pod.annotations.get(_GROUP)
    ):
        return said
    if _is_gated(pod):
        return workload_name("Pod", "", pod.name, pod.uid)
    if terms.local_queue and (job := pod.controller):
        return workload_name(job.kind, job.api_version.rpartition("/")[0], job.name, job.uid)
    return ""


def workload_name(kind: str, group: str, name: str, uid: str) -> str:
    """As Kueue names the Workload of this object."""
    digest = hashlib.sha1("\n".join((kind, group, name, uid)).encode(), usedforsecurity=False)
    return f"{f'{kind.lower()}-{name}'[:247]}-{digest.hexdigest()[:5]}"


class Admitted(Convention[KueueWorkload]):
    """The pods that Kueue admitted together start together, if nothing else says what they need."""

    kind = KueueWorkload
    derived = True
    joined_by = (_WORKLOAD,)
    marked_by = (_POD_SET, _CLUSTER_QUEUE, _MANAGED, _CLASS, _PARTIAL, *_LOCAL_QUEUE)
    related = (WorkloadPriorityClass,)

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        said, owner = pod.annotations, pod.controller
        # These make a pod only once the last is ready.
        staged = (owner and owner.kind == "StatefulSet") or is_staged(pod)
        if _WORKLOAD not in said or staged:
            return None
        return Membership(self, pod.namespace, said[_WORKLOAD], pod.labels.get(_POD_SET, ""))

    def read(
        self, group: KueueWorkload, gang: Membership, pods: Sequence[Pod], objects: Lookup
    ) -> JobSpec:
        """A pod set with no pod yet may be waiting for the others to run, so it does not count."""
        done = {each.name: each.count or 0 for each in group.state.reclaimable_pods}
        present = {pod.labels.get(_POD_SET, "") for pod in pods}
        needs = {name: count - done.get(name, 0) for name, count in group.counts.items()}
        if present == {""} and len(needs) == 1:
            root = Group("", sum(needs.values()))
        else:
            sets = tuple(Group(name, n) for name, n in needs.items() if name in present and n > 0)
            root = Group("", 1, sets)
        if root.least < 2 or group.condition("Finished"):
            return no_gang()
        return JobSpec(root, disruption=Disruption.SINGLE, by_presence=bool(needs.keys() - present))

    def without_object(self, pods: Sequence[Pod]) -> JobSpec:
        return of_those_present(pods, Disruption.SINGLE)

    def marks(self, obj: Object, pod: Pod) -> Terms:
        said = obj.annotations | obj.labels
        name = next(filter(None, map(said.get, _LOCAL_QUEUE)), "")
        return Terms(local_queue=name, workload_class=said.get(_CLASS, ""))

    def looked_up(self, terms: Terms, pod: Pod, objects: Lookup) -> Terms:
        name, gated = _workload_name(pod, terms), _is_gated(pod)
        workload = objects.get(KueueWorkload, name, pod.namespace) if name else None
        if workload and (held := workload.why_held) and (gated or was_admitted(pod)):
            return Terms(held=held)
        if gated:
            return Terms(held=f"Kueue holds it in LocalQueue {printable(terms.local_queue)}")
        if workload and workload.state.admission and not workload.condition("Finished"):
            pod_set, counts = pod.labels.get(_POD_SET, ""), workload.counts
            count = counts.get(pod_set, sum(counts.values()))
            queue = workload.state.admission.cluster_queue
            return Terms(
                admission=Admission(queue, name, pod_set if pod_set in counts else "", count)
            )
        class_ = terms.workload_class and objects.get(WorkloadPriorityClass, terms.workload_class)
        queued = terms.local_queue and not was_admitted(pod)  # or it would outrank any pod
        return Terms(priority=class_.value) if class_ and queued else NO_TERMS
