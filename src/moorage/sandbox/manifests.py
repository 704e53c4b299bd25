"""Put manifests of any kind on a sandbox, with the status that no kubelet or controller sets."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from moorage.kube.client import Client, Manifest, Patch
from moorage.kube.errors import Conflict, Forbidden, NotFound
from moorage.objects.paths import group_path

T = TypeVar("T")

_SETTLE_SECONDS = 5.0
_SERVER_OWNED = ("uid", "resourceVersion", "creationTimestamp", "deletionTimestamp", "generation")


class Resource(msgspec.Struct, frozen=True):
    """An entry of the API server's discovery."""

    name: str
    kind: str
    namespaced: bool
    verbs: frozenset[str]


class _Discovery(msgspec.Struct):
    resources: list[Resource]


async def concurrently(
    act: Callable[[T], Awaitable[object]], items: Iterable[T], *, width: int = 16
) -> None:
    """Await `act` on each item, `width` at a time. The first failure cancels the rest."""
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await act(item)

    workers = [asyncio.ensure_future(work()) for _ in range(width)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()


class Manifests:
    """Finds where the server keeps each kind, and writes objects there."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._resources: dict[tuple[str, str], Resource] = {}

    async def resources(self, api_version: str) -> list[Resource]:
        data = await self._client.request("GET", group_path(api_version))
        found = msgspec.json.decode(data, type=_Discovery).resources
        return [resource for resource in found if "/" not in resource.name]

    async def collection_path(self, manifest: Mapping[str, Any]) -> str:
        resource = await self._resource(manifest["apiVersion"], manifest["kind"])
        path = group_path(manifest["apiVersion"])
        if resource.namespaced:
            path += f"/namespaces/{quote(manifest['metadata'].get('namespace') or 'default')}"
        return f"{path}/{resource.name}"

    async def path(self, manifest: Mapping[str, Any]) -> str:
        return f"{await self.collection_path(manifest)}/{quote(manifest['metadata']['name'])}"

    async def apply(self, manifest: Mapping[str, Any]) -> Manifest:
        """Create the object, or merge into its namesake, and return what the server then holds.

        A `status` is written too, and an object with a `deletionTimestamp` is left terminating.
        """
        metadata = {k: v for k, v in manifest["metadata"].items() if k not in _SERVER_OWNED}
        body = {**manifest, "metadata": metadata}
        try:
            stored = await self._create(body)
        except Conflict:
            stored = await self._send("PATCH", await self.path(body), body)
        path = await self.path(stored)
        status = manifest.get("status") or {}
        if any(stored.get("status", {}).get(field) != value for field, value in status.items()):
            stored = await self._send("PATCH", f"{path}/status", {"status": status})
        if manifest["metadata"].get("deletionTimestamp"):
            stored = await self._send("DELETE", path, None)
        return stored

    async def _create(self, body: Manifest) -> Manifest:
        """Waits a little, since admission learns of a new PriorityClass through a cache."""
        path = await self.collection_path(body)
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            try:
                return await self._send("POST", path, body)
            except Forbidden as error:
                if "no PriorityClass" not in str(error) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.05)

    async def _send(self, method: str, path: str, body: object) -> Manifest:
        content_type = Patch.MERGE.value if method == "PATCH" else "application/json"
        answer = await self._client.request(method, path, body, content_type=content_type)
        return msgspec.json.decode(answer, type=Manifest)

    async def _resource(self, api_version: str, kind: str) -> Resource:
        """Waits a little, since a custom resource is served only soon after it is defined."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (api_version, kind) not in self._resources:
            if time.monotonic() > deadline:
                raise NotFound(404, f"the server has no kind {kind} in {api_version}")
            with contextlib.suppress(NotFound):
                for resource in await self.resources(api_version):
                    self._resources[api_version, resource.kind] = resource
            if (api_version, kind) not in self._resources:
                await asyncio.sleep(0.05)
        return self._resources[api_version, kind]
