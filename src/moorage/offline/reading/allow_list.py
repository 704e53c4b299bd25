"""What may leave a cluster in a snapshot. To keep another key, add it to a table below.

The typed objects are the first allow-list: a field that Moorage has no type for, such as `env`,
`args` or `volumeAttributes`, is never decoded. This is the second, for the maps and free text
inside those types.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar, cast

import msgspec
from msgspec import inspect
from msgspec.structs import replace

from moorage.cpus import qos
from moorage.jobs.conventions import KEYS as JOB_KEYS
from moorage.jobs.conventions.yunikorn_placeholders import TASK_GROUPS
from moorage.jobs.limits import KUEUE_MAXIMUM
from moorage.objects.conversion import FieldError, convert
from moorage.objects.kinds import ConfigMap
from moorage.objects.meta import ObjectMeta
from moorage.offline.reading.kinds import ClaimTemplate
from moorage.queues import sources
from moorage.queues.configmaps import CONFIG_MAP_NAMES, SERVICE_KEYS

T = TypeVar("T")

PREFIXES = ("moorage.dev/", "yunikorn.apache.org/", "internal.yunikorn.apache.org/")
KEYS = frozenset(
    (
        # Jobs and gangs
        "applicationId",
        "queue",
        "spark-app-selector",
        *JOB_KEYS,
        KUEUE_MAXIMUM,
        *sources.ANNOTATIONS,
        # CPUs
        *qos.ANNOTATIONS,
        qos.KOORDINATOR_CLASS,
        "kubernetes.io/config.mirror",
        # Storage and devices
        "resource.kubernetes.io/extended-resource-claim",
        "pv.kubernetes.io/bind-completed",
        "volume.kubernetes.io/selected-node",
        "volume.beta.kubernetes.io/storage-class",
        "storageclass.kubernetes.io/is-default-class",
        "storageclass.beta.kubernetes.io/is-default-class",
    )
)
"""With PREFIXES, the annotations and labels that planning reads by name."""

SELECTED_BY_LABEL = frozenset(
    ("Node", "Pod", "PodTemplate", "TemplateOverride", "Namespace", "PersistentVolume")
)
"""These keep all their labels, since a selector in a later what-if may name any."""

UNTYPED: Mapping[str, tuple[str, ...]] = {
    "aws_elastic_block_store": ("volumeID",),
    "azure_disk": ("diskURI",),
    "cinder": ("volumeID",),
    "gce_persistent_disk": ("pdName", "readOnly"),
    "iscsi": ("iqn", "readOnly"),
    "portworx_volume": ("volumeID",),
    "rbd": ("pool", "image", "monitors", "readOnly"),
    "vsphere_volume": (),
    "capacity": ("requests",),
    "config": (),
    "resource_claims": ("name", "resourceClaimName", "resourceClaimTemplateName"),
}
"""By field, the keys to keep of a map that has no type. One that is not listed is emptied."""

UNREAD_FIELDS = frozenset(("message", "pod_ip", "image_pull_secrets"))
"""Typed for the programs that run in a cluster. No plan depends on them."""

_TASK_GROUP_KEYS = frozenset(
    ("name", "minmember", "minresource", "labels", "annotations", "nodeselector", "tolerations")
) | {"affinity", "topologyspreadconstraints"}


@dataclass
class AllowList:
    """The tables above, and what the user's plugins and `--keep` add to them."""

    keys: frozenset[str] = frozenset()
    prefixes: tuple[str, ...] = ()
    attributes: frozenset[str] = frozenset()
    """The attributes that plugins' code uses, which may be among UNREAD_FIELDS or UNTYPED."""
    policy_groups: frozenset[str] = frozenset()
    left_out: set[str] = field(default_factory=set)
    """The annotations that `copy` has dropped."""

    def copy(self, value: T) -> T:
        """An object or a part of one, with only what is allowed."""
        if isinstance(value, msgspec.Struct):
            changes = {
                name: rule(self, value, name, part)
                for name, rule in _rules(type(value))
                if (part := getattr(value, name))
            }
            return replace(value, **changes) if changes else value
        if isinstance(value, tuple | list):
            return type(value)(map(self.copy, value))
        if isinstance(value, dict):
            return type(value)({key: self.copy(each) for key, each in value.items()})
        return value

    def annotations(self, given: Mapping[str, str]) -> dict[str, str]:
        kept = {key: text for key, text in given.items() if self._allows(key)}
        self.left_out |= given.keys() - kept.keys()
        if TASK_GROUPS in kept:
            kept[TASK_GROUPS] = self._task_groups(kept[TASK_GROUPS])
        return kept

    def _allows(self, key: str) -> bool:
        return key in KEYS or key.startswith(PREFIXES) or self._is_added(key)

    def _is_added(self, key: str) -> bool:
        return key in self.keys or key.startswith(self.prefixes)

    def _task_groups(self, text: str) -> str:
        """Each group holds the annotations of its placeholders, often copied from the pods."""
        try:
            groups = json.loads(text)
            kept = [
                {
                    key: self.annotations(value or {}) if key.lower() == "annotations" else value
                    for key, value in group.items()
                    if key.lower() in _TASK_GROUP_KEYS
                }
                for group in groups
            ]
        except (ValueError, TypeError, AttributeError, RecursionError):
            return text  # the plan says what is wrong with it
        return text if kept == groups else json.dumps(kept)

    def _metadata(self, owner: Any, name: str, meta: ObjectMeta) -> ObjectMeta:
        labels = meta.labels
        if getattr(owner, "KIND", type(owner).__name__) not in SELECTED_BY_LABEL:
            labels = {key: text for key, text in labels.items() if self._allows(key)}
        kept = replace(meta, labels=labels, annotations=self.annotations(meta.annotations))
        return meta if kept == meta else kept  # a default is written only if it is another object

    def _annotations(self, owner: Any, name: str, given: dict[str, str]) -> dict[str, str]:
        return self.annotations(given)

    def _data(self, owner: ConfigMap, name: str, data: dict[str, T]) -> dict[str, T]:
        read: set[str] = set()
        if owner.name in CONFIG_MAP_NAMES:
            read = {*SERVICE_KEYS, *(f"{each}.yaml" for each in ("queues", *self.policy_groups))}
        elif owner.name in sources.CONFIG_MAPS:
            return cast(
                dict[str, T], sources.CONFIG_MAPS[owner.name](owner) if name == "data" else {}
            )
        elif owner.name in self.keys and not any(map(self._is_added, data)):
            return data  # a plugin that names the map and no key goes through all of them
        return {
            key: value
            for key, value in data.items()
            if self._is_added(key) or (key[:-3] if name == "binary_data" else key) in read
        }

    def _ephemeral(self, owner: Any, name: str, source: dict[str, Any]) -> dict[str, Any]:
        try:
            template = convert(source.get("volumeClaimTemplate") or {}, ClaimTemplate)
        except FieldError as error:
            raise FieldError("ephemeral.volumeClaimTemplate", str(error)) from None
        return {"volumeClaimTemplate": msgspec.to_builtins(self.copy(template))}

    def _untyped(self, owner: Any, name: str, value: Any) -> Any:
        if name in self.attributes:
            return value
        if isinstance(value, tuple):
            return tuple(self._untyped(owner, name, each) for each in value)
        given = value if isinstance(value, dict) else {}
        return {key: given[key] for key in UNTYPED.get(name, ()) if key in given}

    def _unread(self, owner: Any, name: str, value: Any) -> Any:
        return value if name in self.attributes else type(value)()

    def _inner(self, owner: Any, name: str, value: Any) -> Any:
        return self.copy(value)


_Rule = Callable[[AllowList, Any, str, Any], Any]


@cache
def _rules(kind: type[msgspec.Struct]) -> list[tuple[str, _Rule]]:
    """For each field that may hold something to leave out, how to copy it."""
    info = inspect.type_info(kind)
    assert isinstance(info, inspect.StructType)
    ours = kind.__module__.startswith("moorage.")  # a plugin's own type holds what it reads
    rules: list[tuple[str, _Rule]] = []
    for each in info.fields:
        leaves = _leaves(each.type)
        structs = [leaf.cls for leaf in leaves if isinstance(leaf, inspect.StructType)]
        if structs == [ObjectMeta]:
            rules.append((each.name, AllowList._metadata))
        elif kind is ConfigMap:
            rules.append((each.name, AllowList._data))
        elif ours and each.name == "annotations":
            rules.append((each.name, AllowList._annotations))
        elif ours and each.name in UNREAD_FIELDS:
            rules.append((each.name, AllowList._unread))
        elif ours and each.name == "ephemeral":
            rules.append((each.name, AllowList._ephemeral))
        elif ours and each.name != "selector" and inspect.AnyType() in leaves:
            rules.append((each.name, AllowList._untyped))
        elif any(not ours or _rules(inner) for inner in structs):
            rules.append((each.name, AllowList._inner))
    return rules


def _leaves(info: inspect.Type) -> list[inspect.Type]:
    """The types inside unions, lists and maps."""
    if isinstance(info, inspect.UnionType):
        return [leaf for each in info.types for leaf in _leaves(each)]
    if isinstance(info, inspect.DictType):
        return _leaves(info.value_type)
    return _leaves(info.item_type) if isinstance(info, inspect.CollectionType) else [info]
