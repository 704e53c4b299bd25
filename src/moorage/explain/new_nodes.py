"""Nodes as they would be if they were added, or uncordoned."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from moorage.objects.meta import Object, ObjectMeta
from moorage.objects.node import HOSTNAME, Node, NodeSpec, NodeStatus
from moorage.objects.pod import Pod
from moorage.objects.resource_claims import ResourceSlice

CORDON = "node.kubernetes.io/unschedulable"
_CONDITION_TAINTS = ("node.kubernetes.io/", "ToBeDeletedByClusterAutoscaler")
NAMED_AFTER_NODES = ("CSINode", "NodeResourceTopology")


def uncordoned(node: Node) -> Node:
    taints = [each for each in node.spec.taints if each.key != CORDON]
    return replace(node, spec=NodeSpec(False, tuple(taints)))


def new_node(
    like: Node, name: str, its_pods: Iterable[Pod], companions: Iterable[Object]
) -> Iterator[Object]:
    """A healthy node of the same kind, with its model's DaemonSets and objects but no images."""
    labels = like.labels | ({HOSTNAME: name} if HOSTNAME in like.labels else {})
    taints = [each for each in like.spec.taints if not each.key.startswith(_CONDITION_TAINTS)]
    yield Node(
        replace(like.metadata, name=name, uid=f"node-{name}", labels=labels),
        NodeSpec(False, tuple(taints)),
        NodeStatus(like.status.capacity, like.status.allocatable),
    )
    for obj in companions:
        if isinstance(obj, ResourceSlice):
            pool = replace(obj.spec.pool, name=f"{obj.spec.pool.name}-{name}")
            meta = ObjectMeta(f"{obj.name}-{name}", uid=f"{obj.uid}-{name}")
            yield ResourceSlice(meta, replace(obj.spec, node_name=name, pool=pool))
        else:
            yield replace(obj, metadata=replace(obj.metadata, name=name))
    for pod in (each for each in its_pods if each.belongs_to_its_node):
        meta = replace(pod.metadata, name=f"{pod.name}-{name}", uid=f"{pod.uid}-{name}")
        yield Pod(meta, replace(pod.spec, node_name=name), pod.status)
