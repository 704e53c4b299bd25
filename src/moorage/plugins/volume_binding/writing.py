"""Telling the PV controller and provisioners what was chosen, and waiting for them.

Every decision here rests on a fresh read and every write names the version that was read, so a
watch that lags can cost an attempt but can never give one volume to two claims.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from moorage.framework.requests import CONFLICT, patch, read, status_code
from moorage.framework.view import Api, ClusterView
from moorage.objects.errors import MoorageError
from moorage.objects.meta import ObjectMeta
from moorage.objects.node import Node
from moorage.objects.storage import SELECTED_NODE, PersistentVolume, PersistentVolumeClaim
from moorage.plugins.volume_binding.stock import Choice

_BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"
# The watch on claims usually wakes us sooner. Thousands of pods may wait for a slow provisioner.
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 1.0, 15.0
_TRIES = 5


class Binder:
    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._waiting: dict[str, set[asyncio.Event]] = {}

    def claim_changed(self, claim: PersistentVolumeClaim) -> None:
        for event in self._waiting.get(claim.key, ()):
            event.set()

    async def bind(self, cluster: ClusterView, choices: Sequence[Choice], node: str) -> None:
        """Return once every claim is bound to a volume that `node` can reach."""
        assert cluster.api is not None
        # Existing volumes first: those writes are the likelier to be refused.
        for choice in sorted(choices, key=lambda each: each.volume is None):
            await _write(cluster.api, choice)
        try:
            async with asyncio.timeout(self._timeout_seconds):
                for choice in choices:
                    await self._wait(cluster, choice, node)
        except TimeoutError:
            raise MoorageError("binding volumes: context deadline exceeded") from None

    async def _wait(self, cluster: ClusterView, choice: Choice, node: str) -> None:
        changed, key = asyncio.Event(), choice.claim.key
        self._waiting.setdefault(key, set()).add(changed)
        pause = _FIRST_POLL_SECONDS
        try:
            while not await _is_done(cluster, choice, node):
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), pause)
                pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)
                changed.clear()
        finally:
            self._waiting[key].remove(changed)
            if not self._waiting[key]:
                del self._waiting[key]


async def _write(api: Api, choice: Choice) -> None:
    for tries_left in reversed(range(_TRIES)):
        try:
            if choice.volume is None:
                await _select_node(api, choice.claim, choice.node)
            else:
                await _take(api, choice.claim, choice.volume)
            return
        except Exception as error:
            if status_code(error) != CONFLICT or not tries_left:
                raise MoorageError(f"binding volumes: {error}") from error


async def _take(api: Api, claim: PersistentVolumeClaim, chosen: PersistentVolume) -> None:
    volume = await read(api, chosen)
    if volume.is_kept_for(claim):
        return
    if not (volume.available and volume.suits(claim)):
        raise MoorageError(f'persistentvolume "{volume.name}" is no longer available')
    reference = {
        "apiVersion": claim.API_VERSION,
        "kind": claim.KIND,
        "namespace": claim.namespace,
        "name": claim.name,
        "uid": claim.uid,
    }
    annotations = {_BOUND_BY_CONTROLLER: "yes"}
    await patch(api, volume, metadata={"annotations": annotations}, spec={"claimRef": reference})


async def _select_node(api: Api, claim: PersistentVolumeClaim, node: str) -> None:
    claim = await read(api, claim)
    # If another node was selected first, the volume that results may reach ours too.
    if not claim.spec.volume_name and SELECTED_NODE not in claim.annotations:
        await patch(api, claim, metadata={"annotations": {SELECTED_NODE: node}})


async def _is_done(cluster: ClusterView, choice: Choice, node_name: str) -> bool:
    api, node = cluster.api, cluster.get(Node, node_name)
    assert api is not None
    if node is None:
        raise MoorageError(f'binding volumes: node "{node_name}" not found')
    claim = await read(api, choice.claim)
    if claim.bound:
        volume = await read(api, PersistentVolume(ObjectMeta(claim.spec.volume_name)))
        if volume.node_selector and not volume.node_selector.matches(node.name, node.labels):
            raise MoorageError(
                f'binding volumes: pv "{volume.name}" node affinity '
                f'doesn\'t match node "{node.name}"'
            )
    elif choice.volume is None:
        if SELECTED_NODE not in claim.annotations and not claim.spec.volume_name:
            raise MoorageError(f'binding volumes: provisioning failed for PVC "{claim.name}"')
    elif not (await read(api, choice.volume)).is_kept_for(claim):
        raise MoorageError(f'binding volumes: ClaimRef got reset for pv "{choice.volume.name}"')
    return claim.bound
