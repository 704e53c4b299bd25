"""What can make a rejected pod worth trying again.

A topic is one of the names here, the name of a node's field, or a kind of object.
"""

from collections.abc import Hashable, Iterable, Iterator

from moorage.engine.diagnosis import Diagnosis, Rejection
from moorage.framework.step import Step
from moorage.objects.node import Node

ANY = "any"
NODE_ADDED = "node added"
NODE_REMOVED = "node removed"
QUEUES = "queues"
"""A queue came or went, or a failed application ended."""
POD_ARRIVED = "pod arrived"
POD_LEFT = "pod left"
"""Also a pod that shrank, and room no longer held."""


def of_step(step: Step, evictable: bool = False) -> Iterator[Hashable]:
    """`evictable` says that the plugin blamed only the pods that are there."""
    reads = step.reads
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
    return step.kinds if step.reads else [ANY]


def of_diagnosis(diagnosis: Diagnosis) -> set[Hashable]:
    topics: set[Hashable] = {NODE_ADDED}
    for each in diagnosis.rejections:
        wanted = set(of_step(each.step, bool(each.evictable.all())))
        if POD_LEFT in wanted and _outlasts_departures(each, each is diagnosis.whole):
            wanted.remove(POD_LEFT)
        topics |= wanted
    return topics


def _outlasts_departures(rejection: Rejection, whole: bool) -> bool:
    """Such as a pod larger than the node, or one whose claim is missing.

    A user's plugin may not have set `evictable`, and one that allocates may get something back.
    """
    step = rejection.step
    if not step.trusted or step.allocate or step.reads is None or "pods" in step.reads.node:
        return False
    return (whole or step.reads.node_local) and not rejection.evictable.any()


def of_node(old: Node, new: Node) -> Iterable[str]:
    """The fields that differ. A heartbeat changes none of them."""
    changes = {
        "labels": old.labels != new.labels,
        "annotations": old.annotations != new.annotations,
        "taints": old.spec.taints != new.spec.taints,
        "unschedulable": old.spec.unschedulable != new.spec.unschedulable,
        "allocatable": old.status.allocatable != new.status.allocatable,
        "images": old.status.images != new.status.images,
    }
    return [name for name, changed in changes.items() if changed]
