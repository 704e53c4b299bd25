"""A made-up GPU cluster that is full, with a backlog of gangs.

Nodes have 8 GPUs of one of three models, in racks of 16 and blocks of 128. About 95% of the GPUs
are in use, by lone pods and by gangs of whole nodes. Fifty teams have equal guarantees, 80% of the
cluster together, and the busier ones borrow. A waiting gang has 2 to 512 pods, each doubling half
as common. It has its own CPU and memory, one of three priorities, and often a model and topology.
"""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moorage.kube.client import Manifest
from moorage.sandbox.nodes import pretend_node

GPU = "nvidia.com/gpu"
TEAMS = 50
MODELS = ("large", "large", "medium", "small")
PRIORITIES = {"routine": 0, "pressing": 100, "urgent": 1000}
LONG_AGO = "2025-01-06T08:00:00Z"
ANYWHERE = [{"key": "model", "operator": "Exists"}]


class Job(NamedTuple):
    name: str
    team: str
    priority: str
    requests: dict[str, str]
    model: str = ""

    def pod(
        self, number: int, on: str = "", gang: bool = False, namespace: str = "default"
    ) -> Manifest:
        labels = {"applicationId": self.name, "queue": f"root.{self.team}"}
        labels |= {"scheduling.x-k8s.io/pod-group": self.name} if gang else {}
        resources = {"requests": self.requests, "limits": self.requests}
        spec = {
            "priorityClassName": self.priority,
            "priority": PRIORITIES[self.priority],
            "terminationGracePeriodSeconds": 0,
            "nodeSelector": {"model": self.model} if self.model else {},
            "tolerations": ANYWHERE,
            "containers": [{"name": "main", "image": "trainer:1", "resources": resources}],
            "nodeName": on,
        }
        metadata = {"name": f"{self.name}-{number}", "namespace": namespace, "labels": labels}
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": metadata | {"creationTimestamp": LONG_AGO},
            "spec": spec,
            "status": {"phase": "Running", "startTime": LONG_AGO} if on else {},
        }

    def gang(
        self, nodes: list[str], topology: str = "", namespace: str = "default"
    ) -> Iterator[Manifest]:
        """A member that is to wait has "" for its node."""
        annotations = {"moorage.dev/required-topology": topology} if topology else {}
        yield {
            "apiVersion": "scheduling.x-k8s.io/v1alpha1",
            "kind": "PodGroup",
            "metadata": {"name": self.name, "namespace": namespace, "annotations": annotations},
            "spec": {"minMember": len(nodes)},
        }
        for number, node in enumerate(nodes):
            yield self.pod(number, node, True, namespace)


class FullCluster:
    def __init__(self, nodes: int) -> None:
        self.size, self.rng = nodes, random.Random(1)
        self.nodes = [self._node(number) for number in range(nodes)]
        kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
        self.classes = [kind | {"metadata": {"name": n}, "value": v} for n, v in PRIORITIES.items()]
        self.running = list(self._running())

    def _node(self, number: int) -> Manifest:
        model = MODELS[min(number // 16 * 16 * len(MODELS) // self.size, len(MODELS) - 1)]
        labels = {"model": model, "rack": f"rack-{number // 16}", "block": f"block-{number // 128}"}
        node = pretend_node(f"node-{number}", {"cpu": "96", "memory": "768Gi", GPU: "8"}, labels)
        taint = {"key": "model", "value": model, "effect": "NoSchedule"}
        return node | {"spec": {"taints": [taint] if model != "small" else []}}

    def job(self, name: str, gpus: int, busy: bool = False, model: str = "") -> Job:
        rng = self.rng
        team = int(TEAMS * rng.random() ** (2 if busy else 1))
        priority = rng.choices(list(PRIORITIES), [6, 3, 1])[0]
        cpu, memory = gpus * 250 * rng.randint(8, 44), gpus * rng.randint(8, 90)
        requests = {"cpu": f"{cpu}m", "memory": f"{memory}Gi", GPU: str(gpus)}
        return Job(name, f"team-{team}", priority, requests, model)

    def _running(self) -> Iterator[Manifest]:
        rng, number = self.rng, 0
        while number < self.size:
            if rng.random() < 0.25:
                end = min(number + rng.choice([2, 2, 4, 8]), number // 16 * 16 + 16, self.size)
                nodes = [f"node-{each}" for each in range(number, end)]
                yield from self.job(f"old-{number}", 8, busy=True).gang(nodes)
                number = end
                continue
            left = 8
            while left:
                gpus = rng.choice([each for each in (1, 1, 1, 2, 4) if each <= left])
                if rng.random() < 0.89:
                    yield self.job(f"old-{number}-{left}", gpus, busy=True).pod(0, f"node-{number}")
                left -= gpus
            number += 1

    def backlog(self, gangs: int) -> Iterator[Manifest]:
        rng, sizes = self.rng, [2**n for n in range(1, 10)]
        for number in range(gangs):
            count = rng.choices(sizes, [1 / size for size in sizes])[0]
            gpus = rng.choice([1, 2, 4, 8, 8] if count <= 128 else [1, 2])
            job = self.job(f"new-{number}", gpus, model=rng.choice([*MODELS, ""]))
            level = "rack" if count * gpus <= 128 else "block"
            yield from job.gang([""] * count, level if rng.random() < 0.6 else "")

    def queues(self, large: int = 0) -> str:
        """A further queue, `large`, may take so many GPUs of the teams' guarantees."""
        each = max(1, (int(0.8 * 8 * self.size) - large) // TEAMS)
        shares = {f"team-{n}": each for n in range(TEAMS)} | ({"large": large} if large else {})
        properties = {"moorage.dev/priority-preemption": "true", "preemption.delay": "5s"}
        teams = [
            {"name": name, "resources": {"guaranteed": {GPU: gpus}}, "properties": properties}
            for name, gpus in shares.items()
        ]
        root = {"name": "root", "submitacl": "*", "queues": teams}
        return json.dumps({"partitions": [{"name": "default", "queues": [root]}]})

    def write(self, folder: Path, gangs: int) -> list[object]:
        """Returns the arguments that name the files."""
        (folder / "queues.yaml").write_text(self.queues())
        with (folder / "full.json").open("w") as file:
            file.write(
                '{"apiVersion": "v1", "kind": "List", "items": [' + json.dumps(self.classes[0])
            )
            for part in (self.classes[1:], self.nodes, self.running, self.backlog(gangs)):
                file.writelines(f",\n{json.dumps(item)}" for item in part)
            file.write("]}")
        return [folder / "full.json", "--queues", folder / "queues.yaml"]
