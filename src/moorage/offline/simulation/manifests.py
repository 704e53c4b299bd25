"""A trace's nodes and jobs as the objects that a cluster would hold."""

import math
from datetime import UTC, datetime
from functools import lru_cache

from moorage.jobs.conventions.coscheduling import CoschedulingPodGroup, CoschedulingSpec
from moorage.jobs.yunikorn_labels import USERNAME
from moorage.objects.affinity import Affinity, NodeAffinity
from moorage.objects.container import Container, ResourceRequirements
from moorage.objects.meta import ObjectMeta
from moorage.objects.node import HOSTNAME, Node, NodeStatus
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodSpec
from moorage.objects.quantity import Quantity
from moorage.objects.selectors import NodeSelector, NodeSelectorTerm, Requirement
from moorage.offline.simulation.trace import MAX_PODS, Machine, TraceJob
from moorage.plugins.gpu_packing.mix import CARD, Shape
from moorage.plugins.gpu_packing.plugin import GPU, GPU_SHARE, MODEL_LABEL

_NAMESPACE = "default"
_GANG_LABEL = "scheduling.x-k8s.io/pod-group"


def node_of(machine: Machine) -> Node:
    labels = {HOSTNAME: machine.name, **machine.labels}
    if machine.model:
        labels[MODEL_LABEL] = machine.model
    amounts: dict[str, Quantity] = {
        "cpu": f"{machine.cpu_milli}m",
        "memory": str(machine.memory),
        "pods": str(MAX_PODS),
        GPU: str(machine.cards),
        GPU_SHARE: str(machine.cards * CARD),
    }
    metadata = ObjectMeta(machine.name, uid=machine.name, labels=labels)
    return Node(metadata, status=NodeStatus(amounts, amounts))


def objects_of(
    job: TraceJob, serial: int, now: float, priority: int
) -> tuple[CoschedulingPodGroup | None, list[Pod]]:
    """`serial` tells this submission from every other, even of the same job."""
    application, size = f"job-{serial}", len(job.members)
    labels, group = {"applicationId": application}, None
    if job.queue:
        labels["queue"] = job.queue if job.queue.startswith("root.") else f"root.{job.queue}"
    if job.user:
        labels[USERNAME] = job.user
    created = datetime.fromtimestamp(now, UTC)
    if size > 1:
        labels[_GANG_LABEL] = application
        metadata = ObjectMeta(application, _NAMESPACE, application, creation_timestamp=created)
        group = CoschedulingPodGroup(metadata, CoschedulingSpec(size))
    pods = []
    for index, member in enumerate(job.members):
        metadata = ObjectMeta(
            f"{member.name}-{index}" if group else member.name,
            _NAMESPACE,
            f"{application}-{index}",
            creation_timestamp=created,
            labels={**member.labels, **labels},
        )
        pods.append(Pod(metadata, _spec(member.shape, priority, job.limit)))
    return group, pods


@lru_cache(maxsize=4096)
def _spec(shape: Shape, priority: int, limit: float) -> PodSpec:
    cpu, memory, cards, share = shape.demand
    requests: dict[str, Quantity] = {"cpu": f"{cpu}m", "memory": str(memory)}
    requests |= {name: str(n) for name, n in ((GPU, cards), (GPU_SHARE, share)) if n}
    affinity = None
    if shape.models:
        term = NodeSelectorTerm((Requirement(MODEL_LABEL, "In", shape.models),))
        affinity = Affinity(NodeAffinity(NodeSelector((term,))))
    return PodSpec(
        containers=(Container("main", resources=ResourceRequirements(requests, requests)),),
        affinity=affinity,
        priority=priority,
        active_deadline_seconds=int(limit) if limit < math.inf else None,
        termination_grace_period_seconds=0,
    )
