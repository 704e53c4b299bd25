"""Small clusters that are full, with a backlog, as descriptions that a test can edit."""

import copy
import random
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tests.support import manifests as m

GPU = "nvidia.com/gpu"
NOW = 1_790_000_000
MODEL = "nvidia.com/gpu.product"
GROUP = "scheduling.x-k8s.io/pod-group"
_PROTECTIONS = [{"moorage.dev/min-run-time": "3h"}, {"preemption.policy": "disabled"}]


def stamp(seconds):
    return datetime.fromtimestamp(NOW + seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass
class Job:
    name: str
    queue: str
    pods: int
    gpus: int
    priority: int
    nodes: list = field(default_factory=list)
    """Empty while it waits."""
    age: int = 7200
    model: str = ""
    in_one_rack: bool = False
    one_to_a_node: bool = False
    may_preempt: bool = True
    service: bool = False
    gated: bool = False

    @property
    def key(self):
        return f"default/{self.name}"

    @property
    def first_pod(self):
        return f"{self.key}-0"

    def manifests(self):
        labels = {"queue": f"root.{self.queue}", "applicationId": self.name}
        meta = {"creationTimestamp": stamp(-self.age)}
        if self.pods > 1:
            group = m.gang(self.name, self.pods)[0]
            if self.in_one_rack:
                group["metadata"]["annotations"] = {"moorage.dev/required-topology": "rack"}
            labels[GROUP] = self.name
            yield group
        if self.service:
            meta["ownerReferences"] = [
                {"kind": "ReplicaSet", "name": self.name, "controller": True}
            ]
        spec = {"priority": self.priority, "terminationGracePeriodSeconds": 0}
        spec |= {"nodeSelector": {MODEL: self.model}} if self.model else {}
        spec |= {} if self.may_preempt else {"preemptionPolicy": "Never"}
        spec |= {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]} if self.gated else {}
        if self.one_to_a_node:
            own = {"matchLabels": {"applicationId": self.name}}
            terms = [{"topologyKey": "kubernetes.io/hostname", "labelSelector": own}]
            required = {"requiredDuringSchedulingIgnoredDuringExecution": terms}
            spec["affinity"] = {"podAntiAffinity": required}
        for number in range(self.pods):
            on = {"nodeName": self.nodes[number]} if self.nodes else {}
            status = {"phase": "Running", "startTime": stamp(-self.age)} if on else {}
            name = f"{self.name}-{number}"
            yield m.pod(
                name,
                gpu=self.gpus,
                labels=dict(labels),
                meta=dict(meta),
                status=status,
                **spec,
                **on,
            )


@dataclass
class Cluster:
    nodes: dict
    """By name, the labels."""
    windows: dict
    """By node, the annotations."""
    queues: dict
    """By name, `guaranteed`, `max` and `properties`. Empty for a cluster with no queues."""
    jobs: list

    @property
    def waiting(self):
        return [job for job in self.jobs if not job.nodes]

    @property
    def running(self):
        return [job for job in self.jobs if job.nodes]

    def job(self, key):
        return next(job for job in self.jobs if job.key == key)

    def only(self, jobs):
        """A copy with these jobs."""
        return copy.deepcopy(Cluster(self.nodes, self.windows, self.queues, list(jobs)))

    def manifests(self):
        found = [m.node(name, labels=own, cpu=64, gpu=8) for name, own in self.nodes.items()]
        for each in found:
            each["metadata"]["annotations"] = self.windows.get(each["metadata"]["name"], {})
        # The input's newest timestamp is the plan's time.
        clock = {"creationTimestamp": stamp(0)}
        found.append(m.pod("clock", meta=clock, nodeName="gone", status={"phase": "Succeeded"}))
        for value in (10, 20):
            found.append(
                m.manifest("PriorityClass", f"p{value}", "scheduling.k8s.io/v1", value=value)
            )
        if self.queues:
            found.append(m.queues(*(_queue(name, **own) for name, own in self.queues.items())))
        return found + [each for job in self.jobs for each in job.manifests()]


def _queue(name, properties, **bounds):
    resources = {key: amounts for key, amounts in bounds.items() if amounts}
    return {"name": name, "resources": resources, "properties": properties}


def full_cluster(seed):
    rng = random.Random(seed)
    count = rng.choice([6, 8, 9])
    nodes = {
        f"n{n}": {"rack": f"r{n // 3}", MODEL: "H100" if n < 3 else "A100"} for n in range(count)
    }
    queues = {name: _random_queue(rng, seed % 4 == 3) for name in "abcd"} if seed % 4 else {}
    if seed % 4 == 2:  # one queue is owed much, and the others may be protected
        queues["a"] |= {"guaranteed": {GPU: 64}, "max": {}}
        for name in "bcd":
            queues[name]["guaranteed"] = {GPU: 8} if rng.random() < 0.3 else {}
            queues[name]["properties"] = rng.choice(_PROTECTIONS).copy()
    window = {"moorage.dev/reserved-from": stamp(-60), "moorage.dev/reserved-until": stamp(86400)}
    windows = dict.fromkeys(list(nodes)[-3:], window) if seed % 5 == 4 else {}
    cluster = Cluster(nodes, windows, queues, [])

    def add(pods, gpus, **fields):
        name, priority = f"j{len(cluster.jobs)}", rng.choice([0, 0, 0, 10])
        cluster.jobs.append(Job(name, rng.choice("aabbcd"), pods, gpus, priority, **fields))

    free = [name for name in nodes if name not in windows]
    while free:
        age = rng.choice([60, 600, 7200])
        if free[1:] and rng.random() < 0.25:
            add(2, 8, nodes=[free.pop(), free.pop()], age=age)
            continue
        name = free.pop()
        for gpus in rng.choice([[8], [8], [4, 4], [4, 2, 1], [4, 1], [1]]):
            add(1, gpus, nodes=[name], age=age, service=rng.random() < 0.15)
    for number in range(10):
        pods = rng.choice([1, 1, 1, 2, 2, 2, 3, 3, 4, 10])
        add(
            pods,
            rng.choice([1, 2, 4, 4, 8, 8, 8, 8, 8, 8, 8, 16] if pods < 10 else [1, 8]),
            age=3600 - number,
            model=rng.choice([""] * 10 + ["H100", "H100", "A100", "H1O0"]),
            in_one_rack=rng.random() < 0.3,
            one_to_a_node=pods > 1 and rng.random() < 0.15,
            may_preempt=rng.random() < 0.9,
            gated=rng.random() < 0.03,
        )
    return cluster


def _random_queue(rng, by_model):
    guaranteed, most = rng.choice([0, 8, 16, 24, 32, 40]), rng.choice([0, 0, 0, 16, 40])
    properties = {
        "moorage.dev/min-run-time": rng.choice(["0s", "0s", "30m"]),
        "preemption.policy": rng.choice(["default"] * 5 + ["disabled"]),
    }
    limits = {GPU: max(most, guaranteed)} if most else {}
    if by_model:
        limits |= {f"{GPU}@{model}": rng.choice([8, 16, 16]) for model in ("H100", "A100")}
    return {
        "guaranteed": {GPU: guaranteed} if guaranteed else {},
        "max": limits,
        "properties": properties,
    }
