"""Volcano's PodGroup."""

from collections.abc import Sequence
from typing import Any

from moorage.jobs.convention import Convention, MemberCounts, Membership
from moorage.jobs.conventions._phases import PhaseStatus
from moorage.jobs.model import REQUIRED_TOPOLOGY, Group, JobError, JobSettings, JobSpec, job_spec
from moorage.objects.meta import Int32, Object, Part
from moorage.objects.pod import Pod
from moorage.objects.quantity import Quantity

_ROLE = "volcano.sh/task-spec"
# Volcano's controller also lists each request under the names that ResourceQuota uses.
_QUOTA_NAMES = ("requests.", "limits.", "count/")


class NetworkTopology(Part, frozen=True):
    mode: str = "hard"


class SubGroupPolicy(Part, frozen=True):
    name: str = ""
    network_topology: NetworkTopology | None = None


class VolcanoSpec(Part, frozen=True):
    min_member: Int32 = 0
    min_task_member: dict[str, Int32] | None = None
    min_resources: dict[str, Quantity] | None = None
    network_topology: NetworkTopology | None = None
    sub_group_policy: tuple[SubGroupPolicy, ...] = ()


class VolcanoPodGroup(Object, frozen=True):
    API_VERSION = "scheduling.volcano.sh/v1beta1"
    KIND = "PodGroup"
    PLURAL = "podgroups"

    spec: VolcanoSpec = VolcanoSpec()
    status: PhaseStatus = PhaseStatus()


class PodGroups(Convention[VolcanoPodGroup]):
    kind = VolcanoPodGroup
    joined_by = ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name")
    scheduler_name = "volcano"

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        said = pod.metadata.annotations
        name = next(filter(None, map(said.get, self.joined_by)), "")
        if not name:
            return None
        return Membership(self, pod.namespace, name, said.get(_ROLE) or pod.labels.get(_ROLE, ""))

    def read(self, group: VolcanoPodGroup, gang: Membership, pods: Sequence[Pod]) -> JobSpec:
        fields = group.spec
        if fields.sub_group_policy:
            raise JobError("spec.subGroupPolicy is not supported")
        named = any(REQUIRED_TOPOLOGY in each.annotations for each in (group, *pods))
        if fields.network_topology and fields.network_topology.mode != "soft" and not named:
            raise JobError(
                "spec.networkTopology names tiers of HyperNodes, which Moorage does not read; "
                f"name the tier's node label in the annotation {REQUIRED_TOPOLOGY}"
            )
        roles = fields.min_task_member or {}
        if sum(roles.values()) > fields.min_member > 0:
            roles = {}  # as in Volcano, where a job's lower minAvailable overrides its tasks'
        total = fields.min_resources or {}
        total = {name: each for name, each in total.items() if not name.startswith(_QUOTA_NAMES)}
        return job_spec(
            fields.min_member, [Group(*role) for role in roles.items() if role[0]], total
        )

    def status(
        self, group: VolcanoPodGroup, counts: MemberCounts, now: float, message: str
    ) -> dict[str, Any]:
        """Never Pending: Volcano's job controller creates no pod until the group has left that."""
        if sum(counts) - counts.pending >= max(1, group.spec.min_member):
            phase = "Running" if counts.unfinished else "Completed"
        else:
            phase = "Unknown" if counts.running and counts.pending else "Inqueue"
        return group.status.changes(phase, counts)
