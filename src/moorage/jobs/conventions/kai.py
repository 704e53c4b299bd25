"""The PodGroup of NVIDIA's KAI scheduler."""

import math
from collections.abc import Mapping, Sequence

from moorage.jobs.convention import Lookup, Membership, WithMinMember
from moorage.jobs.model import Group, JobError, JobSettings, JobSpec, job_spec
from moorage.jobs.terms import NO_TERMS, Terms, seconds_in
from moorage.jobs.topology import NO_LEVELS, Levels, Slice, Topology, count_in
from moorage.objects.errors import printable
from moorage.objects.meta import Int32, Object, Part
from moorage.objects.node import Node
from moorage.objects.pod import Pod

_MAX_DEPTH = 16
_KAI = "kai.scheduler/"
_ROLE, _QUEUE, _NODE_POOL = f"{_KAI}subgroup-name", f"{_KAI}queue", f"{_KAI}node-pool"
_PREEMPTIBILITY = f"{_KAI}preemptibility"
_PREEMPTIBLE = {"preemptible": True, "non-preemptible": False}
_TOPOLOGY, _SEGMENT_SIZE = f"{_KAI}topology", f"{_KAI}segment-size"
_LEVELS = f"{_KAI}topology-required-placement", f"{_KAI}topology-preferred-placement"
_SEGMENT_LEVELS = tuple(key.replace("/", "/segment-") for key in _LEVELS)
_SHARED_CARD = "runai-gpu-group"
_SHARES = _FRACTION, _MEMORY = "gpu-fraction", "gpu-memory"
_CARDS, _CARD_MEMORY = "gpu-fraction-num-devices", "nvidia.com/gpu.memory"
GPU, NOT_PREEMPTIBLE_FROM = "nvidia.com/gpu", 100
CARD_PARTS = 2**20
"""Parts of a GPU are counted in these, so that floats add and subtract them exactly."""
_IF_ITS_OWN = "project", "priorityClassName"
"""Labels with names so common that they count only for pods that name KAI as their scheduler."""
TOPOLOGY_KEYS = *_LEVELS, _SEGMENT_SIZE
LEVEL_DETAILS = _TOPOLOGY, *_SEGMENT_LEVELS


class KaiTopologyConstraint(Part, frozen=True):
    """The levels are node labels, or their aliases in the named Topology."""

    topology: str = ""
    required_topology_level: str = ""
    preferred_topology_level: str = ""

    def labels(self, objects: Lookup) -> tuple[str, str]:
        topology = self.topology and objects.get(KaiTopology, self.topology)
        levels = topology.spec.levels if topology else ()
        labels = {each.alias: each.node_label for each in levels if each.alias}
        required, preferred = self.required_topology_level, self.preferred_topology_level
        return labels.get(required, required), labels.get(preferred, preferred)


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
    queue: str = ""
    priority_class_name: str = ""
    preemptibility: str = ""
    preemption_delay: str = ""


class KaiPodGroup(Object, frozen=True):
    API_VERSION = "scheduling.run.ai/v2alpha2"
    KIND = "PodGroup"
    PLURAL = "podgroups"

    spec: KaiSpec = KaiSpec()


class KaiTopology(Topology, frozen=True):
    API_VERSION = "kai.scheduler/v1alpha1"


class PodGroups(WithMinMember[KaiPodGroup]):
    kind = KaiPodGroup
    joined_by = ("pod-group-name",)
    marked_by = (
        *(_ROLE, _QUEUE, _PREEMPTIBILITY, _NODE_POOL, _SHARED_CARD, *_SHARES, _CARDS),
        *(*TOPOLOGY_KEYS, *LEVEL_DETAILS, *_IF_ITS_OWN),
    )
    related = (KaiTopology,)
    scheduler_name = "kai-scheduler"

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        if not (name := pod.metadata.annotations.get("pod-group-name")):
            return None
        return Membership(self, pod.namespace, name, pod.labels.get(_ROLE, ""))

    def read(
        self, group: KaiPodGroup, gang: Membership, pods: Sequence[Pod], objects: Lookup
    ) -> JobSpec:
        fields = group.spec
        by_parent: dict[str, list[KaiSubGroup]] = {}
        for each in fields.sub_groups:
            by_parent.setdefault(each.parent or "", []).append(each)
        groups = _below("", by_parent, _MAX_DEPTH, objects)
        if by_parent:
            raise JobError(
                f"the parent {printable(next(iter(by_parent)))} of a sub-group is missing, "
                f"is its own ancestor, or is over {_MAX_DEPTH} deep"
            )
        required, preferred = fields.topology_constraint.labels(objects)
        return job_spec(
            fields.min_member,
            groups,
            min_groups=fields.min_sub_group,
            required_topology=required,
            preferred_topology=preferred,
        )

    def terms(self, group: KaiPodGroup) -> Terms:
        fields = group.spec
        preemptible = _PREEMPTIBLE.get(fields.preemptibility)
        delay = seconds_in(fields.preemption_delay)
        return Terms(
            fields.queue,
            fields.priority_class_name,
            preemptible=preemptible,
            preemption_delay=delay,
        )

    def marks(self, obj: Object, pod: Pod) -> Terms:
        labels, its_own = obj.labels, pod.spec.scheduler_name == self.scheduler_name
        project, priority_class = (labels.get(key, "") if its_own else "" for key in _IF_ITS_OWN)
        preemptible = _PREEMPTIBLE.get(labels.get(_PREEMPTIBILITY, ""))
        if _SHARED_CARD in labels and pod.annotations.keys().isdisjoint(_SHARES):
            preemptible = False  # a reservation pod: the sharers would go on using its card
        return Terms(
            labels.get(_QUEUE) or project,
            priority_class,
            preemptible=preemptible,
            preemptible_below=NOT_PREEMPTIBLE_FROM if its_own else None,
            node_selector={_NODE_POOL: labels[_NODE_POOL]} if labels.get(_NODE_POOL) else None,
            unsupported=_share(pod) if obj is pod else "",
        )

    def looked_up(self, terms: Terms, pod: Pod, objects: Lookup) -> Terms:
        if not (terms.unsupported and pod.spec.node_name and _share(pod)):
            return NO_TERMS
        said, node = pod.annotations, objects.get(Node, pod.spec.node_name)
        try:
            if _FRACTION in said:
                part = float(said[_FRACTION])
            else:
                card = int(node.labels.get(_CARD_MEMORY, "") if node else "")
                part = -(-100 * int(said[_MEMORY]) // card) / 100
            cards = int(said.get(_CARDS, "1"))
            gpus = math.floor(min(part, 1) * CARD_PARTS) * min(cards, 1024) / CARD_PARTS
        except (ValueError, ArithmeticError):  # KAI would not have started it
            return NO_TERMS
        return Terms(shares={GPU: gpus}) if gpus > 0 else NO_TERMS

    def levels(self, said: Mapping[str, str], objects: Lookup) -> Levels:
        if said.keys().isdisjoint(TOPOLOGY_KEYS):
            return NO_LEVELS

        def labels(keys: Sequence[str]) -> tuple[str, str]:
            names = (said.get(key, "") for key in (_TOPOLOGY, *keys))
            return KaiTopologyConstraint(*names).labels(objects)

        if _SEGMENT_SIZE not in said:
            return Levels(*labels(_LEVELS))
        segment = Slice(count_in(said, _SEGMENT_SIZE), *labels(_SEGMENT_LEVELS))
        return Levels(*labels(_LEVELS), (segment,))


def _share(pod: Pod) -> str:
    """Such a pod requests no GPU. Only KAI's binder gives it one, so we would start it without."""
    key = next((key for key in _SHARES if key in pod.annotations), "")
    resources = (each.resources.requests for each in pod.spec.containers)
    if not key or any("gpu" in name for each in resources for name in each):
        return ""
    return (
        f"the annotation {key} is not supported, since only KAI's binder can give the pod its part "
        "of a GPU; request moorage.dev/gpu-milli or a whole GPU instead"
    )


def _below(
    parent: str, by_parent: dict[str, list[KaiSubGroup]], depth: int, objects: Lookup
) -> tuple[Group, ...]:
    """Takes what it reads out of `by_parent`."""
    groups = []
    for each in by_parent.pop(parent, ()) if depth else ():
        levels = each.topology_constraint or KaiTopologyConstraint()
        required, preferred = levels.labels(objects)
        below = _below(each.name, by_parent, depth - 1, objects)
        minimum = 0 if below else each.min_member
        groups.append(Group(each.name, minimum, below, required, preferred, each.min_sub_group))
    return tuple(groups)
