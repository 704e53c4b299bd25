from typing import Any

import numpy as np

from moorage.cluster.columns import Ints
from moorage.cluster.counter import NodeCounter
from moorage.cluster.nodes import Nodes
from moorage.framework.pod_plugin import PodPlugin, Reads
from moorage.objects.node import Node
from moorage.objects.pod import Pod

_SMALLEST = 23 * 2**20
_LARGEST_PER_CONTAINER = 1000 * 2**20


class ImageLocality(PodPlugin):
    """Prefers nodes that hold the pod's images, the more so the more nodes hold them."""

    # Scores depend on how widespread an image is. Naming Node makes any node's change refresh all.
    reads = Reads(pod=["images"], kinds=[Node], node_local=True)

    def __init__(self, **args: Any) -> None:
        self._images: dict[str, tuple[int, NodeCounter]] = {}

    def score(self, pod: Pod, nodes: Nodes) -> Ints | int:
        images = pod.images
        largest = _LARGEST_PER_CONTAINER * len(images)
        total = None
        for image in images:
            tagged = image if image.rfind(":") > image.rfind("/") else f"{image}:latest"
            if tagged in self._images:
                size, holders = self._images[tagged]
                worth = min(int(size * (len(holders) / len(nodes.all))), largest)
                held = nodes.counts(holders) * max(worth, 0)
                total = held if total is None else total + held
        if total is None:
            return 0
        return 100 * (np.clip(total, _SMALLEST, largest) - _SMALLEST) // (largest - _SMALLEST)

    def object_changed(self, old: Node | None, new: Node | None) -> None:
        if old and new and old.status.images == new.status.images:
            return
        if old:
            for name in _sizes(old):
                holders = self._images[name][1]
                holders.add(old.name, -1)
                if not holders:
                    del self._images[name]
        if new:
            for name, size in _sizes(new).items():
                if name not in self._images:
                    self._images[name] = size, NodeCounter()
                self._images[name][1].add(new.name)


def _sizes(node: Node) -> dict[str, int]:
    return {name: each.size_bytes for each in reversed(node.status.images) for name in each.names}
