"""What can make a rejected pod worth trying again.

A topic is one of the names here, the name of a node's field, a kind of object, or a queue whose
use has changed.
"""

from collections.abc import Hashable, Iterable, Iterator

from moorage.framework.step import Step
from moorage.objects.node import Node

ANY = "any"
UNDECLARED = "undeclared"
"""Never comes. A job that waits for it is tried again now and then."""
NODE_ADDED = "node added"
NODE_REMOVED = "node removed"
QUEUES = "queues"
"""A queue came or went, or a failed application ended."""
POD_ARRIVED = "pod arrived"
NEW_KIND_OF_VICTIM = "new kind of victim"
"""The first interruptible pod arrived, or one of a lower priority than any before."""
POD_LEFT = "pod left"
"""Also a pod that shrank, and room no longer held."""


def of_step(step: Step, evictable: bool = False) -> Iterator[Hashable]:
    """`evictable` says that the plugin blamed only the pods that are there."""
    reads = step.reads
    if reads is None or not step.trusted:
        yield UNDECLARED
    if reads is None:
        yield ANY
        return
    yield from (name for name in reads.node if name not in ("requested", "pods"))
    yield from step.kinds
    if step.reads_pods:
        yield POD_LEFT
        if "pods" in reads.node and not (reads.node_local and evictable):
            yield POD_ARRIVED
    if reads.node and not reads.node_local:
        yield NODE_REMOVED


def of_gate(step: Step) -> Iterable[Hashable]:
    """A gate sees no nodes."""
    kinds = step.kinds if step.reads else [ANY]
    return kinds if step.trusted else [*kinds, UNDECLARED]


def of_node(old: Node, new: Node) -> Iterable[str]:
    """The fields that differ. A heartbeat changes none of them."""
    changes = {
        "labels": old.labels != new.labels,
        "annotations": old.annotations != new.annotations,
        "taints": old.spec.taints != new.spec.taints,
        "unschedulable": old.spec.unschedulable != new.spec.unschedulable,
        "allocatable": old.status.allocatable != new.status.allocatable,
        "images": old.status.images != new.status.images,
        "ready": old.ready != new.ready,
    }
    return [name for name, changed in changes.items() if changed]
