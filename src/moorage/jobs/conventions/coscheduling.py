"""The PodGroup of scheduler-plugins."""

from collections.abc import Sequence
from typing import Any

from moorage.jobs.convention import Lookup, MemberCounts, Membership, WithMinMember
from moorage.jobs.conventions._phases import PhaseStatus
from moorage.jobs.model import JobSettings, JobSpec, job_spec
from moorage.objects.meta import Int32, Object, Part
from moorage.objects.pod import Pod
from moorage.objects.quantity import Quantity

POD_GROUP_LABEL = "scheduling.x-k8s.io/pod-group"


class CoschedulingSpec(Part, frozen=True):
    min_member: Int32 = 0
    min_resources: dict[str, Quantity] | None = None


class CoschedulingPodGroup(Object, frozen=True):
    API_VERSION = "scheduling.x-k8s.io/v1alpha1"
    KIND = "PodGroup"
    PLURAL = "podgroups"

    spec: CoschedulingSpec = CoschedulingSpec()
    status: PhaseStatus = PhaseStatus()


class PodGroups(WithMinMember[CoschedulingPodGroup]):
    kind: type[CoschedulingPodGroup] = CoschedulingPodGroup
    joined_by: tuple[str, ...] = (POD_GROUP_LABEL,)

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        name = pod.metadata.labels.get(self.joined_by[0])
        return Membership(self, pod.namespace, name) if name else None

    def read(
        self, group: CoschedulingPodGroup, gang: Membership, pods: Sequence[Pod], objects: Lookup
    ) -> JobSpec:
        return job_spec(group.spec.min_member, total=group.spec.min_resources)

    def status(
        self, group: CoschedulingPodGroup, counts: MemberCounts, now: float, message: str
    ) -> dict[str, Any]:
        return group.status.changes(_phase(group, counts), counts)


def _phase(group: CoschedulingPodGroup, counts: MemberCounts) -> str:
    minimum = max(1, group.spec.min_member)
    if counts.succeeded >= minimum:
        return "Finished"
    if counts.failed and counts.failed + counts.running + counts.succeeded >= minimum:
        return "Running" if counts.running + counts.succeeded >= minimum else "Failed"
    if counts.running + counts.succeeded >= minimum:
        return "Running"
    if sum(counts) >= minimum:
        return "Scheduling"
    return group.status.phase if group.status.phase in ("Finished", "Failed") else "Pending"
