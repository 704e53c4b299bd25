"""The cluster as guests see it."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable

from moorage.framework.view import ClusterView
from moorage.objects.node import Node
from moorage.plugins.wasm import protobuf

_MAX_REMEMBERED_NODES = 20_000


class GuestWorld:
    """Empty until `view` is there, which it is not while the first instance starts."""

    def __init__(self, view: Callable[[], ClusterView | None]) -> None:
        self._view = view
        self._encoded: dict[str, tuple[Node, bytes]] = {}
        self._list: bytes | None = None
        self._image_counts: Counter[str] | None = None
        self.waiting: dict[str, tuple[bytes, asyncio.Event]] = {}
        """By UID, the pods that the guest's `permit` holds, each with how to reject it."""

    def refresh(self) -> None:
        """What is worked out over all nodes lasts for one attempt."""
        self._list = self._image_counts = None
        if len(self._encoded) > _MAX_REMEMBERED_NODES:
            self._encoded.clear()

    def _nodes(self) -> list[Node]:
        return list(view.list(Node)) if (view := self._view()) else []

    def _find(self, name: str) -> Node | None:
        return view.get(Node, name) if (view := self._view()) else None

    def _encode(self, node: Node) -> bytes:
        known = self._encoded.get(node.name)
        if known is None or known[0] is not node:
            known = self._encoded[node.name] = node, protobuf.encode(node)
        return known[1]

    def node(self, name: str) -> bytes:
        return self._encode(node) if (node := self._find(name)) else b""

    def node_list(self) -> bytes:
        if self._list is None:
            self._list = protobuf.encode_list(map(self._encode, self._nodes()))
        return self._list

    def image_states(self, name: str) -> bytes:
        if (node := self._find(name)) is None:
            return b""
        if self._image_counts is None:
            self._image_counts = Counter(image for each in self._nodes() for image in _images(each))
        counts = self._image_counts
        states = {key: {"Size": n, "NumNodes": counts[key]} for key, n in _images(node).items()}
        return json.dumps(states).encode()

    def waiting_pod(self, uid: str) -> bytes:
        return self.waiting[uid][0] if uid in self.waiting else b""

    def reject_waiting_pod(self, uid: str) -> bool:
        if uid in self.waiting:
            self.waiting[uid][1].set()
        return uid in self.waiting


def _images(node: Node) -> dict[str, int]:
    return {name: image.size_bytes for image in node.status.images for name in image.names}
