"""The filters of the first endpoint picker, and the decision tree that combines them."""

from collections.abc import Callable, Sequence

from moorage.objects.errors import InputError
from moorage.routing.config import Count, Section, Share
from moorage.routing.endpoint import Endpoint
from moorage.routing.plugin import RequestPlugin, defines
from moorage.routing.plugins.base import BuiltIn, Siblings
from moorage.routing.request import Request

Filter = Callable[[Request, Sequence[Endpoint]], Sequence[Endpoint]]
_MAX_TREE_NODES = 200


class _LowQueue(Section, frozen=True):
    threshold: Count = 128


class LowQueueFilter(BuiltIn):
    name = "low-queue-filter"
    parameters: _LowQueue

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        return [each for each in endpoints if each.waiting <= self.parameters.threshold]


class LeastQueueFilter(BuiltIn):
    """Keeps the lowest of as many equal ranges as there are endpoints."""

    name = "least-queue-filter"

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        queues = [each.waiting for each in endpoints]
        limit = min(queues) + (max(queues) - min(queues)) // len(queues)
        return [each for each in endpoints if each.waiting <= limit]


class LeastKvCacheFilter(BuiltIn):
    name = "least-kv-cache-filter"

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        usages = [each.kv_usage for each in endpoints]
        limit = min(usages) + (max(usages) - min(usages)) / len(usages)
        return [each for each in endpoints if each.kv_usage <= limit]


class _LoraAffinity(Section, frozen=True):
    threshold: Share = 0.999


def has_room_for_adapter(endpoint: Endpoint) -> bool:
    return len(endpoint.active_adapters) + len(endpoint.waiting_adapters) < endpoint.max_adapters


class LoraAffinityFilter(BuiltIn):
    """Nearly always those that have the adapter; otherwise those with room for it."""

    name = "lora-affinity-filter"
    parameters: _LoraAffinity

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        adapter, loaded, roomy = request.target_model, [], []
        for each in endpoints:
            if adapter in each.active_adapters or adapter in each.waiting_adapters:
                loaded.append(each)
            elif has_room_for_adapter(each):
                roomy.append(each)
        if loaded and roomy:
            return loaded if request.random.random() < self.parameters.threshold else roomy
        return loaded or roomy


class _Capacity(Section, frozen=True):
    queue_threshold: Count = 5
    kv_cache_threshold: Share = 0.8


class SheddableCapacityFilter(BuiltIn):
    """A sheddable request goes only where there is room to spare."""

    name = "sheddable-capacity-filter"
    parameters: _Capacity

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        if request.priority >= 0:
            return endpoints
        queue, usage = self.parameters.queue_threshold, self.parameters.kv_cache_threshold
        return [each for each in endpoints if each.waiting <= queue and each.kv_usage <= usage]


class _Branch(Section, frozen=True):
    plugin_ref: str = ""
    decision_tree: "_Tree | None" = None

    def __post_init__(self) -> None:
        if bool(self.plugin_ref) == (self.decision_tree is not None):
            raise ValueError("give either pluginRef or decisionTree")


class _Tree(Section, frozen=True):
    current: _Branch
    next_on_success: _Branch | None = None
    next_on_failure: _Branch | None = None
    next_on_success_or_failure: _Branch | None = None


class DecisionTreeFilter(BuiltIn):
    """A filter succeeds if it keeps anything. After a failure, the next gets the same input."""

    name = "decision-tree-filter"
    parameters: _Tree

    def link(self, siblings: Siblings) -> None:
        self._nodes = 0
        self._root = self._tree(self.parameters, siblings)

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        return self._root(request, endpoints)

    def _tree(self, tree: _Tree, siblings: Siblings) -> Filter:
        self._nodes += 1
        if self._nodes > _MAX_TREE_NODES:
            raise InputError(f"the tree refers to itself, or has over {_MAX_TREE_NODES} nodes")
        current = self._branch(tree.current, siblings)
        on_success, on_failure, either_way = [
            self._branch(each, siblings) if each else None
            for each in (
                tree.next_on_success,
                tree.next_on_failure,
                tree.next_on_success_or_failure,
            )
        ]

        def run(request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
            kept = current(request, endpoints)
            following = (on_success if kept else on_failure) or either_way
            return following(request, kept or endpoints) if following else kept

        return run

    def _branch(self, branch: _Branch, siblings: Siblings) -> Filter:
        if branch.decision_tree is not None:
            return self._tree(branch.decision_tree, siblings)
        plugin = siblings.named(branch.plugin_ref, RequestPlugin, "filter")
        if isinstance(plugin, DecisionTreeFilter):
            return self._tree(plugin.parameters, siblings)
        if not defines(plugin, "filter"):
            raise InputError(f"{branch.plugin_ref!r} is not a filter")
        return siblings.hook(plugin, "filter")
