"""What random clusters are drawn from.

Vocabularies are tiny, so that selectors, ports and domains collide all the time. Each cluster
draws its own odds for every feature: some are nearly plain, and others lean hard on one rule.
"""

import random
from collections import defaultdict

from moorage.objects.node import HOSTNAME, ZONE

NAMESPACES = {"red": {"team": "a"}, "green": {"team": "b", "tier": "gold"}, "blue": {}}
POD_LABELS = {"app": ["web", "db"], "rev": ["1", "2"], "role": ["main", ""]}
NODE_LABELS = {
    ZONE: ["a", "b", "c"],
    "rack": ["r1", "r2", "r3", "r4", ""],
    "disk": ["ssd", "hdd"],
    "generation": ["3", "05", "12", "old"],
}
TOPOLOGY_KEYS = [HOSTNAME, ZONE, "rack"]
IMAGES = ["base", "base:latest", "base:2", "registry:5000/tool", "model@sha256:ab", "docker.io/x:1"]
NODE_IMAGES = [
    "base",
    "base:latest",
    "base:2",
    "registry:5000/tool:latest",
    "model@sha256:ab",
    "x:1",
]
GPU, FPGA, NATIVE = "example.com/gpu", "vendor.io/fpga", "test.kubernetes.io/slot"
HUGEPAGES = "hugepages-2Mi"
EFFECTS = ["NoSchedule", "NoExecute", "PreferNoSchedule"]
PRIORITIES = {"negative": -10, "low": 10, "medium": 500, "high": 1000, "top": 1_000_000_000}
OVERHEAD = {"cpu": "250m", "memory": "120Mi"}

CPUS = ["0", "0.1m", "100m", "250m", "333m", "0.5", "1", "1500m", "3"]
MEMORIES = ["0", "1500m", "64Mi", "129e6", "500M", "1Gi", "1.5Gi", "3Gi"]
OTHER_REQUESTS = {
    "ephemeral-storage": ["0", "1Gi", "7Gi"],
    GPU: ["0", "1", "2", "4"],
    FPGA: ["1", "2"],
    NATIVE: ["1", "3"],
    HUGEPAGES: ["64Mi", "256Mi"],
}


def manifest(api_version, kind, name, namespace=None, labels=None, **fields):
    metadata = present({"name": name, "namespace": namespace, "labels": labels})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def present(fields):
    return {name: value for name, value in fields.items() if value is not None}


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self._leanings = defaultdict(lambda: self.choice([0.2, 1, 1, 1, 2.5]))

    def odds(self, feature, usual):
        return self.random() < min(usual * self._leanings[feature], 0.9)

    def maybe(self, feature, usual, make):
        return make() if self.odds(feature, usual) else None

    def some(self, choices, least=1, most=2):
        return self.sample(list(choices), self.randint(least, min(most, len(choices))))

    def several(self, make, least=1, most=2):
        return [make() for _ in range(self.randint(least, most))]

    def labels(self, vocabulary, usual):
        return {
            key: self.choice(values)
            for key, values in vocabulary.items()
            if not self.odds(f"no {key}", 1 - usual)
        }
