"""The objects in which other schedulers' users declare gangs. Four kinds are named PodGroup."""

from typing import Any

from moorage.objects.meta import Int32, Object, Part
from moorage.objects.quantity import Quantity


class PodGroupCondition(Part, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class PodGroupStatus(Part, frozen=True):
    """The fields of all the kinds together."""

    phase: str = ""
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    conditions: tuple[PodGroupCondition, ...] | None = None


class CoschedulingSpec(Part, frozen=True):
    min_member: Int32 = 0
    min_resources: dict[str, Quantity] | None = None


class CoschedulingPodGroup(Object, frozen=True):
    """The PodGroup of scheduler-plugins."""

    API_VERSION = "scheduling.x-k8s.io/v1alpha1"
    KIND = "PodGroup"
    PLURAL = "podgroups"

    spec: CoschedulingSpec = CoschedulingSpec()
    status: PodGroupStatus = PodGroupStatus()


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
    status: PodGroupStatus = PodGroupStatus()


class KaiTopologyConstraint(Part, frozen=True):
    """The levels are node labels."""

    required_topology_level: str = ""
    preferred_topology_level: str = ""


class KaiSubGroup(Part, frozen=True):
    name: str = ""
    min_member: Int32 = 0
    parent: str | None = None
    topology_constraint: KaiTopologyConstraint | None = None


class KaiSpec(Part, frozen=True):
    min_member: Int32 = 0
    sub_groups: tuple[KaiSubGroup, ...] = ()
    topology_constraint: KaiTopologyConstraint = KaiTopologyConstraint()


class KaiPodGroup(Object, frozen=True):
    API_VERSION = "scheduling.run.ai/v2alpha2"
    KIND = "PodGroup"
    PLURAL = "podgroups"

    spec: KaiSpec = KaiSpec()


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


PodGroup = CoschedulingPodGroup | VolcanoPodGroup | KaiPodGroup | KubernetesPodGroup | Workload
POD_GROUP_KINDS: tuple[type[PodGroup], ...] = (
    CoschedulingPodGroup,
    VolcanoPodGroup,
    KaiPodGroup,
    KubernetesPodGroup,
    Workload,
)
