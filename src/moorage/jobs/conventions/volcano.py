"""Volcano's PodGroup."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from moorage.jobs.convention import Lookup, MemberCounts, Membership, WithMinMember
from moorage.jobs.conventions._phases import PhaseStatus
from moorage.jobs.conventions.volcano_topology import HyperNode, NetworkTopology, labeller
from moorage.jobs.model import REQUIRED_TOPOLOGY, Group, JobError, JobSettings, JobSpec, job_spec
from moorage.jobs.terms import Terms, seconds_in
from moorage.jobs.topology import MAX_POD_SETS, NO_LEVELS, Levels, bound_by
from moorage.objects.kinds import SYSTEM_NAMESPACE
from moorage.objects.meta import Int32, Object, Part
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.quantity import Quantity
from moorage.objects.selectors import LabelSelector

ROLE = "volcano.sh/task-spec"
NUMA_POLICY = "volcano.sh/numa-topology-policy"
MODE, TIER = "volcano.sh/network-topology-mode", "volcano.sh/network-topology-highest-tier"
_QUEUES = "scheduling.volcano.sh/queue-name", "volcano.sh/queue-name"
_PREEMPTABLE, _COOLDOWN = "volcano.sh/preemptable", "volcano.sh/cooldown-time"
_TRUE = "1", "t", "T", "true", "True", "TRUE"
# Volcano's controller also lists each request under the names that ResourceQuota uses.
_QUOTA_NAMES = ("requests.", "limits.", "count/")
_SHARES = ("volcano.sh/vgpu-", "volcano.sh/gpu-")


class SubGroupPolicy(Part, frozen=True):
    name: str = ""
    network_topology: NetworkTopology | None = None
    label_selector: LabelSelector = LabelSelector()
    match_label_keys: tuple[str, ...] = ()
    sub_group_size: Int32 = 1
    min_sub_groups: Int32 = 0


class VolcanoSpec(Part, frozen=True):
    min_member: Int32 = 0
    min_task_member: dict[str, Int32] | None = None
    min_resources: dict[str, Quantity] | None = None
    network_topology: NetworkTopology | None = None
    sub_group_policy: tuple[SubGroupPolicy, ...] = ()
    queue: str = ""
    priority_class_name: str = ""


class VolcanoPodGroup(Object, frozen=True):
    API_VERSION = "scheduling.volcano.sh/v1beta1"
    KIND = "PodGroup"
    PLURAL = "podgroups"

    spec: VolcanoSpec = VolcanoSpec()
    status: PhaseStatus = PhaseStatus()


class PodGroups(WithMinMember[VolcanoPodGroup]):
    kind = VolcanoPodGroup
    joined_by = ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name")
    marked_by = (ROLE, *_QUEUES, _PREEMPTABLE, _COOLDOWN, NUMA_POLICY, MODE, TIER)
    related = (HyperNode,)
    describes_nodes = HyperNode
    scheduler_name = "volcano"
    has_status_subresource = False

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        name = next(filter(None, map(pod.annotations.get, self.joined_by)), "")
        return Membership(self, pod.namespace, name, role_of(pod)) if name else None

    def read(
        self, group: VolcanoPodGroup, gang: Membership, pods: Sequence[Pod], objects: Lookup
    ) -> JobSpec:
        fields = group.spec
        roles = fields.min_task_member or {}
        if sum(roles.values()) > fields.min_member > 0:
            roles = {}  # as in Volcano, where a job's lower minAvailable overrides its tasks'
        total = fields.min_resources or {}
        total = {name: each for name, each in total.items() if not name.startswith(_QUOTA_NAMES)}
        groups = [Group(*role) for role in roles.items() if role[0]]
        return arranged(job_spec(fields.min_member, groups, total), group, pods, objects)

    def terms(self, group: VolcanoPodGroup) -> Terms:
        return Terms(named_queue(group.spec.queue), group.spec.priority_class_name)

    def marks(self, obj: Object, pod: Pod) -> Terms:
        said, unsupported = obj.labels | obj.annotations, ""
        if said.get(NUMA_POLICY) in ("restricted", "single-numa-node"):
            unsupported = f"topologyPolicy, or the annotation {NUMA_POLICY}, is not supported"
        for container in pod.spec.containers if obj is pod else ():
            for name in container.resources.requests:
                if name.startswith(_SHARES):
                    unsupported = f"{name} is not supported: only Volcano can choose its card"
        preemptible = said[_PREEMPTABLE] in _TRUE if _PREEMPTABLE in said else None
        if (pod.namespace, pod.spec.scheduler_name) == (SYSTEM_NAMESPACE, self.scheduler_name):
            preemptible = False
        return Terms(
            named_queue(next(filter(None, map(said.get, _QUEUES)), "")),
            preemptible=preemptible,
            min_run_time=seconds_in(said.get(_COOLDOWN, "")),
            unsupported=unsupported,
        )

    def levels(self, said: Mapping[str, str], objects: Lookup) -> Levels:
        mode, tier = said.get(MODE, ""), said.get(TIER, "")
        if not (mode or tier):
            return NO_LEVELS
        number = int(tier) if tier.isdecimal() and len(tier) < 10 else None
        topology = NetworkTopology(mode.lower(), number, tier)
        return Levels(*topology.labels(objects, f"the annotation {TIER}"))

    def node_labels(self, objects: Lookup) -> Callable[[Node], Node]:
        return labeller(objects.all(HyperNode))

    def status(
        self, group: VolcanoPodGroup, counts: MemberCounts, now: float, message: str
    ) -> dict[str, Any]:
        """Never Pending: Volcano's job controller creates no pod until the group has left that."""
        if sum(counts) - counts.pending >= max(1, group.spec.min_member):
            phase = "Running" if counts.unfinished else "Completed"
        else:
            phase = "Unknown" if counts.running and counts.pending else "Inqueue"
        return group.status.changes(phase, counts)


def role_of(pod: Pod) -> str:
    return pod.annotations.get(ROLE) or pod.labels.get(ROLE, "")


def named_queue(name: str) -> str:
    """Volcano writes `default` where the user named none, so placement rules still decide."""
    return "" if name == "default" else name


def arranged(
    spec: JobSpec, group: VolcanoPodGroup, pods: Sequence[Pod], objects: Lookup
) -> JobSpec:
    """The job with the group's sub-groups and network topology."""
    fields = group.spec
    if len(fields.sub_group_policy) > MAX_POD_SETS:
        raise JobError(f"spec.subGroupPolicy is limited to {MAX_POD_SETS} entries")
    for policy in fields.sub_group_policy:
        spec = _with_sub_groups(spec, policy, pods, objects)
    named = any(REQUIRED_TOPOLOGY in each.annotations for each in (group, *pods))
    if fields.network_topology is None or named:
        return spec
    levels = fields.network_topology.labels(objects, "spec.networkTopology")
    return bound_by(spec, "", pods, Levels(*levels))


def _with_sub_groups(
    spec: JobSpec, policy: SubGroupPolicy, pods: Sequence[Pod], objects: Lookup
) -> JobSpec:
    if min(policy.sub_group_size, policy.min_sub_groups) < 0:
        raise JobError("spec.subGroupPolicy has a negative number")
    roles, tasks = {}, set()
    for pod in pods:
        values = [pod.labels.get(key, "") for key in policy.match_label_keys]
        matches = all(values) and policy.label_selector.matches(pod.labels)
        if matches and pod.name not in spec.role_of:
            roles[pod.name] = " ".join((policy.name, "sub-group", *values))
            tasks.add(role_of(pod))
    topology, field = policy.network_topology, f"the networkTopology of {policy.name[:80]}"
    levels = topology.labels(objects, field) if topology else ("", "")
    size = max(1, policy.sub_group_size)
    below = [Group(name, size, (), *levels) for name in dict.fromkeys(roles.values())]
    if (absent := policy.min_sub_groups - len(below)) > 0:
        below.append(Group(f"sub-groups that {policy.name} lacks", absent * size))
    # The sub-groups go below their pods' task, whose minimum they help to meet.
    parents = [each for each in spec.root.groups if each.name in tasks and not each.groups]
    name = parents[0].name if len(parents) == 1 else f"{policy.name} sub-groups"
    least = sum(each.min_members for each in parents)
    parent = Group(name, least, tuple(below), min_groups=min(policy.min_sub_groups, len(below)))
    merged = {each.name for each in parents}
    roles |= {pod.name: name for pod in pods if role_of(pod) in merged and pod.name not in roles}
    others = (each for each in spec.root.groups if each.name not in merged)
    root = replace(spec.root, groups=(*others, parent))
    return replace(spec, root=root, role_of=roles | dict(spec.role_of))
