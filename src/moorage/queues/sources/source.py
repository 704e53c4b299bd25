"""What a reader of one project's queue objects provides, and the tree that is made of that."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from moorage.objects.meta import Object
from moorage.objects.quantity import MAX_CAPACITY, Quantity, parse_amount
from moorage.objects.resources import Resources
from moorage.queues.access import Acl
from moorage.queues.config import (
    DEFAULT_PARTITION,
    MAX_QUEUE_DEPTH,
    ROOT,
    Partition,
    QueueConfig,
    QueueSpec,
    Quota,
)
from moorage.queues.directory import OUTSIDE, Directory
from moorage.queues.flavors import MODEL_LABEL, Group
from moorage.queues.lending import LENDING_LIMIT
from moorage.queues.properties import trap_in
from moorage.queues.resources import in_document

T = TypeVar("T", bound=Object)
# None of these projects waits before it evicts. A second lets a burst of ends be seen first.
_DELAY = {"preemption.delay": "1s"}
_NOT_BY_ANNOTATION = LENDING_LIMIT, MODEL_LABEL
_HALF_LIFE = "moorage.dev/usage-half-life"
_OUTSIDE = QueueSpec(
    OUTSIDE, 0, properties={"preemption.policy": "disabled"}, traits={"outranks_all": True}
)


@dataclass
class Entry:
    """One queue, in Kubernetes' names for resources."""

    name: str
    parent: str = ""
    """Another entry's name. Empty is root."""
    quota: Quota = field(default_factory=Quota)
    properties: dict[str, str] = field(default_factory=dict)
    traits: dict[str, Any] = field(default_factory=dict)
    flavors: tuple[Group, ...] = ()
    closed: str = ""
    """Why it starts nothing, and nor do those below it."""
    is_parent: bool = False
    about: Object | None = None


@dataclass
class Found:
    """The objects to read, and what reading finds wrong with them."""

    objects: Mapping[type[Object], Mapping[str, Any]]
    invalid: Mapping[tuple[type[Object], str], str] = field(default_factory=dict)
    """By kind and key, the fault in each that has never been valid."""
    problems: list[tuple[Object, str]] = field(default_factory=list)

    def of(self, kind: type[T]) -> list[T]:
        return [each for _, each in sorted(self.objects.get(kind, {}).items())]

    def entry(self, obj: T, read: Callable[[T], Entry]) -> Entry:
        if fault := self.invalid.get((type(obj), obj.key)):
            return Entry(obj.name, closed=f"{obj.KIND} {obj.key} is invalid: {fault}", about=obj)
        entry = replace(read(obj), about=obj)
        for key, text in obj.annotations.items():
            if key in _NOT_BY_ANNOTATION:
                self.problems.append((obj, f"annotation {key}: has no effect on a queue object"))
            elif key.startswith("moorage.dev/") and (trap := trap_in(key, text)):
                self.problems.append((obj, f"annotation {key}: {trap}"))
            elif key.startswith("moorage.dev/"):
                entry.properties[key] = text
        return entry

    def refuse(self, entry: Entry, problem: str) -> None:
        """Close a queue for a fault that its owner must hear of."""
        kind = entry.about.KIND if entry.about else "queue"
        entry.closed = entry.closed or f"{kind} {entry.name}: {problem}"
        if entry.about is not None:
            self.problems.append((entry.about, f"it starts no pods: {problem}"))


class Source(ABC):
    name: str
    """For `--queue-source`."""
    title: str
    kinds: tuple[type[Object], ...]
    """It is present if there is an object of the first."""

    @abstractmethod
    def check(self, obj: Any) -> None:
        """Raise ValueError, naming the field, if this object cannot be used whatever the others."""

    @abstractmethod
    def read(self, found: Found) -> QueueConfig: ...

    def is_upstream(self, found: Found) -> bool:
        """Whether its own project enforces it, before the pods reach any scheduler."""
        return False


def amounts(where: str, quantities: Mapping[str, Quantity]) -> dict[str, int]:
    found = {}
    for name, quantity in quantities.items():
        try:
            found[name] = min(parse_amount(name, quantity), MAX_CAPACITY)
            if found[name] < 0:
                raise ValueError("is negative")
        except ValueError as error:
            raise ValueError(f"{where}.{name}: {error}") from None
    return found


def weight(number: float) -> str:
    """One of 0 is served last."""
    return f"{min(max(number, 1e-6), 1e8):.6f}"


def link(found: Found, entries: Iterable[Entry], parent_field: str) -> dict[str, list[Entry]]:
    """The children of each. One that does not lead up to root is closed, and put beneath it."""
    by_name = {entry.name: entry for entry in entries}
    for entry in by_name.values():
        above, depth = entry, 0
        while above.parent in by_name and depth < MAX_QUEUE_DEPTH:
            above, depth = by_name[above.parent], depth + 1
            if above is entry:
                break
        if entry.parent and entry.parent not in by_name:
            found.refuse(entry, f"{parent_field}: {entry.parent} does not exist")
        elif depth and above is entry:
            found.refuse(entry, f"{parent_field}: it is among its own ancestors")
        elif depth == MAX_QUEUE_DEPTH and _leads_to_root(entry, by_name):
            found.refuse(entry, f"{parent_field}: it is more than {depth} levels deep")
        else:
            continue
        entry.parent = ""
    children: dict[str, list[Entry]] = {"": []}
    for entry in by_name.values():
        children.setdefault(entry.parent, []).append(entry)
    return children


def _leads_to_root(entry: Entry, by_name: Mapping[str, Entry]) -> bool:
    seen = set()
    while entry.parent in by_name and entry.name not in seen:
        seen.add(entry.name)
        entry = by_name[entry.parent]
    return entry.name not in seen


def assemble(
    title: str,
    children: Mapping[str, Sequence[Entry]],
    directory: Callable[..., Directory],
    root_properties: Mapping[str, str] | None = None,
    **partition: Any,
) -> QueueConfig:
    """`directory` is given the fields that all directories have."""
    paths, parents, closed, bounded = {}, set(), {}, set()

    def spec_of(entry: Entry, above: str, why_closed: str) -> QueueSpec:
        path = paths[entry.name] = f"{above}.{entry.name.replace('.', '_dot_').lower()}"
        if why_closed := why_closed or entry.closed:
            closed[path] = why_closed
        below = tuple(spec_of(each, path, why_closed) for each in children.get(entry.name, ()))
        if below or entry.is_parent:
            parents.add(path)
        if (quota := entry.quota).max:
            bounded.add(path)
        return QueueSpec(
            path,
            0,
            entry.is_parent,
            Quota(_renamed(quota.guaranteed), _renamed(quota.max), 0, _renamed(quota.kept)),
            entry.properties,
            children=below,
            flavors=entry.flavors,
            traits=entry.traits,
        )

    # Root is no object, so it takes the half-life that all the queues beneath it give.
    halves = {each.properties.get(_HALF_LIFE, "") for each in children[""] if each.about}
    shared = {_HALF_LIFE: halves.pop()} if len(halves) == 1 and "" not in halves else {}
    root = QueueSpec(
        ROOT,
        0,
        properties={**_DELAY, **shared, **(root_properties or {})},
        submit_acl=Acl("*", everyone=True),
        children=(*(spec_of(each, ROOT, "") for each in children[""]), _OUTSIDE),
    )
    said = [(each.path, each.quota, each.properties) for each in root.walk()]
    return QueueConfig(
        (Partition(DEFAULT_PARTITION, root, **partition),),
        "",
        hashlib.sha256(repr(said).encode()).hexdigest().upper(),
        source=title,
        directory=directory(paths, frozenset(parents), closed, frozenset(bounded)),
    )


def _renamed(resources: Resources) -> Resources:
    return {in_document(name): amount for name, amount in resources.items()}
