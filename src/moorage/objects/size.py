"""How much of each resource a pod requests, computed as kube-scheduler does."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType

import msgspec

from moorage.objects.container import Container, Nanos, add_to, exact, peak, raise_to
from moorage.objects.pod_parts import PodSpec, PodStatus
from moorage.objects.quantity import MAX_REQUEST, NANO, ResourceList, to_amount

# What scoring assumes of a container that does not say, so that such pods still spread out.
_NON_ZERO_DEFAULTS = {"cpu": NANO // 10, "memory": 200 * 2**20 * NANO}
_MAX_REMEMBERED = 16384
_WHOLE_POD = "/"  # which names no container
_NO_ACCELERATOR = re.compile(
    r"rdma|sriov|infiniband|cpu|(mem|memory|cores?)\b|\b(efa|eni|nic|net|fuse|kvm|tun)\b"
)


@dataclass(frozen=True, slots=True, eq=False)
class Size:
    """Amounts are millicores of cpu, and whole units of everything else.

    Pods with the same resources usually share one Size.
    """

    requests: Mapping[str, int]
    """Only resources that nodes can have, and only amounts above zero."""
    non_zero: tuple[int, int]
    """The cpu and memory that scoring counts for this pod once it is on a node."""
    scored: Mapping[str, int]
    """What NodeResourcesFit scores it by while placing it, which overlooks pod-level resources."""
    key: bytes
    """Equal for equal sizes."""


def is_tracked(resource: str) -> bool:
    return (
        resource in ("cpu", "memory", "ephemeral-storage")
        or resource.startswith(("hugepages-", "attachable-volumes-"))
        or "/" in resource
    )


def is_extended(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource


@lru_cache(maxsize=1024)
def accelerator_unit(resource: str) -> float:
    """How much of an accelerator one of this resource is; 0 for CPUs, memory, NICs and the like."""
    name = resource.partition("@")[0].lower()
    if not is_extended(resource) or _NO_ACCELERATOR.search(name):
        return 0.0
    return 0.001 if "milli" in name else 1.0


def accelerators(requests: Mapping[str, float]) -> float:
    return sum(accelerator_unit(name) * amount for name, amount in requests.items())


_remembered: dict[bytes, Size] = {}
_encode = msgspec.msgpack.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def size_of(spec: PodSpec, status: PodStatus) -> Size:
    resized = _resized(status) if status.container_statuses else None
    if spec.resources and spec.resources.requests and status.resources:
        granted = status.resources.requests, status.allocated_resources or {}
        resized = {**(resized or {}), _WHOLE_POD: granted}
    infeasible = bool(resized) and any(
        each.type == "PodResizePending" and each.reason == "Infeasible"
        for each in status.conditions
    )
    by_name = [each.name for each in spec.containers + spec.init_containers] if resized else None
    inputs = (
        [each.resources.requests for each in spec.containers],
        spec.init_containers
        and [(each.resources.requests, each.restart_policy) for each in spec.init_containers],
        spec.resources,
        spec.overhead,
        resized,
        by_name,
        infeasible,
    )
    try:
        key = _encode(inputs)
    except OverflowError:  # a number of more than 64 bits, written without quotes
        key = _encode_sorted(inputs)
    size = _remembered.get(key)
    if size is None:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        try:
            size = _compute(spec, resized or {}, infeasible)
        except ValueError:  # the server checks the quantities of a spec, but not those of a status
            size = _compute(spec, {}, False)
        _remembered[key] = size
    return size


_Resized = dict[str, tuple[Mapping[str, str | int | float], ...]]


def _resized(status: PodStatus) -> _Resized:
    """By container name, what the kubelet reports having granted."""
    return {
        each.name: (each.resources.requests, each.allocated_resources)
        for each in status.container_statuses + status.init_container_statuses
        if each.resources is not None
    }


def _compute(spec: PodSpec, resized: _Resized, infeasible: bool) -> Size:
    def held(name: str, wanted: ResourceList) -> Nanos:
        """A resize frees nothing until kubelet has made it."""
        granted = resized.get(name, ())
        amounts = {} if granted and infeasible else exact(wanted)
        for resources in granted:
            raise_to(amounts, exact(resources))
        return amounts

    def request(container: Container, defaults: Nanos) -> Nanos:
        return defaults | held(container.name, container.resources.requests)

    def total(defaults: Nanos, pod_level: Nanos) -> dict[str, int]:
        amounts = peak(
            (request(each, defaults) for each in spec.containers),
            ((request(each, defaults), each.is_sidecar) for each in spec.init_containers),
        )
        amounts.update(pod_level)
        add_to(amounts, exact(spec.overhead or {}))
        return {name: min(to_amount(name, n), MAX_REQUEST) for name, n in amounts.items()}

    whole = held(_WHOLE_POD, spec.resources.requests if spec.resources else {})
    pod_level = {
        name: nanos
        for name, nanos in whole.items()
        if name in ("cpu", "memory") or name.startswith("hugepages-")
    }
    real = total({}, pod_level)
    incoming = placed = total(_NON_ZERO_DEFAULTS, {})
    if pod_level:
        placed = total(
            {name: n for name, n in _NON_ZERO_DEFAULTS.items() if name not in real}, pod_level
        )
    requests = {name: n for name, n in real.items() if n > 0 and is_tracked(name)}
    non_zero = placed.get("cpu", 0), placed.get("memory", 0)
    scored = {name: n for name, n in incoming.items() if n > 0 and is_tracked(name)}
    key = _encode_sorted((requests, non_zero, scored))
    return Size(MappingProxyType(requests), non_zero, MappingProxyType(scored), key)
