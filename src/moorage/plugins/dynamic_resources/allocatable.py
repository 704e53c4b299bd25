"""Shows the engine a DeviceClass's devices as their node's allocatable, like a device plugin's.

Quotas, scores, reservations and the choice of victims all count columns, so they then work on such
nodes unchanged. The count is an upper bound: the plugin's filter still decides.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.quantity import parse_amount
from moorage.objects.resource_claims import (
    CLASS_RESOURCE_PREFIX,
    DeviceId,
    ResourceClaim,
    SubRequest,
)
from moorage.objects.selectors import NodeSelector
from moorage.plugins._claims import tally
from moorage.plugins.dynamic_resources.extended import FROM_DEVICES
from moorage.plugins.dynamic_resources.offer import Pool
from moorage.plugins.dynamic_resources.pools import POOL_KINDS, PoolId, Pools, may_match

_Counts = Counter[tuple[str, NodeSelector | None]]
"""By resource, and the nodes that reach the devices."""
_ANY_NODE = ""
_PREFIX = CLASS_RESOURCE_PREFIX.encode()
_NO_TOLERATIONS = SubRequest()


class DevicesAsAllocatable:
    """Stands before an engine's `apply` and `delete`. Give it every object."""

    def __init__(self, apply: Callable[[Object], None], delete: Callable[[Object], None]) -> None:
        self._apply, self._delete = apply, delete
        self._nodes: dict[str, Node] = {}
        self._pools = Pools()
        self._counts: dict[str, dict[PoolId, _Counts]] = {}
        """By the node that the devices are on, or else under _ANY_NODE."""
        self._places: dict[PoolId, list[str]] = {}
        self._asked: set[str] = set()
        """Every class has a resource of its own name, which gets a column once a pod asks."""
        self._claimed: dict[str, list[DeviceId]] = {}
        self._in_use: Counter[DeviceId] = Counter()
        self._tainted: set[PoolId] = set()

    def apply(self, obj: Object) -> None:
        if type(obj) is Pod:
            self._note_requests(obj)
            self._apply(obj)
        elif type(obj) is Node:
            self._nodes[obj.name] = obj
            self._apply(self._restated(obj))
        else:
            self._apply(obj)
            self._follow(obj, present=True)

    def delete(self, obj: Object) -> None:
        self._delete(obj)
        if type(obj) is Node:
            self._nodes.pop(obj.name, None)
        else:
            self._follow(obj, present=False)

    def _note_requests(self, pod: Pod) -> None:
        try:
            size = pod.size
        except ValueError:
            return  # for the engine to report
        if _PREFIX in size.key and not self._asked.issuperset(size.requests):
            self._asked.update(size.requests)
            self._pools.change_all()
            self._recount()

    def _follow(self, obj: Object, *, present: bool) -> None:
        if isinstance(obj, POOL_KINDS):
            self._pools.update(obj, present)
            self._recount()
        elif isinstance(obj, ResourceClaim):
            before, allocation = self._claimed.pop(obj.key, []), obj.status.allocation
            now = allocation.exclusive if present and allocation and obj.made_for else []
            if now:
                self._claimed[obj.key] = now
            for device, change in (*((d, 1) for d in now), *((d, -1) for d in before)):
                if tally(self._in_use, device, change) and device[:2] in self._tainted:
                    self._pools.changed[device[:2]] = None
            self._recount()

    def _recount(self) -> None:
        touched: set[str] = set()
        for name, pool in self._pools.rebuilt():
            old = {place: self._take(place, name) for place in self._places.pop(name, ())}
            new = self._count(name, pool)
            for place, counts in new.items():
                self._counts.setdefault(place, {})[name] = counts
                self._places.setdefault(name, []).append(place)
            touched.update(place for place in old | new if old.get(place) != new.get(place))
        names: Iterable[str] = self._nodes if _ANY_NODE in touched else sorted(touched)
        for node in filter(None, map(self._nodes.get, names)):
            self._apply(self._restated(node))

    def _take(self, place: str, pool: PoolId) -> _Counts:
        counts = self._counts[place].pop(pool)
        if not self._counts[place]:
            del self._counts[place]
        return counts

    def _count(self, name: PoolId, pool: Pool) -> dict[str, _Counts]:
        """A tainted device counts only while a pod has it, since that pod's request counts too."""
        usable = [offer for offer in pool.offers if offer.is_tolerated_by(_NO_TOLERATIONS)]
        self._tainted.discard(name)
        if len(usable) < len(pool.offers):
            self._tainted.add(name)
            usable = list({*usable, *(o for o in pool.offers if o.id in self._in_use)})
        counts: dict[str, _Counts] = {}
        for resource, class_ in self._pools.by_resource.items():
            if resource in self._asked or not resource.startswith(CLASS_RESOURCE_PREFIX):
                for offer in usable:
                    if may_match(class_.spec.selectors, offer):
                        counts.setdefault(offer.node, Counter())[resource, offer.reach] += 1
        return counts

    def _restated(self, node: Node) -> Node:
        totals: Counter[str] = Counter()
        for place in (node.name, _ANY_NODE):
            for counts in self._counts.get(place, {}).values():
                for (resource, reach), count in counts.items():
                    if place or reach is None or reach.matches(node.name, node.labels):
                        totals[resource] += count
        added = {name: str(n) for name, n in sorted(totals.items()) if not _has_plugin(node, name)}
        if not added:
            return node
        annotations = node.annotations | {FROM_DEVICES: " ".join([node.name, *added])}
        return replace(
            node,
            metadata=replace(node.metadata, annotations=annotations),
            status=replace(node.status, allocatable=node.status.allocatable | added),
        )


def _has_plugin(node: Node, resource: str) -> bool:
    with suppress(ValueError):
        return parse_amount(resource, node.status.allocatable.get(resource, 0)) > 0
    return True
