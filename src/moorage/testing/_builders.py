"""Nodes, pods and endpoints in one line each."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import msgspec

from moorage.objects.node import HOSTNAME, Node, NodeSpec, NodeStatus
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodSpec
from moorage.objects.quantity import Quantity
from moorage.plugins.gpu_packing.plugin import GPU
from moorage.routing.endpoint import Endpoint


def node(
    name: str,
    *,
    cpu: Quantity = 8,
    memory: Quantity = "32Gi",
    gpu: int = 0,
    resources: Mapping[str, Quantity] | None = None,
    labels: Mapping[str, str] | None = None,
    annotations: Mapping[str, str] | None = None,
    spec: Mapping[str, Any] | None = None,
    status: Mapping[str, Any] | None = None,
) -> Node:
    """`resources` adds to what it has. `spec` and `status` are spelt as in a manifest."""
    amounts = {"pods": 110, **_amounts(cpu, memory, gpu, resources)}
    labels = {HOSTNAME: name, **(labels or {})}
    manifest = {
        "metadata": {"name": name, "labels": labels, "annotations": annotations or {}},
        "spec": _known(spec, NodeSpec),
        "status": {"capacity": amounts, "allocatable": amounts, **_known(status, NodeStatus)},
    }
    built = msgspec.convert(manifest, Node)
    built.allocatable  # noqa: B018 - raises for a malformed quantity
    return built


def pod(
    name: str,
    *,
    cpu: Quantity = 1,
    memory: Quantity = "1Gi",
    gpu: int = 0,
    resources: Mapping[str, Quantity] | None = None,
    labels: Mapping[str, str] | None = None,
    annotations: Mapping[str, str] | None = None,
    namespace: str = "default",
    priority: int = 0,
    on: str = "",
    spec: Mapping[str, Any] | None = None,
) -> Pod:
    """Pending, or running `on` a node. `spec` takes fields as a manifest spells them."""
    container = {"name": "main", "resources": {"requests": _amounts(cpu, memory, gpu, resources)}}
    metadata = {"name": name, "namespace": namespace, "uid": f"{namespace}/{name}"}
    manifest = {
        "metadata": {**metadata, "labels": labels or {}, "annotations": annotations or {}},
        "spec": {
            "containers": [container],
            "nodeName": on,
            "priority": priority,
        }
        | _known(spec, PodSpec),
        "status": {"phase": "Running" if on else "Pending"},
    }
    built = msgspec.convert(manifest, Pod)
    built.size  # noqa: B018 - raises for a malformed quantity
    return built


def endpoint(name: str, *, labels: Mapping[str, str] | None = None, **readings: Any) -> Endpoint:
    """A model server. `readings` are attributes of `Endpoint`, such as `waiting` or `kv_usage`."""
    built = Endpoint(name, f"{name}:8000", labels=labels)
    for attribute, value in readings.items():
        if attribute not in vars(built):
            raise TypeError(f"an endpoint has no {attribute!r}; it has {', '.join(vars(built))}")
        setattr(built, attribute, value)
    return built


def _known(fields: Mapping[str, Any] | None, part: type[msgspec.Struct]) -> dict[str, Any]:
    """Decoding drops other fields, which would leave a test testing something else."""
    known = part.__struct_encode_fields__
    for name in fields or ():
        if name not in known:
            close = get_close_matches(name, known, 1, 0.8)
            fix = f"it is spelt {close[0]}" if close else f"there are {', '.join(known)}"
            raise TypeError(f"plugins see no {name!r} in a {part.__name__}; {fix}")
    return dict(fields or {})


def _amounts(
    cpu: Quantity, memory: Quantity, gpu: int, others: Mapping[str, Quantity] | None
) -> dict[str, Quantity]:
    return {"cpu": cpu, "memory": memory, **({GPU: gpu} if gpu else {}), **(others or {})}
