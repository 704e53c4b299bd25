"""Whole objects for extenders, which may read fields that the engine does not keep."""

import asyncio
import time
from collections.abc import Sequence

import msgspec

from moorage.framework.extenders.protocol import CallFailed, Manifest
from moorage.framework.requests import NOT_FOUND, status_code
from moorage.framework.view import Api
from moorage.objects.errors import MoorageError
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.paths import object_path
from moorage.objects.pod import Pod

# The engine ignores changes to fields that it does not keep, such as a node's addresses.
_NODE_FRESH_SECONDS = 60.0
_READS_AT_ONCE = 16


def as_kept(obj: Object) -> Manifest:
    manifest: Manifest = msgspec.to_builtins(obj)
    return {"apiVersion": obj.API_VERSION, "kind": obj.KIND} | manifest


class Manifests:
    """Without an API server, as in `plan`, objects have the fields that the engine keeps."""

    def __init__(self, api: Api | None) -> None:
        self._api = api
        self._turn = asyncio.Semaphore(_READS_AT_ONCE)
        self._nodes: dict[str, tuple[Node, Manifest]] = {}
        self._nodes_expire = 0.0

    async def pods(self, pods: Sequence[Pod]) -> list[Manifest]:
        return await self._read_all(pods)

    async def nodes(self, nodes: Sequence[Node]) -> list[Manifest]:
        if (now := time.monotonic()) > self._nodes_expire:
            self._nodes, self._nodes_expire = {}, now + _NODE_FRESH_SECONDS
        known = self._nodes
        stale = [node for node in nodes if known.get(node.name, (None,))[0] is not node]
        for node, manifest in zip(stale, await self._read_all(stale), strict=True):
            known[node.name] = node, manifest
        return [known[node.name][1] for node in nodes]

    async def _read_all(self, objects: Sequence[Object]) -> list[Manifest]:
        if self._api is None:
            return [as_kept(each) for each in objects]
        try:
            async with asyncio.TaskGroup() as group:
                reads = [group.create_task(self._read(self._api, each)) for each in objects]
        except* CallFailed as failed:
            raise failed.exceptions[0] from None
        return [each.result() for each in reads]

    async def _read(self, api: Api, obj: Object) -> Manifest:
        try:
            async with self._turn:
                manifest: Manifest = await api.request("GET", object_path(obj))
        except MoorageError as error:
            if status_code(error) != NOT_FOUND:
                raise CallFailed(f"cannot read {obj.KIND} {obj.key}: {error}") from None
            return as_kept(obj)  # the engine will hear that it has gone
        manifest["metadata"].pop("managedFields", None)
        return manifest if manifest["metadata"]["uid"] == obj.uid else as_kept(obj)
