"""Making the claim for a pod's extended resources, and removing such claims that no pod uses."""

from typing import Any

import msgspec

from moorage.framework.requests import (
    CONFLICT,
    NOT_FOUND,
    Outdated,
    patch,
    read_if_there,
    status_code,
)
from moorage.framework.view import Api
from moorage.objects.errors import MoorageError
from moorage.objects.meta import ObjectMeta
from moorage.objects.paths import object_path, path_of
from moorage.objects.pod import Pod
from moorage.objects.resource_claims import FINALIZER, ResourceClaim
from moorage.plugins._claims import controls
from moorage.plugins.dynamic_resources.extended import claim_name, uses_of
from moorage.plugins.dynamic_resources.inventory import Grant


async def create(api: Api, pod: Pod, grant: Grant) -> None:
    grant.sent = True
    try:
        claim = await _post(api, grant.claim)
    except Exception as error:
        if status_code(error) != CONFLICT:
            raise
        await _remove_own(api, pod)
        claim = await _post(api, grant.claim)
    reservation = [{"resource": "pods", "name": pod.name, "uid": pod.uid}]
    allocation = msgspec.to_builtins(grant.allocation)
    await patch(api, claim, status={"allocation": allocation, "reservedFor": reservation})
    mappings = [
        {"containerName": container, "resourceName": resource, "requestName": request}
        for container, resource, request in uses_of(pod, grant.claim)
    ]
    status = {"resourceClaimName": claim.name, "requestMappings": mappings}
    if not await _tell_kubelet(api, pod, status):
        raise Outdated("the API server has the feature gate DRAExtendedResource off")


async def take_back(api: Api, pod: Pod) -> None:
    """kubelet would not start a pod whose status names a claim that is gone."""
    if (now := await read_if_there(api, pod)) is not None:
        if now.spec.node_name:
            return
        if now.status.extended_resource_claim_status:
            await _tell_kubelet(api, pod, None)
    await _remove_own(api, pod)


async def remove_leftover(api: Api, claim: ResourceClaim, pod: Pod) -> None:
    """Decisions took its devices for free, because its own pod is on no node. Make that true."""
    user = claim.status.reserved_for[0]
    owner = await read_if_there(api, Pod(ObjectMeta(user.name, claim.namespace, user.uid)))
    # Another scheduler names its claims otherwise, and may be about to bind the pod.
    if owner is not None and not owner.finished:
        ours = claim.name == claim_name(owner) or owner.uid == pod.uid
        if owner.spec.node_name or not ours:
            raise Outdated(f"its devices went to the claim {claim.key}")
    now = await read_if_there(api, claim)
    if now is not None and now.made_for == claim.made_for:
        await _remove(api, now)


async def _post(api: Api, claim: ResourceClaim) -> ResourceClaim:
    body = {"apiVersion": claim.API_VERSION, "kind": claim.KIND} | msgspec.to_builtins(claim)
    del body["metadata"]["uid"]
    body["metadata"]["finalizers"] = [FINALIZER]
    stored = await api.request("POST", path_of(ResourceClaim, claim.namespace), body)
    return msgspec.convert(stored, ResourceClaim)


async def _tell_kubelet(api: Api, pod: Pod, status: dict[str, Any] | None) -> bool:
    body = {"metadata": {"uid": pod.uid}, "status": {"extendedResourceClaimStatus": status}}
    path = f"{object_path(pod)}/status"
    stored = await api.request("PATCH", path, body, content_type="application/merge-patch+json")
    return "extendedResourceClaimStatus" in stored["status"]


async def _remove_own(api: Api, pod: Pod) -> None:
    claim = await read_if_there(api, ResourceClaim(ObjectMeta(claim_name(pod), pod.namespace)))
    if claim is None:
        return
    if not controls(pod, claim):
        raise MoorageError(f"ResourceClaim {claim.key} was not created for pod {pod.key}")
    await _remove(api, claim)


async def _remove(api: Api, claim: ResourceClaim) -> None:
    try:
        await patch(api, claim, metadata={"$deleteFromPrimitiveList/finalizers": [FINALIZER]})
        await api.request("DELETE", object_path(claim), {"preconditions": {"uid": claim.uid}})
    except Exception as error:
        if status_code(error) != NOT_FOUND:
            raise
