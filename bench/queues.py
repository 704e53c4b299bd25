"""What queues and gangs cost the engine, on 5,000 nodes.

The engine is driven in memory, and every binding succeeds at once. Times are this process's CPU
time from the first pending pod's arrival to the last binding, the best of several runs. The cases
take turns, so that a busy machine slows all of them alike.
"""

import argparse
import gc
import json
import time
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from bench import dumps
from moorage import plugins
from moorage.engine.actions import Bind
from moorage.engine.engine import Engine
from moorage.framework.profile import create_profiles
from moorage.framework.registry import Registry
from moorage.framework.settings import Settings
from moorage.jobs.conventions.coscheduling import CoschedulingPodGroup
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.queues import QueueConfig, read_queues

PARENTS, LEAVES, APPLICATIONS = 10, 20, 2000
GANG = 1000
NODES_PER_RACK = 40
RACK = "example.com/rack"
GPU = "nvidia.com/gpu"


def node(index: int) -> Node:
    manifest = dumps.node(index)
    manifest["metadata"]["labels"][RACK] = f"rack-{index // NODES_PER_RACK}"
    manifest["status"]["allocatable"][GPU] = "8"
    return msgspec.convert(manifest, Node)


def pod(index: int, labels: dict, annotations: dict | None = None, gpus: int = 0) -> Pod:
    requests = {"cpu": "500m", "memory": "1Gi", GPU: gpus}
    metadata = {
        "name": f"pod-{index}",
        "namespace": "default",
        "uid": f"uid-{index}",
        "creationTimestamp": dumps.TIME,
        "labels": labels,
        "annotations": annotations or {},
    }
    spec = {"containers": [{"name": "main", "image": "app:1", "resources": {"requests": requests}}]}
    return msgspec.convert({"metadata": metadata, "spec": spec}, Pod)


def config(queues: list[dict]) -> QueueConfig:
    root = {"name": "root", "submitacl": "*", "queues": queues}
    return read_queues(json.dumps({"partitions": [{"queues": [root]}]}), "benchmark")


def many_queues() -> QueueConfig:
    """Every leaf has a guarantee, a maximum and a limit for each user; half of them are fair."""
    bound = {"vcore": 100_000, "memory": "1Pi"}
    leaves = [
        {
            "name": f"q{n}",
            "resources": {"guaranteed": {"vcore": 10 + n}, "max": bound},
            "limits": [{"users": ["*"], "maxresources": bound}],
            "properties": {"application.sort.policy": "fair" if n % 2 else "fifo"},
        }
        for n in range(LEAVES)
    ]
    return config([{"name": f"p{n}", "queues": leaves} for n in range(PARENTS)])


def in_one_queue(count: int) -> list[Object]:
    return [pod(n, {"queue": "root.only", "applicationId": "only"}) for n in range(count)]


def in_many_queues(count: int) -> list[Object]:
    def labels(app: int) -> dict:
        path = f"root.p{app % PARENTS}.q{app // PARENTS % LEAVES}"
        return {"queue": path, "applicationId": f"app-{app}"}

    return [pod(n, labels(n % APPLICATIONS)) for n in range(count)]


def pod_group(annotations: dict | None = None) -> list[Object]:
    metadata = {"name": "gang", "namespace": "default", "annotations": annotations or {}}
    group = msgspec.convert(
        {"metadata": metadata, "spec": {"minMember": GANG}}, CoschedulingPodGroup
    )
    return [
        group,
        *(pod(n, {"scheduling.x-k8s.io/pod-group": "gang"}, gpus=1) for n in range(GANG)),
    ]


def task_group() -> list[Object]:
    size = {"cpu": "500m", "memory": "1Gi", GPU: "1"}
    groups = json.dumps([{"name": "workers", "minMember": GANG, "minResource": size}])
    annotations = {
        "yunikorn.apache.org/task-groups": groups,
        "yunikorn.apache.org/task-group-name": "workers",
    }
    labels = {"queue": "root.only", "applicationId": "gang"}
    return [pod(n, labels, annotations, gpus=1) for n in range(GANG)]


def seconds_to_place(
    nodes: Sequence[Node], queues: QueueConfig | None, make: Callable[[], list[Object]]
) -> float:
    engine = Engine(create_profiles(Settings(), Registry(plugins.BUILT_IN)), queues, take_all=True)
    for each in nodes:
        engine.apply(each)
    objects = make()
    engine.set_time(objects[-1].created)
    gc.collect()
    began, bound = time.process_time(), 0
    for each in objects:
        engine.apply(each)
    while engine.ready:
        for action in engine.step():
            if isinstance(action, Bind):
                engine.bound(action)
                bound += 1
    seconds = time.process_time() - began
    assert bound == sum(isinstance(each, Pod) for each in objects), f"only {bound} were placed"
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--pods", type=int, default=20_000)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    nodes = [node(n) for n in range(args.nodes)]
    one = config([{"name": "only"}])
    per_pod = {
        "no queues": (None, partial(in_one_queue, args.pods)),
        "one queue, one application": (one, partial(in_one_queue, args.pods)),
        "200 queues, 2,000 applications": (many_queues(), partial(in_many_queues, args.pods)),
    }
    in_zone = {"moorage.dev/required-topology": dumps.ZONE}
    near_rack = {"moorage.dev/preferred-topology": RACK}
    gangs = {
        "PodGroup": (None, pod_group),
        "task group in a queue": (one, task_group),
        "PodGroup in one zone": (None, partial(pod_group, in_zone)),
        "PodGroup that prefers a rack": (None, partial(pod_group, near_rack)),
    }
    best: dict[str, float] = {}
    for _ in range(args.runs):
        for name, case in (per_pod | gangs).items():
            seconds = seconds_to_place(nodes, *case)
            best[name] = min(seconds, best.get(name, seconds))
    print(f"{args.pods:,} pods on {args.nodes:,} nodes")
    for name in per_pod:
        ratio = best[name] / best["one queue, one application"]
        print(f"  {name:<32} {best[name] / args.pods * 1e6:6.1f} µs a pod  {ratio:.2f}x")
    print(f"A gang of {GANG:,}")
    for name in gangs:
        print(f"  {name:<32} {best[name]:6.2f} s")


if __name__ == "__main__":
    main()
