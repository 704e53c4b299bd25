"""A pod's spec and status."""

from msgspec import field

from moorage.objects import features
from moorage.objects.affinity import Affinity, Toleration, TopologySpreadConstraint
from moorage.objects.container import Container, ContainerStatus, ResourceRequirements
from moorage.objects.meta import Int32, Part, Time
from moorage.objects.quantity import Quantity
from moorage.objects.volume import PodResourceClaim, Volume


class Named(Part, frozen=True):
    name: str = ""


class SchedulingGroup(Part, frozen=True):
    pod_group_name: str = ""


class WorkloadRef(Part, frozen=True):
    name: str = ""
    pod_group: str = ""
    pod_group_replica_key: str = ""


class PodSpec(Part, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: ResourceRequirements | None = None
    overhead: dict[str, Quantity] | None = None
    node_name: str = ""
    scheduler_name: str = "default-scheduler"
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[TopologySpreadConstraint, ...] = ()
    scheduling_gates: tuple[Named, ...] = ()
    priority: Int32 | None = None
    priority_class_name: str = ""
    preemption_policy: str = ""
    runtime_class_name: str = ""
    host_network: bool = False
    host_users: bool = True
    volumes: tuple[Volume, ...] = ()
    resource_claims: tuple[PodResourceClaim, ...] = ()
    active_deadline_seconds: int | None = None
    termination_grace_period_seconds: int = 30
    image_pull_secrets: tuple[Named, ...] = ()
    scheduling_group: SchedulingGroup | None = None
    workload_ref: WorkloadRef | None = None

    @property
    def features(self) -> list[str]:
        """Those that a node must declare in order to run it."""
        found = []
        if self.host_network and not self.host_users:
            found.append(features.USER_NAMESPACE_ON_HOST_NETWORK)
        for container in self.containers + self.init_containers:
            for rule in container.restart_policy_rules:
                if rule.action == "RestartAllContainers":
                    found.append(features.RESTART_ALL)
            for mount in container.volume_mounts:
                if mount.bind_mount_options:
                    found.append(features.BIND_MOUNT_OPTIONS)
        return found


class PodCondition(Part, frozen=True):
    """Without its times, which nothing reads, and which would keep pods from sharing conditions."""

    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    observed_generation: int = 0


class PodStatus(Part, frozen=True):
    phase: str = ""
    conditions: tuple[PodCondition, ...] = ()
    nominated_node_name: str = ""
    start_time: Time | None = None
    pod_ip: str = field(default="", name="podIP")
    qos_class: str = ""
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodResourceClaim, ...] = ()
    extended_resource_claim_status: PodResourceClaim | None = None
    resources: ResourceRequirements | None = None
    allocated_resources: dict[str, Quantity] | None = None

    @property
    def finished_at(self) -> float | None:
        """When the last of its containers to end did so, in Unix seconds."""
        statuses = self.container_statuses + self.init_container_statuses
        ends = (status.state.terminated for status in statuses)
        times = (end.finished_at.timestamp() for end in ends if end and end.finished_at)
        return max((time for time in times if time > 0), default=None)
