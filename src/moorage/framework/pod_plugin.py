"""The contract of a placement plugin."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, final

import msgspec
from numpy.typing import ArrayLike

from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.framework.plugin import Plugin
from moorage.framework.view import ClusterView
from moorage.objects.meta import Object
from moorage.objects.pod import Pod

NODE_FIELDS = frozenset(
    ("labels", "annotations", "taints", "unschedulable", "allocatable", "images")
) | {"requested", "pods"}

Amounts = Callable[..., tuple[Sequence[int], Sequence[int]]]
OneNode = tuple[Callable[[int], bool] | None, Callable[[int], int] | None]


@final
class Reject(msgspec.Struct, frozen=True, eq=False, gc=False):
    """Rules out the nodes where `mask` is true; a plain `True` rules out all of them.

    `reason` completes "3 ...", as in "3 node(s) had no SSD". `evictable`, a bool or a mask, says
    that removing pods from the node could change the answer, which lets preemption try.
    """

    mask: Any
    reason: str
    evictable: Any = False


@final
@dataclass(frozen=True)
class Reads:
    """Everything that a plugin's answers depend on. It decides caching and wake-ups.

    A pod that the plugin rejected is tried again when one of these changes, or a node is added.
    """

    pod: Sequence[str] = ()
    """Attributes of the pod, such as `requests`, `labels` or `spec.tolerations`."""
    node: Sequence[str] = ()
    """Any of `labels`, `annotations`, `taints`, `unschedulable`, `allocatable`, `images`,
    `requested` (the sums of requests) and `pods` (anything else about the pods on a node)."""
    kinds: Sequence[type[Object] | str] = ()
    """Other objects, which are then watched and offered through `cluster`."""
    node_local: bool = False
    """A promise that the answer for a node does not depend on other nodes or their pods.

    Answers are then shared by pods that agree on `pod`, and recomputed for changed nodes only.
    `score` may be shown nodes that a filter has rejected.
    """

    def __post_init__(self) -> None:
        if any(isinstance(each, str) for each in (self.pod, self.node, self.kinds)):
            raise TypeError("Reads takes lists of names, not a single string")
        if unknown := sorted(set(self.node) - NODE_FIELDS):
            raise ValueError(f"{unknown[0]!r} is not one of {', '.join(sorted(NODE_FIELDS))}")


@final
@dataclass(frozen=True)
class Allocation:
    """What a plugin gives a pod on its node, such as a card or a volume."""

    annotations: Mapping[str, str] = field(default_factory=dict)
    """Written to the pod with its binding, so they outlast a restart."""
    detail: Any = None
    """Kept in memory as `pod.allocations[plugin.name]` while the pod is on the node."""
    fallbacks: Iterable["Allocation"] = ()
    """Later choices, tried if the rest of the pod's gang does not fit beside this one."""


@final
@dataclass(frozen=True)
class Preempt:
    """Asks the engine to make room by evicting pods of a priority below this one."""

    below_priority: int


@final
@dataclass(frozen=True)
class Amend:
    """Asks for `status` to be merged into this very version of `target`. None removes a field."""

    message: str
    target: Object
    status: dict[str, Any]


class PodPlugin(Plugin):
    """Takes part in placing pods. Define only the hooks you need.

    Hooks from `applies_to` to `allocate` must be quick and must change nothing: they also run in
    trials that are then undone. An exception fails that pod's attempt alone.
    """

    reads: Reads | None = None
    """Without it, nothing is cached, and any change in the cluster retries rejected pods."""
    cluster: ClusterView
    """Set after `start`, and before any other hook."""
    permit_timeout: float = 900.0
    """How many seconds an async `permit` may wait, at most 900."""

    def pre_enqueue(self, pod: Pod) -> str | None:
        """Return a reason to keep the pod out of the queue, without marking it unschedulable."""
        return None

    def sort_key(self, pod: Pod) -> Any:
        """Pods with lower keys go first, and equals in order of arrival. Queues override it."""
        return None

    def applies_to(self, pod: Pod) -> bool:
        """Return False to skip this pod's filtering, scoring, allocating and binding hooks."""
        return True

    def pre_filter(self, pod: Pod) -> Reject | Collection[str] | None:
        """Return `Reject(True, reason)` to rule out every node, or the only names to consider."""
        return None

    def filter(self, pod: Pod, nodes: Nodes) -> Reject | Sequence[Reject] | None:
        """Rule nodes out. A node is reported with every reason that this plugin gives it."""
        return None

    def filter_node(self, pod: Pod, node: NodeInfo) -> str | Reject | None:
        """`filter` for one node: return a reason to rule it out. Runs last, on a sample."""
        return None

    def room_needed(self, pod: Pod) -> Mapping[str, int] | None:
        """The amounts without which `filter` rejects a node. Victims are estimated from these."""
        return None

    def one_node(self, pod: Pod, amounts: Amounts) -> OneNode | None:
        """A shortcut for node-local plugins: `filter` and `score` as functions of a node's index.

        A placement changes one node, and on so short an array NumPy costs twenty times as much as
        plain arithmetic. `amounts(resource, non_zero=False)` gives what each node has, and what is
        requested there, and stays current. Return None for a function that cannot be given.
        """
        return None

    def post_filter(self, pod: Pod) -> str | Preempt | Amend | None:
        """Called when no node is left. A string is added to the pod's failure message."""
        return None

    def pre_score(self, pod: Pod, nodes: Nodes) -> bool:
        """Sees the feasible nodes before any is scored. Return False to skip scoring them."""
        return True

    def score(self, pod: Pod, nodes: Nodes) -> ArrayLike | None:
        """Return 0 to 100 for each node, one number for all, or None to abstain.

        Fractions are dropped. With `normalize_score`, any numbers will do here.
        """
        return None

    def score_node(self, pod: Pod, node: NodeInfo) -> float:
        """`score` for one node. Runs last, on a sample."""
        return 0

    def normalize_score(self, pod: Pod, scores: Any) -> ArrayLike:
        """Bring the array of the feasible nodes' scores into 0 to 100. Never cached."""
        return scores  # type: ignore[no-any-return]

    def allocate(self, pod: Pod, node: NodeInfo) -> Allocation | None:
        """Choose what the pod gets on the chosen node. `pod_added` then sees the choice."""
        return None

    def reserve(self, pod: Pod, node: str) -> str | None:
        """Called once the choice is final, before `permit`. Return a reason to give it up."""
        return None

    def unreserve(self, pod: Pod, node: str) -> None:
        """Called if the pod is not bound after all, even if `reserve` never ran. Be idempotent."""

    def permit(self, pod: Pod, node: str) -> Awaitable[str | None] | str | None:
        """Return a reason to refuse the binding. If async, the pod keeps its room meanwhile."""
        return None

    def pre_bind(self, pod: Pod, node: str) -> Awaitable[None] | None:
        """Prepare the world for the pod, or raise. May be async. Only `run` calls it."""
        return None

    def bind(self, pod: Pod, node: str) -> Awaitable[bool] | bool:
        """Bind the pod and return True, or leave it to the next binder. Only `run` calls it."""
        return False

    def post_bind(self, pod: Pod, node: str) -> Awaitable[None] | None:
        """Learn that the pod was bound. May be async. Only `run` calls it."""
        return None

    def pod_added(self, pod: Pod, node: str) -> None:
        """A pod is on a node: running, just chosen, or only in a trial. Update your state."""

    def pod_removed(self, pod: Pod, node: str) -> None:
        """Undo `pod_added` exactly. A changed pod is removed as it was, then added."""

    def object_changed(self, old: Any, new: Any) -> None:
        """An object of a kind in `reads.kinds` came (`old` is None), changed, or went."""
