"""Which gang a pod belongs to, and what a gang needs, whichever convention declares it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from moorage.objects.meta import Object
from moorage.objects.pod import Pod
from moorage.objects.podgroup import (
    CoschedulingPodGroup,
    KaiPodGroup,
    KubernetesPodGroup,
    PodGroup,
    VolcanoPodGroup,
    Workload,
)
from moorage.objects.quantity import ResourceList, parse_amount
from moorage.queues.fields import printable
from moorage.queues.metadata import application_id
from moorage.queues.resources import Resources

TASK_GROUPS = "yunikorn.apache.org/task-groups"
TASK_GROUP_NAME = "yunikorn.apache.org/task-group-name"
POLICY_PARAMETERS = "yunikorn.apache.org/schedulingPolicyParameters"
REQUIRED_TOPOLOGY = "moorage.dev/required-topology"
PREFERRED_TOPOLOGY = "moorage.dev/preferred-topology"
STARTS_WITH = "moorage.dev/starts-with"
"""Set by each member's Binding, to the UID of the next member in the same plan. The last names the
first, so if any was left unbound, a bound member names a pending one."""

_COSCHEDULING_GROUP = "scheduling.x-k8s.io/pod-group"
_VOLCANO_ROLE = "volcano.sh/task-spec"


class GangError(Exception):
    """A gang's declaration cannot be used. The message names the field and the fix."""


class GangRef(NamedTuple):
    """A pod's membership of a gang."""

    kind: type[PodGroup] | None
    """The kind of object that declares the gang; None if task groups do."""
    object_key: str
    """That object's `namespace/name`; for task groups, `namespace/application id`."""
    role: str = ""
    group: str = ""
    """Which of a Workload's pod groups."""
    replica: str = ""

    @property
    def key(self) -> tuple[type[PodGroup] | None, str, str, str]:
        """The same for all the members of one gang."""
        return self.kind, self.object_key, self.group, self.replica


@dataclass(frozen=True, slots=True)
class TaskGroup:
    name: str
    min_member: int
    resources: Resources
    """Of one member, with `pods: 1`."""
    quantities: Mapping[str, str]
    """The same as a container's requests."""
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    constraints: Mapping[str, Any]
    """Fields of a pod's spec, as JSON."""


@dataclass(frozen=True, slots=True)
class GangSpec:
    min_members: int
    """Over all roles."""
    roles: Mapping[str, int] = field(default_factory=dict)
    """The minimum of each role that has one."""
    total: Resources = field(default_factory=dict)
    """What the gang declares that it needs in all, if it does."""
    task_groups: Mapping[str, TaskGroup] = field(default_factory=dict)
    hard: bool = True
    """Whether it is never to go on pod by pod."""
    timeout: float | None = None
    """In seconds. A PodGroup has none: it holds nothing while it waits."""
    required_topology: str = ""
    preferred_topology: str = ""
    """Node labels, of which all members must, or should, share one value."""
    unsupported: str = ""
    """A hard constraint that we do not model. The gang must wait, with this reason."""
    warnings: tuple[str, ...] = ()

    def with_topology_of(self, annotated: Object) -> "GangSpec":
        """Our annotations, on a member or on the PodGroup, beat the convention's own fields."""
        required = annotated.annotations.get(REQUIRED_TOPOLOGY, "").strip()
        preferred = annotated.annotations.get(PREFERRED_TOPOLOGY, "").strip()
        if not (required or preferred):
            return self
        answered = required and self.unsupported == _NETWORK_TOPOLOGY
        return replace(
            self,
            required_topology=required or self.required_topology,
            preferred_topology=preferred or self.preferred_topology,
            unsupported="" if answered else self.unsupported,
        )


_NETWORK_TOPOLOGY = (
    "the PodGroup's spec.networkTopology names tiers of HyperNodes, which Moorage does not read; "
    f"name the tier's node label in the annotation {REQUIRED_TOPOLOGY}"
)


def gang_of(pod: Pod, unique_ids: bool = False) -> GangRef | None:
    """`unique_ids` is the setting `generateUniqueAppId`."""
    meta, spec = pod.metadata, pod.spec
    annotations, labels = meta.annotations, meta.labels
    if annotations and (annotations.get(TASK_GROUPS) or annotations.get(TASK_GROUP_NAME)):
        key = f"{meta.namespace}/{application_id(pod, unique_ids)}"
        return GangRef(None, key, annotations.get(TASK_GROUP_NAME, ""))
    if spec.scheduling_group and (name := spec.scheduling_group.pod_group_name):
        return GangRef(KubernetesPodGroup, f"{meta.namespace}/{name}")
    if ref := spec.workload_ref:
        key = f"{meta.namespace}/{ref.name}"
        return GangRef(Workload, key, "", ref.pod_group, ref.pod_group_replica_key)
    if name := labels.get(_COSCHEDULING_GROUP, ""):
        return GangRef(CoschedulingPodGroup, f"{meta.namespace}/{name}")
    if not annotations:
        return None
    if name := (
        annotations.get("scheduling.k8s.io/group-name")
        or annotations.get("scheduling.volcano.sh/group-name", "")
    ):
        role = annotations.get(_VOLCANO_ROLE) or labels.get(_VOLCANO_ROLE, "")
        return GangRef(VolcanoPodGroup, f"{meta.namespace}/{name}", role)
    if name := annotations.get("pod-group-name", ""):
        role = labels.get("kai.scheduler/subgroup-name", "")
        return GangRef(KaiPodGroup, f"{meta.namespace}/{name}", role)
    return None


def read_pod_group(group: PodGroup, ref: GangRef | None = None) -> GangSpec | None:
    """None if the group's pods are to be scheduled one by one. A Workload needs the `ref`."""
    spec: GangSpec | None
    match group:
        case CoschedulingPodGroup():
            spec = _gang(group, group.spec.min_member, {}, group.spec.min_resources)
        case VolcanoPodGroup():
            spec = _read_volcano(group)
        case KaiPodGroup():
            spec = _read_kai(group)
        case KubernetesPodGroup():
            spec = _read_kubernetes(group)
        case Workload():
            spec = _read_workload(group, ref.group if ref else "")
    return spec and spec.with_topology_of(group)


def _gang(
    group: PodGroup, min_members: int, roles: Mapping[str, int], total: ResourceList | None = None
) -> GangSpec:
    if min(min_members, *roles.values(), 0) < 0:
        raise GangError(f"{group.KIND} {group.key}: a minimum number of members is negative")
    try:
        # Volcano's controller also lists each request under the names that ResourceQuota uses.
        amounts = {
            name: parse_amount(name, quantity)
            for name, quantity in (total or {}).items()
            if not name.startswith(("requests.", "limits.", "count/"))
        }
    except ValueError as error:
        raise GangError(f"{group.KIND} {group.key}: spec.minResources: {error}") from None
    return GangSpec(
        max(1, min_members, sum(roles.values())),
        {role: n for role, n in roles.items() if n},
        {name: n for name, n in amounts.items() if n > 0},
    )


def _read_volcano(group: VolcanoPodGroup) -> GangSpec:
    fields = group.spec
    roles = fields.min_task_member or {}
    if sum(roles.values()) > fields.min_member > 0:
        roles = {}  # as in Volcano, where a job's lower minAvailable overrides its tasks'
    spec = _gang(group, fields.min_member, roles, fields.min_resources)
    if fields.sub_group_policy:
        return replace(spec, unsupported="the PodGroup's spec.subGroupPolicy is not supported")
    if fields.network_topology and fields.network_topology.mode != "soft":
        return replace(spec, unsupported=_NETWORK_TOPOLOGY)
    return spec


def _read_kai(group: KaiPodGroup) -> GangSpec:
    fields = group.spec
    parents = {each.parent for each in fields.sub_groups}
    roles = {each.name: each.min_member for each in fields.sub_groups if each.name not in parents}
    required = fields.topology_constraint.required_topology_level
    unsupported = [
        f"the topologyConstraint of the PodGroup's sub-group {printable(each.name)} "
        "is not supported; set it on the whole group"
        for each in fields.sub_groups
        if each.topology_constraint
        and each.topology_constraint.required_topology_level not in ("", required)
    ]
    return replace(
        _gang(group, fields.min_member, roles),
        required_topology=required,
        preferred_topology=fields.topology_constraint.preferred_topology_level,
        unsupported=unsupported[0] if unsupported else "",
    )


def _read_kubernetes(group: KubernetesPodGroup) -> GangSpec | None:
    fields = group.spec
    gang, topology = fields.scheduling_policy.gang, fields.scheduling_constraints.topology
    if not (gang or topology or fields.resource_claims):
        return None
    unsupported = ""
    if fields.resource_claims:
        unsupported = "the PodGroup's spec.resourceClaims is not supported"
    elif len(topology) > 1:
        unsupported = "the PodGroup's spec.schedulingConstraints.topology may have one key only"
    return replace(
        _gang(group, gang.min_count if gang else 1, {}),
        required_topology=topology[0].key if topology else "",
        unsupported=unsupported,
    )


def _read_workload(workload: Workload, name: str) -> GangSpec | None:
    for each in workload.spec.pod_groups:
        if each.name == name:
            gang = each.policy.gang
            return _gang(workload, gang.min_count, {}) if gang else None
    raise GangError(f"Workload {workload.key} has no pod group named {name[:80]!r}")
