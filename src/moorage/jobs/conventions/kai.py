"""The PodGroup of NVIDIA's KAI scheduler."""

from collections.abc import Sequence

from moorage.jobs.convention import Convention, Membership
from moorage.jobs.model import Group, JobError, JobSettings, JobSpec, job_spec
from moorage.objects.errors import printable
from moorage.objects.meta import Int32, Object, Part
from moorage.objects.pod import Pod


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


class PodGroups(Convention[KaiPodGroup]):
    kind = KaiPodGroup

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        if not (name := pod.metadata.annotations.get("pod-group-name")):
            return None
        role = pod.labels.get("kai.scheduler/subgroup-name", "")
        return Membership(self, pod.namespace, name, role)

    def read(self, group: KaiPodGroup, gang: Membership, pods: Sequence[Pod]) -> JobSpec:
        fields, levels = group.spec, group.spec.topology_constraint
        for each in fields.sub_groups:
            own = each.topology_constraint or KaiTopologyConstraint()
            if own.required_topology_level not in ("", levels.required_topology_level):
                raise JobError(
                    f"the topologyConstraint of sub-group {printable(each.name)} "
                    "is not supported; set it on the whole group"
                )
        parents = {each.parent for each in fields.sub_groups}
        leaves = [each for each in fields.sub_groups if each.name not in parents]
        return job_spec(
            fields.min_member,
            [Group(each.name, each.min_member) for each in leaves],
            required_topology=levels.required_topology_level,
            preferred_topology=levels.preferred_topology_level,
        )
