"""Moorage: one scheduler for a shared Kubernetes cluster.

The names here and in `moorage.testing` are the public API. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moorage.cluster.counter import NodeCounter
    from moorage.cluster.nodes import NodeInfo, Nodes
    from moorage.framework.pod_plugin import Allocation, Amend, PodPlugin, Preempt, Reads, Reject
    from moorage.objects.meta import Object
    from moorage.objects.pod import Pod
    from moorage.routing.endpoint import Endpoint
    from moorage.routing.plugin import RequestPlugin
    from moorage.routing.request import Request, Response

# Imported on first use, so that `moorage --help` does not wait for NumPy.
_HOMES = {
    "Allocation": "framework.pod_plugin",
    "Amend": "framework.pod_plugin",
    "Endpoint": "routing.endpoint",
    "NodeCounter": "cluster.counter",
    "NodeInfo": "cluster.nodes",
    "Nodes": "cluster.nodes",
    "Object": "objects.meta",
    "Pod": "objects.pod",
    "PodPlugin": "framework.pod_plugin",
    "Preempt": "framework.pod_plugin",
    "Reads": "framework.pod_plugin",
    "Reject": "framework.pod_plugin",
    "Request": "routing.request",
    "RequestPlugin": "routing.plugin",
    "Response": "routing.request",
}
__all__ = [
    "Allocation",
    "Amend",
    "Endpoint",
    "NodeCounter",
    "NodeInfo",
    "Nodes",
    "Object",
    "Pod",
    "PodPlugin",
    "Preempt",
    "Reads",
    "Reject",
    "Request",
    "RequestPlugin",
    "Response",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moorage' has no attribute {name!r}")
    return getattr(import_module(f"moorage.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
