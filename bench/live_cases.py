"""The clusters and backlogs of the live benchmark, and the check that each run ended well."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moorage.kube.client import Manifest
from moorage.objects.node import HOSTNAME, ZONE
from moorage.objects.pod import Pod
from moorage.sandbox.nodes import pretend_node

BACKLOG, RESIDENTS = "backlog", "residents"
NODE_CPUS = 32
ZONES = 3
GROUP_SIZE = 100
PRIORITIES = {"low-0": 10, "low-1": 20, "low-2": 30, "high": 1000}


def node_name(index: int) -> str:
    return f"node-{index:05}"


def pod_name(index: int) -> str:
    return f"pod-{index:06}"


def node(index: int) -> Manifest:
    allocatable = {"cpu": str(NODE_CPUS), "memory": "128Gi"}
    return pretend_node(node_name(index), allocatable, {ZONE: f"zone-{index % ZONES}"})


def surroundings() -> list[Manifest]:
    namespaces = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
        for name in (BACKLOG, RESIDENTS)
    ]
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    classes = [kind | {"metadata": {"name": n}, "value": v} for n, v in PRIORITIES.items()]
    return namespaces + classes


def _group(index: int) -> dict[str, str]:
    return {"app": f"group-{index // GROUP_SIZE:04}"}


def _pod(namespace: str, index: int, cpu: str = "100m", memory: str = "256Mi", **spec) -> Manifest:
    resources = {"requests": {"cpu": cpu, "memory": memory}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": pod_name(index), "namespace": namespace, "labels": _group(index)},
        "spec": {"containers": [{"name": "main", "image": "app:1", "resources": resources}]} | spec,
    }


def _plain(index: int) -> Manifest:
    return _pod(BACKLOG, index)


def _sized(index: int) -> Manifest:
    return _pod(BACKLOG, index, f"{100 + index % 4000}m", f"{256 + index % 4001}Mi")


def _spread(index: int) -> Manifest:
    constraint = {
        "maxSkew": 1,
        "topologyKey": ZONE,
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": _group(index)},
    }
    return _pod(BACKLOG, index, topologySpreadConstraints=[constraint])


def _apart(index: int) -> Manifest:
    term = {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": _group(index)}}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    return _pod(BACKLOG, index, affinity=affinity)


def _preemptor(index: int) -> Manifest:
    return _pod(BACKLOG, index, "20", priorityClassName="high")


def _victim(index: int, nodes: int) -> Manifest:
    """Three fill a node, and a preemptor needs the room of two. They are gone once deleted."""
    return _pod(
        RESIDENTS,
        index,
        "10",
        nodeName=node_name(index % nodes),
        priorityClassName=f"low-{index // nodes}",
        terminationGracePeriodSeconds=0,
    )


def _container_id(index: int) -> str:
    return f"containerd://{index:064x}"


def _running(index: int, nodes: int) -> Manifest:
    started = "2025-01-01T00:00:00Z"
    types = ("PodScheduled", "Initialized", "PodReadyToStartContainers", "ContainersReady", "Ready")
    container = {
        "name": "main",
        "image": "app:1",
        "imageID": f"app@sha256:{0:064x}",
        "containerID": _container_id(index),
        "ready": True,
        "state": {"running": {"startedAt": started}},
    }
    status = {
        "phase": "Running",
        "startTime": started,
        "conditions": [{"type": t, "status": "True", "lastTransitionTime": started} for t in types],
        "containerStatuses": [container],
    }
    return _pod(RESIDENTS, index, nodeName=node_name(index % nodes)) | {"status": status}


def marks(index: int, nodes: int) -> list[str]:
    """All that tells the n-th residents of two nodes apart. Each is of a fixed length."""
    return [pod_name(index), node_name(index % nodes), _group(index)["app"], _container_id(index)]


@dataclass(frozen=True)
class Case:
    title: str
    pod: Callable[[int], Manifest]
    pods: int = 3000
    resident: Callable[[int, int], Manifest] = _running
    residents_per_node: int = 0
    rounds: int = 1


CASES = {
    "plain": Case("plain pods", _plain, rounds=3),
    "sizes": Case("every pod of a different size", _sized),
    "spread": Case("zone spread, in groups of 100", _spread),
    "anti-affinity": Case("host anti-affinity, in groups of 100", _apart),
    "preemption": Case(
        "preemption on a full cluster, two victims each", _preemptor, 500, _victim, 3
    ),
    "startup": Case("start-up among running pods", _plain, 1, _running, 10, rounds=3),
}


def broken_rules(pods: Sequence[Pod]) -> list[str]:
    """What is wrong with where these pods are: a fast scheduler must still be right."""
    cpu_milli: Counter[str] = Counter()
    neighbours: Counter[tuple[str, str]] = Counter()
    in_zone: dict[str, list[int]] = {}
    for pod in pods:
        on, group = pod.spec.node_name, pod.labels["app"]
        cpu_milli[on] += pod.requests["cpu"]
        if pod.spec.affinity:
            neighbours[group, on] += 1
        if pod.spec.topology_spread_constraints:
            in_zone.setdefault(group, [0] * ZONES)[int(on.removeprefix("node-")) % ZONES] += 1
    return [
        *(f"{on} is overfilled" for on, used in cpu_milli.items() if used > 1000 * NODE_CPUS),
        *(f"{group} shares {on}" for (group, on), count in neighbours.items() if count > 1),
        *(
            f"{group} is skewed"
            for group, counts in in_zone.items()
            if max(counts) > min(counts) + 1
        ),
    ]
