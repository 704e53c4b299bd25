"""Kubernetes' own gangs."""

import dataclasses
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Self

from msgspec.structs import replace

from moorage.jobs.convention import Convention, Lookup, MemberCounts, Membership
from moorage.jobs.model import Disruption, Group, JobError, JobSettings, JobSpec, job_spec
from moorage.jobs.terms import Terms
from moorage.objects.meta import Int32, Object, Part
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import SchedulingGroup, WorkloadRef

_OF_1_36 = "scheduling.k8s.io/v1alpha2"


class PodGroupCondition(Part, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class PodGroupStatus(Part, frozen=True):
    conditions: tuple[PodGroupCondition, ...] | None = None

    def changes(self, type_: str, started: bool, now: float, message: str) -> dict[str, Any]:
        """What to write, if anything, so that this condition says whether the group started."""
        current = next((each for each in self.conditions or () if each.type == type_), None)
        if current and current.status == "True":
            return {}  # it records that the gang started, whatever happens later
        if started:
            status, reason, message = "True", "Scheduled", ""
        elif message and not (current and current.message == message):
            status, reason = "False", "Unschedulable"
        else:
            return {}
        condition = {
            "type": type_,
            "status": status,
            "reason": reason,
            "message": message,
            "lastTransitionTime": datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        }
        return {"conditions": [condition]}


class GangPolicy(Part, frozen=True):
    min_count: Int32 = 0


class SchedulingPolicy(Part, frozen=True):
    gang: GangPolicy | None = None


class TopologyConstraint(Part, frozen=True):
    key: str = ""


class SchedulingConstraints(Part, frozen=True):
    topology: tuple[TopologyConstraint, ...] = ()


class GroupSpec(Part, frozen=True):
    """What a PodGroup and a CompositePodGroup have in common."""

    parent_composite_pod_group_name: str = ""
    scheduling_constraints: SchedulingConstraints = SchedulingConstraints()
    disruption_mode: str | dict[str, Any] = ""
    """`Pod` or `PodGroup` in 1.36, and from then on an object with the key `single` or `all`."""

    @property
    def topology_key(self) -> str:
        topology = self.scheduling_constraints.topology
        if len(topology) > 1:
            raise JobError("spec.schedulingConstraints.topology may have one key only")
        return topology[0].key if topology else ""

    @property
    def is_disrupted_singly(self) -> bool:
        return self.disruption_mode == "Pod" or "single" in self.disruption_mode

    def under_copy(self, suffix: str) -> Self:
        parent = self.parent_composite_pod_group_name
        return replace(self, parent_composite_pod_group_name=parent and parent + suffix)


class KubernetesSpec(GroupSpec, frozen=True):
    scheduling_policy: SchedulingPolicy = SchedulingPolicy()
    resource_claims: tuple[dict[str, Any], ...] = ()
    priority_class_name: str = ""
    priority: Int32 | None = None
    preemption_policy: str = ""

    @property
    def min_count(self) -> int:
        return self.scheduling_policy.gang.min_count if self.scheduling_policy.gang else 1

    def as_group(self, name: str) -> Group:
        if self.resource_claims:
            raise JobError("spec.resourceClaims is not supported")
        return Group(name, self.min_count, required_topology=self.topology_key)


class KubernetesPodGroup(Object, frozen=True):
    """Kubernetes' own, from 1.36."""

    API_VERSION = "scheduling.k8s.io/v1beta1"
    OTHER_VERSIONS = "scheduling.k8s.io/v1alpha3", _OF_1_36
    KIND = "PodGroup"
    PLURAL = "podgroups"

    spec: KubernetesSpec = KubernetesSpec()
    status: PodGroupStatus = PodGroupStatus()
    api_version: str = ""

    @property
    def condition_type(self) -> str:
        return "PodGroupScheduled" if self.api_version == _OF_1_36 else "PodGroupInitiallyScheduled"


class WorkloadPodGroup(Part, frozen=True):
    name: str = ""
    policy: SchedulingPolicy = SchedulingPolicy()


class WorkloadSpec(Part, frozen=True):
    pod_groups: tuple[WorkloadPodGroup, ...] = ()


class Workload(Object, frozen=True):
    """The form that Kubernetes' gangs had in 1.35."""

    API_VERSION = "scheduling.k8s.io/v1alpha1"
    KIND = "Workload"
    PLURAL = "workloads"

    spec: WorkloadSpec = WorkloadSpec()


class PodGroups(Convention[KubernetesPodGroup]):
    kind = KubernetesPodGroup

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        group = pod.spec.scheduling_group
        if group is None or not group.pod_group_name:
            return None
        return Membership(self, pod.namespace, group.pod_group_name)

    def read(
        self, group: KubernetesPodGroup, gang: Membership, pods: Sequence[Pod], objects: Lookup
    ) -> JobSpec | None:
        fields = group.spec
        root = fields.as_group("")
        if not (fields.scheduling_policy.gang or root.required_topology):
            return None
        spec = job_spec(root.min_members, required_topology=root.required_topology)
        single = fields.is_disrupted_singly
        return dataclasses.replace(spec, disruption=Disruption.SINGLE) if single else spec

    def terms(self, group: KubernetesPodGroup) -> Terms:
        """Admission writes 0 into a group that names no class, which then takes its pods'."""
        fields = group.spec
        priority = fields.priority if fields.priority_class_name else fields.priority or None
        return Terms("", fields.priority_class_name, priority, fields.preemption_policy)

    def status(
        self, group: KubernetesPodGroup, counts: MemberCounts, now: float, message: str
    ) -> dict[str, Any]:
        started = sum(counts) - counts.pending >= max(1, group.spec.min_count)
        return group.status.changes(group.condition_type, started, now, message)

    def with_minimum(self, group: KubernetesPodGroup, members: int) -> KubernetesPodGroup:
        policy = SchedulingPolicy(GangPolicy(members))
        return replace(group, spec=replace(group.spec, scheduling_policy=policy))

    def copy_of_group(self, group: KubernetesPodGroup, suffix: str) -> KubernetesPodGroup:
        return replace(super().copy_of_group(group, suffix), spec=group.spec.under_copy(suffix))

    def copy_of_member(self, pod: Pod, gang: Membership, suffix: str) -> Pod:
        group = SchedulingGroup(gang.name + suffix)
        return replace(pod, spec=replace(pod.spec, scheduling_group=group))


class Workloads(Convention[Workload]):
    kind = Workload
    declares_several = True

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        if (ref := pod.spec.workload_ref) is None:
            return None
        return Membership(
            self, pod.namespace, ref.name, "", (ref.pod_group, ref.pod_group_replica_key)
        )

    def read(
        self, group: Workload, gang: Membership, pods: Sequence[Pod], objects: Lookup
    ) -> JobSpec | None:
        for each in group.spec.pod_groups:
            if each.name == gang.part[0]:
                return job_spec(each.policy.gang.min_count) if each.policy.gang else None
        raise JobError(f"it has no pod group named {gang.part[0][:80]!r}")

    def copy_of_member(self, pod: Pod, gang: Membership, suffix: str) -> Pod:
        reference = WorkloadRef(gang.name + suffix, *gang.part)
        return replace(pod, spec=replace(pod.spec, workload_ref=reference))
