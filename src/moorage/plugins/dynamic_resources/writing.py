"""Writing allocations and reservations to claims, and taking them back.

The API server does not check that a device is given to one claim only; we must. So from the moment
an allocation is sent until the watch shows what became of it, its devices count as taken, even if
the pod that wanted them is gone.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import msgspec

from moorage.framework.requests import (
    CONFLICT,
    NOT_FOUND,
    Outdated,
    patch,
    read,
    read_if_there,
    status_code,
)
from moorage.framework.view import Api, ClusterView
from moorage.objects.errors import MoorageError
from moorage.objects.pod import Pod
from moorage.objects.resource_claims import FINALIZER, AllocationResult, ResourceClaim
from moorage.plugins.dynamic_resources.extended import claim_uid
from moorage.plugins.dynamic_resources.extended_writing import take_back
from moorage.plugins.dynamic_resources.inventory import Grant

log = logging.getLogger("moorage")

UNALLOCATED: dict[str, Any] = {"allocation": None, "reservedFor": None, "devices": None}
_PAUSES_SECONDS = (0.02, 0.1, 0.4, 1.0)


class _WatchBehind(MoorageError):
    code = CONFLICT


class Writer:
    """There is one for each API client, shared by all profiles and kept across reloads."""

    def __init__(self) -> None:
        self.unseen: dict[str, AllocationResult] = {}
        """By the claim's UID."""
        # Versions are opaque, so we keep the unbroken run of them that leads up to our write.
        self._earlier: dict[str, set[str]] = {}
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def claim_changed(self, old: ResourceClaim, new: ResourceClaim | None) -> None:
        earlier = self._earlier.get(old.uid)
        if earlier and (new is None or new.metadata.resource_version not in earlier):
            self._forget(old.uid)

    def _forget(self, uid: str) -> None:
        self.unseen.pop(uid, None)
        self._earlier.pop(uid, None)

    async def reserve(self, cluster: ClusterView, pod: Pod, grant: Grant) -> None:
        await self.in_turn(grant.claim.uid, lambda: self._reserve(cluster, pod, grant))

    async def release(self, api: Api, pod: Pod, grant: Grant) -> None:
        try:
            await self.in_turn(grant.claim.uid, lambda: _release(api, pod, grant))
        except Exception as error:
            if status_code(error) != NOT_FOUND and not isinstance(error, Outdated):
                log.warning("cannot release claim %s of %s: %s", grant.claim.key, pod.key, error)

    async def in_turn(self, uid: str, attempt: Callable[[], Awaitable[None]]) -> None:
        """A gang's members may share a claim, and a pod's release must precede its next try."""
        async with self._turns.setdefault(uid, asyncio.Lock()):
            for pause in _PAUSES_SECONDS:
                try:
                    return await attempt()
                except Exception as error:
                    if isinstance(error, Outdated) or _is_refusal(error):
                        raise
                await asyncio.sleep(pause)
            return await attempt()

    async def _reserve(self, cluster: ClusterView, pod: Pod, grant: Grant) -> None:
        assert cluster.api is not None
        grant.sent = True
        claim = await read(cluster.api, grant.claim)
        allocation = claim.status.allocation
        reservation = {"reservedFor": [{"resource": "pods", "name": pod.name, "uid": pod.uid}]}
        if claim.metadata.deletion_timestamp is not None:
            raise Outdated(f"claim {claim.key} got deleted in the meantime")
        if allocation is None and grant.is_ours:
            await self._allocate(cluster, claim, grant.allocation, reservation)
        elif allocation is None or _essence(allocation) != _essence(grant.allocation):
            raise Outdated(f"the allocation of claim {claim.key} changed in the meantime")
        elif not claim.is_reserved_for(pod.uid):
            await patch(cluster.api, claim, status=reservation)

    async def _allocate(
        self,
        cluster: ClusterView,
        claim: ResourceClaim,
        allocation: AllocationResult,
        reservation: dict[str, Any],
    ) -> None:
        assert cluster.api is not None
        sent_before = self.unseen.get(claim.uid)
        earlier = self._earlier.get(claim.uid, set())
        if claim.metadata.resource_version not in earlier:
            earlier = {claim.metadata.resource_version}
        claim = await patch(cluster.api, claim, metadata={"finalizers": [FINALIZER]})
        earlier.add(claim.metadata.resource_version)
        watched = cluster.get(ResourceClaim, claim.name, claim.namespace)
        if watched is None or watched.metadata.resource_version not in earlier:
            raise _WatchBehind(f"claim {claim.key} has changes that the watch has not shown yet")
        self.unseen[claim.uid], self._earlier[claim.uid] = allocation, earlier
        status = {"allocation": msgspec.to_builtins(allocation), **reservation}
        try:
            await patch(cluster.api, claim, status=status)
        except Exception as error:
            if _is_refusal(error) and sent_before is None:
                self._forget(claim.uid)
            raise


_WRITERS: WeakKeyDictionary[Api, Writer] = WeakKeyDictionary()


def writer_for(api: Api) -> Writer:
    return _WRITERS.get(api) or _WRITERS.setdefault(api, Writer())


def _is_refusal(error: Exception) -> bool:
    """Whether the request surely had no effect, and would have none if repeated."""
    return 400 <= status_code(error) < 500 and status_code(error) not in (CONFLICT, 408, 429)


def _essence(allocation: AllocationResult) -> object:
    return allocation.exclusive, allocation.node_selector


async def _release(api: Api, pod: Pod, grant: Grant) -> None:
    """Unlike kube-scheduler, also free the devices: a gang that failed must hold nothing."""
    if grant.claim.uid == claim_uid(pod):
        await take_back(api, pod)
        return
    if (now := await read_if_there(api, pod)) and now.spec.node_name:
        return
    claim = await read(api, grant.claim)
    if claim.is_reserved_for(pod.uid):
        last = grant.is_ours and len(claim.status.reserved_for) == 1
        without_pod = {"reservedFor": [{"$patch": "delete", "uid": pod.uid}]}
        claim = await patch(api, claim, status=UNALLOCATED if last else without_pod)
    if claim.status.allocation is None:
        # This changes the version, which also voids an allocation that is still on its way.
        await patch(api, claim, metadata={"$deleteFromPrimitiveList/finalizers": [FINALIZER]})
