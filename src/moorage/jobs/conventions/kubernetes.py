"""Kubernetes' own gangs."""

import dataclasses
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from moorage.jobs.convention import Convention, MemberCounts, Membership
from moorage.jobs.model import Disruption, JobError, JobSettings, JobSpec, job_spec
from moorage.objects.meta import Int32, Object, Part
from moorage.objects.pod import Pod

_SCHEDULED = "PodGroupScheduled"


class PodGroupCondition(Part, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class PodGroupStatus(Part, frozen=True):
    conditions: tuple[PodGroupCondition, ...] | None = None


class GangPolicy(Part, frozen=True):
    min_count: Int32 = 0


class SchedulingPolicy(Part, frozen=True):
    gang: GangPolicy | None = None


class TopologyConstraint(Part, frozen=True):
    key: str = ""


class SchedulingConstraints(Part, frozen=True):
    topology: tuple[TopologyConstraint, ...] = ()


class KubernetesSpec(Part, frozen=True):
    scheduling_policy: SchedulingPolicy = SchedulingPolicy()
    scheduling_constraints: SchedulingConstraints = SchedulingConstraints()
    resource_claims: tuple[dict[str, Any], ...] = ()
    disruption_mode: str | dict[str, Any] = ""
    """`Pod` or `PodGroup` in 1.36, and from then on an object with the key `single` or `all`."""


class KubernetesPodGroup(Object, frozen=True):
    """Kubernetes' own, from 1.36."""

    API_VERSION = "scheduling.k8s.io/v1alpha2"
    KIND = "PodGroup"
    PLURAL = "podgroups"

    spec: KubernetesSpec = KubernetesSpec()
    status: PodGroupStatus = PodGroupStatus()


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
        self, group: KubernetesPodGroup, gang: Membership, pods: Sequence[Pod]
    ) -> JobSpec | None:
        fields = group.spec
        policy, topology = fields.scheduling_policy.gang, fields.scheduling_constraints.topology
        if fields.resource_claims:
            raise JobError("spec.resourceClaims is not supported")
        if len(topology) > 1:
            raise JobError("spec.schedulingConstraints.topology may have one key only")
        if not (policy or topology):
            return None
        key = topology[0].key if topology else ""
        spec = job_spec(policy.min_count if policy else 1, required_topology=key)
        single = fields.disruption_mode == "Pod" or "single" in fields.disruption_mode
        return dataclasses.replace(spec, disruption=Disruption.SINGLE) if single else spec

    def status(
        self, group: KubernetesPodGroup, counts: MemberCounts, now: float, message: str
    ) -> dict[str, Any]:
        current = next((c for c in group.status.conditions or () if c.type == _SCHEDULED), None)
        if current and current.status == "True":
            return {}  # it records that the gang started, whatever happens later
        policy = group.spec.scheduling_policy.gang
        if sum(counts) - counts.pending >= max(1, policy.min_count if policy else 1):
            status, reason, message = "True", "Scheduled", ""
        elif message and not (current and current.message == message):
            status, reason = "False", "Unschedulable"
        else:
            return {}
        condition = {
            "type": _SCHEDULED,
            "status": status,
            "reason": reason,
            "message": message,
            "lastTransitionTime": datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        }
        return {"conditions": [condition]}

    def with_minimum(self, group: KubernetesPodGroup, members: int) -> KubernetesPodGroup:
        policy = SchedulingPolicy(GangPolicy(members))
        return replace(group, spec=replace(group.spec, scheduling_policy=policy))


class Workloads(Convention[Workload]):
    kind = Workload
    declares_several = True

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        if (ref := pod.spec.workload_ref) is None:
            return None
        return Membership(
            self, pod.namespace, ref.name, "", (ref.pod_group, ref.pod_group_replica_key)
        )

    def read(self, group: Workload, gang: Membership, pods: Sequence[Pod]) -> JobSpec | None:
        for each in group.spec.pod_groups:
            if each.name == gang.part[0]:
                return job_spec(each.policy.gang.min_count) if each.policy.gang else None
        raise JobError(f"it has no pod group named {gang.part[0][:80]!r}")

    def with_minimum(self, group: Workload, members: int) -> Workload:
        return group  # which of its groups is meant cannot be told
