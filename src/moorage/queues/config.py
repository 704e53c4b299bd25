"""A queue configuration as an immutable value. Resources carry the document's names (`vcore`)."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from moorage.framework.settings import NodeSort
from moorage.jobs.model import JobSettings
from moorage.objects.resources import Resources
from moorage.queues.access import Acl, Filter
from moorage.queues.directory import Directory
from moorage.queues.flavors import DEFAULT_MODEL_LABEL, Group

ROOT = "root"
DEFAULT_PARTITION = "default"
QUEUE_NAME = re.compile(r"[a-zA-Z0-9_:#/@-]{1,64}")
QUEUE_NAME_RULE = "a queue's name is 1 to 64 letters, digits or _ : # / @ -"
RECOVERY = "root.@recovery@"
MAX_QUEUE_DEPTH = 48


@dataclass(frozen=True, slots=True)
class Quota:
    """What a queue may use. An empty map, or 0 applications, sets no bound."""

    guaranteed: Resources = field(default_factory=dict)
    max: Resources = field(default_factory=dict)
    max_applications: int = 0
    kept: Resources = field(default_factory=dict)
    """The part of `guaranteed` that others may not borrow, even while it is idle."""


@dataclass(frozen=True, slots=True)
class Template:
    quota: Quota = Quota()
    properties: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Limit:
    description: str
    users: tuple[str, ...]
    groups: tuple[str, ...]
    max_resources: Resources
    max_applications: int
    line: int = field(compare=False)


@dataclass(frozen=True, slots=True)
class QueueSpec:
    path: str
    """In lower case, from `root`."""
    line: int
    declared_parent: bool = False
    quota: Quota = Quota()
    properties: Mapping[str, str] = field(default_factory=dict)
    admin_acl: Acl = field(default_factory=Acl)
    submit_acl: Acl = field(default_factory=Acl)
    template: Template | None = None
    limits: tuple[Limit, ...] = ()
    children: tuple["QueueSpec", ...] = ()
    lines: Mapping[str, int] = field(default_factory=dict)
    """Where `max`, `guaranteed` and `maxapplications` are written."""
    flavors: tuple[Group, ...] = ()
    """The only nodes that a leaf's pods may use, if it has such a list."""
    traits: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Properties` that no written property sets."""

    @property
    def is_leaf(self) -> bool:
        return not (self.children or self.declared_parent or self.path == ROOT)

    def walk(self) -> Iterator["QueueSpec"]:
        """This queue and its descendants, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True, slots=True)
class Rule:
    name: str
    """`provided`, `user`, `tag` or `fixed`."""
    create: bool = False
    value: str = ""
    parent: "Rule | None" = None
    filter: Filter = field(default_factory=Filter)
    line: int = 0

    @property
    def is_full_path(self) -> bool:
        return self.name == "fixed" and (self.value == ROOT or self.value.startswith("root."))


@dataclass(frozen=True, slots=True)
class Partition:
    name: str
    root: QueueSpec
    rules: tuple[Rule, ...] = ()
    preemption: bool = True
    quota_preemption: bool = False
    node_sort: NodeSort | None = None
    """None unless the document has a `nodesortpolicy`."""
    model_label: str = DEFAULT_MODEL_LABEL
    """The node label whose values follow the `@` in quotas. Empty if leaves list their flavours."""
    keeps_nodes_idle: bool = True
    """Whether what is never lent is kept out of the cluster's size, as well as out of maximums."""


@dataclass(frozen=True, slots=True)
class ServiceSettings(JobSettings):
    """The keys of the ConfigMaps that steer scheduling."""

    hot_refresh: bool = True
    policy_group: str = "queues"


@dataclass(frozen=True, slots=True)
class QueueConfig:
    partitions: tuple[Partition, ...]
    text: str
    checksum: str
    warnings: tuple[str, ...] = ()
    service: ServiceSettings = ServiceSettings()
    extra: Mapping[str, str] = field(default_factory=dict)
    """Every key of the ConfigMaps that is not a queue document."""
    source: str = ""
    """Where the queues come from, for people."""
    directory: Directory | None = None
    """In place of placement rules, if they are API objects."""

    @property
    def partition(self) -> Partition:
        """The partition that pods go to. Others are checked, and stay idle."""
        return next(each for each in self.partitions if each.name == DEFAULT_PARTITION)
