"""A job's pods as arrays: how many of each kind every node and every domain could take."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Floats, Ints, Mask
from moorage.cluster.nodes import Nodes
from moorage.cluster.state import Cluster
from moorage.engine.placing.pipeline import Pipeline
from moorage.engine.state.lacks import Lack, slots_in
from moorage.engine.state.running import Reach
from moorage.engine.state.tasks import Task, Want

_MAX_LACKS = 8


@dataclass(eq=False)
class Kind:
    """Pods that need the same room, and that the same empty nodes would take."""

    needs: Mapping[str, int]
    nodes: Callable[[], Mask]
    tasks: list[Task] = field(default_factory=list)
    vector: Floats = field(init=False)
    """`needs`, in the order of `Demand.names`."""

    def slots(self, free: Floats) -> Floats:
        return slots_in(free, self.vector) * self.nodes()


class Minimum(NamedTuple):
    """So many pods of a kind must fit within one domain, whatever else is so."""

    kind: Kind
    pods: int
    topology: str


class Demand:
    """Counts slots, and so is optimistic: it knows room, and the filters that read no pods.

    Arrays called `free` are by resource, in the order of `names`, and by node. Without
    `windows`, it counts the nodes that those close to the job.
    """

    def __init__(
        self,
        cluster: Cluster,
        pipeline: Callable[[Task], Pipeline],
        want: Want,
        windows: bool = True,
    ) -> None:
        self._cluster = cluster
        self._pipeline = pipeline
        self._tasks = want.tasks
        self.kind_of: dict[Task, Kind] = {}
        found: dict[object, Kind] = {}
        for task in want.tasks:
            own = pipeline(task)
            outline = own.outline(task.pod)
            if (kind := found.get((own, outline))) is None:
                nodes = partial(own.static_nodes, task.pod, outline[0], windows)
                kind = found[own, outline] = Kind(own.needs(task.pod), nodes)
            kind.tasks.append(task)
            self.kind_of[task] = kind
        self.kinds = list(found.values())
        """The largest first."""
        self.names = sorted({name for kind in self.kinds for name in kind.needs})
        for kind in self.kinds:
            kind.vector = np.array([kind.needs.get(name, 0) for name in self.names], float)
        if self.kinds[1:]:
            nodes_ = Nodes(cluster)
            whole = np.array([max(nodes_.allocatable(n).sum(dtype=float), 1) for n in self.names])
            self.kinds.sort(key=lambda kind: -(kind.vector / whole).max(initial=0))

    @cached_property
    def plain(self) -> bool:
        """Whether the filters have nothing to add to what it knows."""
        return all(self._pipeline(task).is_plain(task.pod) for task in self._tasks)

    @cached_property
    def _any(self) -> Kind:
        """What every one of its pods needs, on the nodes that would take any."""
        kinds = self.kinds
        least = np.min([kind.vector for kind in kinds], axis=0)
        needs = {name: int(n) for name, n in zip(self.names, least.tolist(), strict=True) if n}
        kind = Kind(needs, lambda: np.logical_or.reduce([each.nodes() for each in kinds]))
        kind.vector, kind.tasks = least, kinds[0].tasks
        return kind

    def nodes(self) -> Mask:
        return (self._any if self.kinds[1:] else self.kinds[0]).nodes()

    def free(self) -> Floats:
        nodes = Nodes(self._cluster)
        free = np.empty((len(self.names), len(nodes)))
        for row, name in zip(free, self.names, strict=True):
            row[:] = nodes.free(name)
        return free

    def counts(self, tasks: Sequence[Task]) -> dict[Kind, int]:
        """The largest first."""
        if not self.kinds[1:]:
            return {self.kinds[0]: len(tasks)}
        counts = Counter(map(self.kind_of.__getitem__, tasks))
        return {kind: counts[kind] for kind in self.kinds if kind in counts}

    def minimums(self, want: Want) -> list[Minimum]:
        counts, spare = self.counts(want.tasks), len(want.tasks) - want.count
        by_role: Counter[Kind] = Counter()
        for role, count in want.roles.items() if spare and len(counts) > 1 else ():
            if len(kinds := {self.kind_of[t] for t in want.tasks if t.role == role}) == 1:
                by_role[kinds.pop()] += count
        least = {kind: max(count - spare, by_role[kind]) for kind, count in counts.items()}
        if len(counts) > 1:
            least[self._any] = want.count
        return [Minimum(kind, count, want.required) for kind, count in least.items() if count > 0]

    def domains(self, key: str, within: Mask | None, anchors: Sequence[str] = ()) -> Ints:
        """Each node's domain. 0 is none, and with no key all nodes are in one."""
        table = self._cluster.table
        count = len(table.names)
        domains = table.domains(key).values[:count] if key else np.ones(count, np.int64)
        anchor = next((table.rows[node] for node in anchors if node in table.rows), None)
        if key and anchor is not None:
            domains = np.where(domains == domains[anchor], domains, 0)
        return domains if within is None else domains * within

    def hosts(self, want: Want, free: Floats, within: Mask | None = None, key: str = "") -> Ints:
        """Like `domains`, less those that have too few slots. `key` stands for the required one."""
        domains = self.domains(key or want.required, within, want.anchors)
        enough = np.ones(domains.max(initial=0) + 1, bool)
        for kind, count, _ in self.minimums(want):
            enough &= np.bincount(domains, kind.slots(free), 1) >= count
        optional = len(want.parts) - want.min_parts
        for (kind, count, inner), copies in self._of_parts(want).items():
            if copies > optional and enough[1:].any():
                # Slots are counted up the tree: each inner domain takes so many whole parts.
                below = self.domains(inner, None)
                pairs, numbers = np.unique(below * len(enough) + domains, return_inverse=True)
                whole = np.bincount(numbers, kind.slots(free) * (below > 0)) // count
                enough &= np.bincount(pairs % len(enough), whole, len(enough)) >= copies - optional
        return np.asarray(domains * enough[domains])

    def _of_parts(self, want: Want) -> Counter[Minimum]:
        return Counter(each for part in want.parts if part.required for each in self.minimums(part))

    def most(self, minimum: Minimum, free: Floats) -> int:
        """How many of its slots the roomiest domain has."""
        slots = np.bincount(self.domains(minimum.topology, None), minimum.kind.slots(free))
        return int(slots[1:].max(initial=0))

    def unmet(self, want: Want, free: Floats) -> Iterator[Minimum]:
        optional = len(want.parts) - want.min_parts
        needed = [each for each, copies in self._of_parts(want).items() if copies > optional]
        return (each for each in self.minimums(want) + needed if self.most(each, free) < each.pods)

    def lacks(self, want: Want, free: Floats, reach: Reach | None = None) -> list[Lack]:
        """One minimum that is not met; or if all are, any further slot for any kind."""
        if unmet := next(self.unmet(want, free), None):
            return [Lack(unmet.kind.needs, unmet.kind.nodes, unmet.pods, unmet.topology, reach)]
        return self.any_slot(reach)

    def any_slot(
        self, reach: Reach | None = None, within: Callable[[], Mask] | None = None
    ) -> list[Lack]:
        def nodes(kind: Kind) -> Mask:
            return kind.nodes() if within is None else kind.nodes() & within()

        kinds = self.kinds if len(self.kinds) <= _MAX_LACKS else [self._any]
        return [Lack(kind.needs, partial(nodes, kind), 0, "", reach) for kind in kinds]

    def lacking(self, want: Want, free: Floats) -> list[str]:
        """The resources for want of which it does not fit. None if there are slots enough."""
        if self.hosts(want, free).any():
            return []
        alone, somewhere = set(), set()
        for kind, count, _ in self.minimums(want):
            for name, room, need in zip(self.names, free, kind.vector.tolist(), strict=True):
                if need:
                    slots = np.maximum(room[kind.nodes()], 0) // need
                    alone |= {name} if slots.sum() < count else set()
                    somewhere |= {name} if (slots < 1).any() else set()
        return sorted(alone or somewhere or self.names)
