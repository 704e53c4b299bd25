"""Volcano's Queues. What their fields mean depends on its scheduler's configuration."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec

from moorage.jobs.conventions import membership_of
from moorage.jobs.terms import Terms
from moorage.objects.conversion import convert
from moorage.objects.documents import load_documents
from moorage.objects.errors import InputError
from moorage.objects.kinds import ConfigMap, Namespace
from moorage.objects.meta import Int32, Object, Part
from moorage.objects.pod import Pod
from moorage.objects.quantity import Quantity
from moorage.objects.resource_claims import CLASS_QUOTA_SUFFIX
from moorage.objects.selectors import Requirement
from moorage.queues.config import QueueConfig, Quota
from moorage.queues.directory import Destination, Directory
from moorage.queues.flavors import Flavor, Group
from moorage.queues.sources.source import Entry, Found, Source, amounts, assemble, link, weight

CONFIG_MAP, CONFIG_KEY = "volcano-scheduler-configmap", "volcano-scheduler.conf"
CONFIG_NAMESPACE = "volcano-system"
_NAMESPACE_QUEUE = "scheduling.volcano.sh/queue-name"
_HIERARCHY, _WEIGHTS = "volcano.sh/hierarchy", "volcano.sh/hierarchy-weights"
_GROUP_LIMITS = "volcano.sh/nodegroup-resource-limits"
ANNOTATIONS = _NAMESPACE_QUEUE, _HIERARCHY, _WEIGHTS, _GROUP_LIMITS
_NODE_GROUP = "volcano.sh/nodegroup-name"
_ANY_POD = frozenset(["pods"])
_DEVICES, _DEFAULT = "deviceclass/", "default"


class NodeGroups(Part, frozen=True):
    required: tuple[str, ...] = msgspec.field(
        default=(), name="requiredDuringSchedulingIgnoredDuringExecution"
    )
    preferred: tuple[str, ...] = msgspec.field(
        default=(), name="preferredDuringSchedulingIgnoredDuringExecution"
    )


class QueueAffinity(Part, frozen=True):
    node_group_affinity: NodeGroups = NodeGroups()
    node_group_anti_affinity: NodeGroups = NodeGroups()


class Guarantee(Part, frozen=True):
    resource: dict[str, Quantity] = {}


class VolcanoQueueSpec(Part, frozen=True):
    weight: Int32 = 1
    capability: dict[str, Quantity] = {}
    deserved: dict[str, Quantity] = {}
    guarantee: Guarantee = Guarantee()
    parent: str = ""
    reclaimable: bool = True
    priority: Int32 = 0
    dequeue_strategy: str = "traverse"
    affinity: QueueAffinity | None = None


class VolcanoQueueStatus(Part, frozen=True):
    state: str = ""


class VolcanoQueue(Object, frozen=True):
    API_VERSION = "scheduling.volcano.sh/v1beta1"
    KIND = "Queue"
    PLURAL = "queues"
    NAMESPACED = False

    spec: VolcanoQueueSpec = VolcanoQueueSpec()
    status: VolcanoQueueStatus = VolcanoQueueStatus()


class _Plugin(Part, frozen=True):
    name: str = ""
    enable_hierarchy: bool = False


class _Tier(Part, frozen=True):
    plugins: tuple[_Plugin, ...] = ()


class _Configuration(Part, frozen=True):
    actions: str = ""
    tiers: tuple[_Tier, ...] = ()


class _Meaning(NamedTuple):
    """Which fields apply. Without Volcano's configuration, all that are set do."""

    deserved: bool = True
    parent: bool = True
    old_hierarchy: bool = True
    node_groups: bool = True
    reclaims: bool = True
    preempts: bool = True


@dataclass(frozen=True)
class _Names(Directory):
    NOUN, SCHEDULER_NAME = "Volcano's Queue", "volcano"

    def destination(self, pod: Pod, terms: Terms, namespace: Namespace | None) -> Destination:
        if name := self.named_by(pod, terms):
            return self.find(name)
        gang = membership_of(pod)
        schedulers = pod.spec.scheduler_name, gang and gang.convention.scheduler_name
        belongs = self.SCHEDULER_NAME in schedulers
        name = namespace.annotations.get(_NAMESPACE_QUEUE, "") if namespace else ""
        return self.by_default(pod, name or _DEFAULT, belongs)


class Volcano(Source):
    name, title, kinds = "volcano", "Volcano's Queues", (VolcanoQueue, ConfigMap)

    def check(self, obj: VolcanoQueue | ConfigMap) -> None:
        if isinstance(obj, ConfigMap):
            _meaning(obj)
        else:
            _entry(_Meaning(), obj)
            _old_ancestors(obj)

    def read(self, found: Found) -> QueueConfig:
        maps = [each for each in found.of(ConfigMap) if (ConfigMap, each.key) not in found.invalid]
        maps = [each for each in maps if each.namespace == CONFIG_NAMESPACE] or maps
        meaning = _meaning(maps[0]) if len(maps) == 1 else _Meaning()
        queues = {each.name: each for each in found.of(VolcanoQueue) if each.name != "root"}
        entries = {_DEFAULT: _entry(meaning, VolcanoQueue())}  # which Volcano makes for itself
        entries[_DEFAULT].name = _DEFAULT
        for name, queue in queues.items():
            entry = entries[name] = found.entry(queue, partial(_entry, meaning))
            if meaning.old_hierarchy and not (entry.parent or entry.closed):
                entries |= {each.name: each for each in _old_ancestors(queue, entry)}
            if meaning.node_groups:
                entry.flavors = _node_groups(queue, queues)
            if field := _unsupported(queue, meaning):
                found.refuse(entry, f"{field} is not supported")
        title = self.title + (f", as ConfigMap {maps[0].key} reads them" if len(maps) == 1 else "")
        return assemble(title, link(found, entries.values(), "spec.parent"), _Names)


def essentials(config_map: ConfigMap) -> dict[str, str]:
    """Its data without the plugins' arguments, which may hold addresses."""
    with suppress(ValueError):
        if configuration := _configuration(config_map):
            return {CONFIG_KEY: msgspec.json.encode(configuration).decode()}
    return {}


def _configuration(config_map: ConfigMap) -> _Configuration | None:
    try:
        documents = load_documents(config_map.data.get(CONFIG_KEY, ""), CONFIG_KEY)
        return convert(documents[0], _Configuration) if documents else None
    except (InputError, ValueError) as error:
        raise ValueError(f"{CONFIG_KEY}: {str(error).removeprefix(f'{CONFIG_KEY}: ')}") from None


def _meaning(config_map: ConfigMap) -> _Meaning:
    if (configuration := _configuration(config_map)) is None:
        return _Meaning()
    actions = {each.strip() for each in configuration.actions.split(",")}
    plugins = {each.name: each for tier in configuration.tiers for each in tier.plugins}
    return _Meaning(
        "capacity" in plugins,
        plugins.get("capacity", _Plugin()).enable_hierarchy,
        plugins.get("drf", _Plugin()).enable_hierarchy,
        "nodegroup" in plugins,
        not actions.isdisjoint(("reclaim", "gangreclaim")),
        not actions.isdisjoint(("preempt", "gangpreempt")),
    )


def _entry(meaning: _Meaning, queue: VolcanoQueue) -> Entry:
    spec, state = queue.spec, queue.status.state
    if spec.weight < 0:
        raise ValueError("spec.weight: is negative")
    most = _amounts("spec.capability", spec.capability)
    most = {name: n for name, n in most.items() if n or name not in ("cpu", "memory")}
    kept = {
        k: n for k, n in _amounts("spec.guarantee.resource", spec.guarantee.resource).items() if n
    }
    deserved = _amounts("spec.deserved", spec.deserved if meaning.deserved else {})
    owed = {name: max(deserved.get(name, 0), kept.get(name, 0)) for name in deserved | kept}
    owed = {name: min(n, most.get(name, n)) for name, n in owed.items() if n}
    kept = {name: min(n, owed[name]) for name, n in kept.items()}
    properties = {
        "moorage.dev/weight": weight(spec.weight or 1),
        "priority.policy": "fence",
        "priority.offset": str(spec.priority),
        "moorage.dev/priority-preemption": str(meaning.preempts).lower(),
        "moorage.dev/strict-fifo": str(spec.dequeue_strategy == "fifo").lower(),
        "preemption.policy": "default" if meaning.reclaims else "fence",
    }
    traits: dict[str, Any] = {"reclaims_up_to": math.inf, "reclaimable": spec.reclaimable}
    parent = spec.parent if meaning.parent and spec.parent != "root" else ""
    closed = f"Volcano's Queue {queue.name} is {state}" if state not in ("", "Open") else ""
    return Entry(queue.name, parent, Quota(owed, most, 0, kept), properties, traits, (), closed)


def _amounts(where: str, quantities: Mapping[str, Quantity]) -> dict[str, int]:
    return {
        name.removeprefix(_DEVICES) + CLASS_QUOTA_SUFFIX if name.startswith(_DEVICES) else name: n
        for name, n in amounts(where, quantities).items()
    }


def _old_ancestors(queue: VolcanoQueue, entry: Entry | None = None) -> list[Entry]:
    """The levels that the annotations name above the queue. `entry` is put beneath the last."""
    levels = queue.annotations.get(_HIERARCHY, "root").split("/")
    try:
        weights = [float(each) for each in queue.annotations.get(_WEIGHTS, "1").split("/")]
    except ValueError:
        weights = []
    if len(weights) != len(levels) or not all(0 < each < math.inf for each in weights):
        raise ValueError(
            f"annotation {_WEIGHTS}: give a weight above 0 for each level of {_HIERARCHY}"
        )
    ancestors: list[Entry] = []
    for depth in range(1, len(levels) - 1):
        properties = {"moorage.dev/weight": weight(weights[depth]), "priority.policy": "fence"}
        name = "/".join(levels[1 : depth + 1]) + "/"  # which no Queue can be called
        ancestors.append(
            Entry(name, ancestors[-1].name if ancestors else "", properties=properties)
        )
    if entry is not None and levels[1:]:
        entry.parent = ancestors[-1].name if ancestors else ""
        entry.properties["moorage.dev/weight"] = weight(weights[-1])
    return ancestors


def _node_groups(queue: VolcanoQueue, queues: Mapping[str, VolcanoQueue]) -> tuple[Group, ...]:
    """Its own affinity, or else that of its nearest ancestor. Preferred groups are tried first."""
    for _ in queues:
        if queue.spec.affinity is not None or queue.spec.parent not in queues:
            break
        queue = queues[queue.spec.parent]
    if (affinity := queue.spec.affinity) is None:
        return ()
    wanted, shunned = affinity.node_group_affinity, affinity.node_group_anti_affinity
    barred = (Requirement(_NODE_GROUP, "NotIn", shunned.required),) if shunned.required else ()
    flavors, seen = [], set[str]()
    for listed in (wanted.preferred, wanted.required, shunned.preferred):
        if names := tuple(each for each in listed if each not in seen):
            seen.update(names)
            nodes = (Requirement(_NODE_GROUP, "In", names), *barred)
            flavors.append(Flavor("", _ANY_POD, nodes, (), f"the node group {' or '.join(names)}"))
    if barred and not (wanted.preferred or wanted.required):
        flavors = [
            Flavor("", _ANY_POD, barred, (), f"a node group that Queue {queue.name} may use")
        ]
    return (tuple(flavors),) if flavors else ()


def _unsupported(queue: VolcanoQueue, meaning: _Meaning) -> str:
    if meaning.node_groups and _GROUP_LIMITS in queue.annotations:
        return f"the annotation {_GROUP_LIMITS}"
    capacities = (name for name in queue.spec.capability if f".{_DEVICES}" in name)
    return next((f"spec.capability.{name}" for name in capacities), "")
