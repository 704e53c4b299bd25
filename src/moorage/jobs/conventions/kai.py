"""The PodGroup of NVIDIA's KAI scheduler."""

from collections.abc import Sequence

from msgspec.structs import replace

from moorage.jobs.convention import Convention, Lookup, Membership
from moorage.jobs.model import Group, JobError, JobSettings, JobSpec, job_spec
from moorage.objects.errors import printable
from moorage.objects.meta import Int32, Object, Part
from moorage.objects.pod import Pod

_MAX_DEPTH = 16


class KaiTopologyConstraint(Part, frozen=True):
    """The levels are node labels, or their aliases in the named Topology."""

    topology: str = ""
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class KaiSubGroup(Part, frozen=True):
    name: str = ""
    min_member: Int32 = 0
    min_sub_group: Int32 | None = None
    parent: str | None = None
    topology_constraint: KaiTopologyConstraint | None = None


class KaiSpec(Part, frozen=True):
    min_member: Int32 = 0
    min_sub_group: Int32 | None = None
    sub_groups: tuple[KaiSubGroup, ...] = ()
    topology_constraint: KaiTopologyConstraint = KaiTopologyConstraint()


class KaiPodGroup(Object, frozen=True):
    API_VERSION = "scheduling.run.ai/v2alpha2"
    KIND = "PodGroup"
    PLURAL = "podgroups"

    spec: KaiSpec = KaiSpec()


class KaiLevel(Part, frozen=True):
    node_label: str = ""
    alias: str = ""


class KaiTopologySpec(Part, frozen=True):
    levels: tuple[KaiLevel, ...] = ()


class KaiTopology(Object, frozen=True):
    API_VERSION = "kai.scheduler/v1alpha1"
    KIND = "Topology"
    PLURAL = "topologies"
    NAMESPACED = False

    spec: KaiTopologySpec = KaiTopologySpec()


class PodGroups(Convention[KaiPodGroup]):
    kind = KaiPodGroup
    joined_by = ("pod-group-name",)
    related = (KaiTopology,)

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        if not (name := pod.metadata.annotations.get("pod-group-name")):
            return None
        role = pod.labels.get("kai.scheduler/subgroup-name", "")
        return Membership(self, pod.namespace, name, role)

    def resolved(self, group: KaiPodGroup, get: Lookup) -> KaiPodGroup:
        def by_label(levels: KaiTopologyConstraint) -> KaiTopologyConstraint:
            topology = get(KaiTopology, levels.topology)
            labels = {
                each.alias: each.node_label
                for each in (topology.spec.levels if topology else ())
                if each.alias
            }
            required, preferred = levels.required_topology_level, levels.preferred_topology_level
            return KaiTopologyConstraint(
                levels.topology, labels.get(required, required), labels.get(preferred, preferred)
            )

        below = tuple(
            replace(
                each,
                topology_constraint=each.topology_constraint and by_label(each.topology_constraint),
            )
            for each in group.spec.sub_groups
        )
        levels = by_label(group.spec.topology_constraint)
        return replace(
            group, spec=replace(group.spec, sub_groups=below, topology_constraint=levels)
        )

    def read(self, group: KaiPodGroup, gang: Membership, pods: Sequence[Pod]) -> JobSpec:
        fields, levels = group.spec, group.spec.topology_constraint
        by_parent: dict[str, list[KaiSubGroup]] = {}
        for each in fields.sub_groups:
            by_parent.setdefault(each.parent or "", []).append(each)
        groups = _below("", by_parent, _MAX_DEPTH)
        if by_parent:
            raise JobError(
                f"the parent {printable(next(iter(by_parent)))} of a sub-group is missing, "
                f"is its own ancestor, or is over {_MAX_DEPTH} deep"
            )
        return job_spec(
            fields.min_member,
            groups,
            min_groups=fields.min_sub_group,
            required_topology=levels.required_topology_level,
            preferred_topology=levels.preferred_topology_level,
        )


def _below(parent: str, by_parent: dict[str, list[KaiSubGroup]], depth: int) -> tuple[Group, ...]:
    """Takes what it reads out of `by_parent`."""
    groups = []
    for each in by_parent.pop(parent, ()) if depth else ():
        levels = each.topology_constraint or KaiTopologyConstraint()
        required, preferred = levels.required_topology_level, levels.preferred_topology_level
        below = _below(each.name, by_parent, depth - 1)
        minimum = 0 if below else each.min_member
        groups.append(Group(each.name, minimum, below, required, preferred, each.min_sub_group))
    return tuple(groups)
