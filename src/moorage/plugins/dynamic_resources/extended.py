"""Extended resources, such as `nvidia.com/gpu`, that a DeviceClass serves.

A pod asks for them in its containers' limits. On a node that has no device plugin for the resource,
the scheduler makes a claim for the pod, and tells kubelet which container gets which devices.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import xxhash

from moorage.objects.meta import ObjectMeta, OwnerReference
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.quantity import parse_amount
from moorage.objects.resource_claims import (
    EXTENDED_CLAIM,
    DeviceClaim,
    DeviceClass,
    DeviceRequest,
    ResourceClaim,
    ResourceClaimSpec,
    SubRequest,
)

FROM_DEVICES = "moorage.dev/from-devices"
"""On a node as the engine has it: its name, then the resources that its devices stand for."""


class Use(NamedTuple):
    """A container's use of one request of its pod's claim."""

    container: str
    resource: str
    request: str


def from_devices(node: Node) -> list[str]:
    name, *resources = node.annotations.get(FROM_DEVICES, "").split(" ")
    # A what-if's copy of a node has none of its devices, and so stands for one with a plugin.
    return resources if name == node.name else []


def claim_name(pod: Pod) -> str:
    """The same at each attempt, so that a write whose answer was lost leaves no second claim."""
    stem = pod.name[:220].rstrip(".-")
    return f"{stem}-extended-resources-{xxhash.xxh32_hexdigest(pod.uid.encode())}"


def claim_uid(pod: Pod) -> str:
    """Stands for the claim in a grant, which is older than the claim itself."""
    return f"extended-{pod.uid}"


def totals_claim(pod: Pod, classes: Mapping[str, DeviceClass]) -> ResourceClaim:
    """Fits wherever `claim_for` does, and is equal for pods of one size."""
    requests = (_request(name, class_, pod.requests[name]) for name, class_ in classes.items())
    return ResourceClaim(ObjectMeta("for its limits"), _spec(list(requests)))


def claim_for(pod: Pod, classes: Mapping[str, DeviceClass]) -> ResourceClaim:
    """`classes` is by resource. Requests have the names that kube-scheduler gives them."""
    requests: list[DeviceRequest] = []
    for resource, class_ in classes.items():
        counts = _share_out(pod, resource)[0]
        requests += [_request(name, class_, count) for name, count in counts.items()]
    meta = ObjectMeta(
        claim_name(pod),
        pod.namespace,
        uid=claim_uid(pod),
        annotations={EXTENDED_CLAIM: "true"},
        owner_references=(OwnerReference("v1", "Pod", pod.name, pod.uid, True),),
    )
    return ResourceClaim(meta, _spec(sorted(requests, key=lambda each: each.name)))


def uses_of(pod: Pod, claim: ResourceClaim) -> list[Use]:
    names = {each.name for each in claim.spec.devices.requests}
    resources = sorted(name for name in pod.requests if "/" in name)
    return [use for name in resources for use in _share_out(pod, name)[1] if use.request in names]


class _Asker(NamedTuple):
    container: str
    request: str
    amount: int
    stays: bool


def _askers(pod: Pod, resource: str) -> Iterator[_Asker]:
    inits = pod.spec.init_containers
    for index, container in enumerate(inits + pod.spec.containers):
        requests = container.resources.requests
        if amount := parse_amount(resource, requests.get(resource, 0)):
            request = f"container-{index}-request-{sorted(requests).index(resource)}"
            stays = index >= len(inits) or container.is_sidecar
            yield _Asker(container.name, request, amount, stays)


def _share_out(pod: Pod, resource: str) -> tuple[dict[str, int], list[Use]]:
    """An init container borrows from those that start after it. One more request has the rest."""
    askers = list(_askers(pod, resource))
    counts = {each.request: each.amount for each in askers if each.stays}
    uses = [Use(each.container, resource, each.request) for each in askers if each.stays]
    short: dict[_Asker, int] = {}
    for index, asker in enumerate(askers):
        if asker.stays:
            continue
        missing = asker.amount
        for lender in askers[index:]:
            if lender.stays and missing > 0:
                uses.append(Use(asker.container, resource, lender.request))
                missing -= lender.amount
        if missing > 0:
            short[asker] = missing
    if short:
        shortest = max(short, key=short.__getitem__)
        counts[shortest.request] = short[shortest]
        uses += [Use(each.container, resource, shortest.request) for each in short]
    return counts, uses


def _request(name: str, class_: DeviceClass, count: int) -> DeviceRequest:
    return DeviceRequest(name, SubRequest(device_class_name=class_.name, count=count))


def _spec(requests: list[DeviceRequest]) -> ResourceClaimSpec:
    return ResourceClaimSpec(DeviceClaim(tuple(requests)))
