from typing import Any

import numpy as np

from moorage.cluster.counter import NodeCounter
from moorage.cluster.nodes import Nodes
from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects.pod import Pod

_ANY_ADDRESS = "0.0.0.0"


class NodePorts(PodPlugin):
    """Keeps two pods from claiming one host port."""

    reads = Reads(pod=["host_ports"], node=["pods"], node_local=True)

    def __init__(self, **args: Any) -> None:
        self._users: dict[tuple[str, int], dict[str, NodeCounter]] = {}

    def applies_to(self, pod: Pod) -> bool:
        return bool(pod.host_ports)

    def filter(self, pod: Pod, nodes: Nodes) -> Reject:
        taken = np.zeros(len(nodes), bool)
        for protocol, port, address in pod.host_ports:
            for other, users in self._users.get((protocol, port), {}).items():
                if address == other or _ANY_ADDRESS in (address, other):
                    taken |= nodes.counts(users) > 0
        reason = "node(s) didn't have free ports for the requested pod ports"
        return Reject(taken, reason, evictable=True)

    def pod_added(self, pod: Pod, node: str) -> None:
        for protocol, port, address in pod.host_ports:
            by_address = self._users.setdefault((protocol, port), {})
            by_address.setdefault(address, NodeCounter()).add(node)

    def pod_removed(self, pod: Pod, node: str) -> None:
        for protocol, port, address in pod.host_ports:
            by_address = self._users[protocol, port]
            by_address[address].add(node, -1)
            if not by_address[address]:
                del by_address[address]
                if not by_address:
                    del self._users[protocol, port]
