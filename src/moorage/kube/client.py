"""Requests to the API server."""

import asyncio
import random
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from enum import StrEnum
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
from yarl import URL

from moorage.kube.credentials import Credentials, Identity
from moorage.kube.decoding import Page, Undecodable, decoder, parse
from moorage.kube.errors import KubeError, TransportError, api_error
from moorage.kube.pacing import RateLimit
from moorage.lifetime import Lifetime
from moorage.objects.meta import Object

T = TypeVar("T", bound=Object)
Manifest = dict[str, Any]

JSON = "application/json"
TIMEOUT_SECONDS = 30.0
PAGE_SIZE = 500
_RETRIES = 10
_LONGEST_RETRY_AFTER_SECONDS = 60.0
_LONGEST_LINE_BYTES = 64 << 20


class Patch(StrEnum):
    MERGE = "application/merge-patch+json"
    STRATEGIC = "application/strategic-merge-patch+json"
    JSON = "application/json-patch+json"


def path_of(kind: type[Object], namespace: str = "", name: str = "", subresource: str = "") -> str:
    path = f"/apis/{kind.API_VERSION}" if "/" in kind.API_VERSION else f"/api/{kind.API_VERSION}"
    if namespace and kind.NAMESPACED:
        path += f"/namespaces/{quote(namespace, safe='')}"
    return "/".join(filter(None, (path, kind.PLURAL, quote(name, safe=":"), subresource)))


class Client:
    """Every method raises a `KubeError` if it fails. Make one with `connect`.

    A 429, or a 5xx to a read that names a delay, is retried after that delay, and a 401 once with
    renewed credentials. Nothing else is retried, since only the caller knows whether that is safe.
    """

    def __init__(
        self, session: aiohttp.ClientSession, credentials: Credentials, limit: RateLimit | None
    ) -> None:
        self.credentials = credentials
        self.before_write: Callable[[], None] | None = None
        """Called just before each write is sent, retries included. It raises to forbid it."""
        self.on_answer: Callable[[str, int], None] | None = None
        """Told the method and status of each request; 0 if there was no answer."""
        self._session = session
        self._limit = limit

    async def get(self, kind: type[T], name: str, namespace: str = "") -> T:
        found = decoder(kind).object(await self.request("GET", path_of(kind, namespace, name)))
        if isinstance(found, Undecodable):
            raise KubeError(f"{kind.KIND} {found.key} cannot be read: {found.problem}")
        return found

    async def get_manifest(self, kind: type[Object], name: str, namespace: str = "") -> Manifest:
        """The whole object, as `update` needs it."""
        return parse(await self.request("GET", path_of(kind, namespace, name)), Manifest)

    async def pages(
        self, kind: type[T], namespace: str = "", *, fields: str = "", labels: str = ""
    ) -> AsyncIterator[Page[T]]:
        """One consistent, current list. `fields` and `labels` are selectors."""
        params = {"limit": str(PAGE_SIZE), "fieldSelector": fields, "labelSelector": labels}
        while True:
            data = await self.request("GET", path_of(kind, namespace), params=params, timeout=70)
            page = decoder(kind).page(data)
            yield page
            if not page.next_page:
                return
            params["continue"] = page.next_page

    async def list(
        self, kind: type[T], namespace: str = "", *, fields: str = "", labels: str = ""
    ) -> list[T]:
        """The objects that can be decoded. `pages` tells of the others."""
        pages = self.pages(kind, namespace, fields=fields, labels=labels)
        return [item async for page in pages for item in page.items]

    async def create(self, kind: type[Object], manifest: Mapping[str, Any]) -> Manifest:
        path = path_of(kind, manifest.get("metadata", {}).get("namespace", ""))
        body = {"apiVersion": kind.API_VERSION, "kind": kind.KIND, **manifest}
        return parse(await self.request("POST", path, body), Manifest)

    async def update(
        self, kind: type[Object], manifest: Mapping[str, Any], *, subresource: str = ""
    ) -> Manifest:
        meta = manifest["metadata"]
        path = path_of(kind, meta.get("namespace", ""), meta["name"], subresource)
        body = {"apiVersion": kind.API_VERSION, "kind": kind.KIND, **manifest}
        return parse(await self.request("PUT", path, body), Manifest)

    async def patch(
        self,
        kind: type[Object],
        name: str,
        namespace: str,
        patch: Any,
        *,
        subresource: str = "",
        how: Patch = Patch.MERGE,
    ) -> Manifest:
        path = path_of(kind, namespace, name, subresource)
        return parse(await self.request("PATCH", path, patch, content_type=how.value), Manifest)

    async def delete(
        self,
        kind: type[Object],
        name: str,
        namespace: str = "",
        *,
        uid: str = "",
        grace_seconds: int | None = None,
    ) -> None:
        """Given `uid`, a namesake is spared and `Conflict` is raised."""
        options: Manifest = {"preconditions": {"uid": uid}} if uid else {}
        if grace_seconds is not None:
            options["gracePeriodSeconds"] = grace_seconds
        await self.request("DELETE", path_of(kind, namespace, name), options)

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        params: Mapping[str, str] | None = None,
        content_type: str = JSON,
        timeout: float = TIMEOUT_SECONDS,
    ) -> bytes:
        """Send `body`, as JSON unless it is bytes, and return the body of a successful answer."""
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        target = _target(path, params)
        renewed = False
        for retries_left in range(_RETRIES, -1, -1):
            if self._limit is not None:
                await self._limit.wait()
            identity = await self.credentials.identity()
            if method != "GET" and self.before_write is not None:
                self.before_write()
            status = 0
            try:
                async with self._send(method, target, identity, data, content_type, timeout) as got:
                    answer = await got.read()
                    status, retry_after = got.status, got.headers.get("Retry-After", "")
            except (aiohttp.ClientError, OSError) as error:
                raise self._unreachable(error, timeout) from None
            finally:
                if self.on_answer is not None:
                    self.on_answer(method, status)
            if 200 <= status < 300:
                return answer
            if status == 401 and not renewed:
                renewed = True
                self.credentials.refused(identity)
            elif retries_left and (
                status == 429 or (status >= 500 and retry_after and method == "GET")
            ):
                await asyncio.sleep(_delay(retry_after))
            else:
                break
        raise api_error(status, answer)

    async def stream(
        self,
        path: str,
        params: Mapping[str, str],
        on_line: Callable[[bytes], None],
        *,
        timeout: float,
    ) -> None:
        """Pass on each whole line of a long answer until it ends."""
        identity = await self.credentials.identity()
        try:
            async with self._send(
                "GET", _target(path, params), identity, None, JSON, timeout
            ) as got:
                if got.status == 401:
                    self.credentials.refused(identity)
                if got.status != 200:
                    raise api_error(got.status, await got.read())
                partial = bytearray()
                async for chunk in got.content.iter_any():
                    *lines, rest = chunk.split(b"\n")
                    if lines and partial:
                        lines[0] = bytes(partial) + lines[0]
                        partial.clear()
                    partial += rest
                    if len(partial) > _LONGEST_LINE_BYTES:
                        raise TransportError("a watch sent a line that does not end")
                    for line in lines:
                        if line:
                            on_line(line)
        except (aiohttp.ClientError, OSError) as error:
            raise self._unreachable(error, timeout) from None

    def _send(
        self,
        method: str,
        target: str,
        identity: Identity,
        data: bytes | None,
        content_type: str,
        timeout: float,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        cluster = self.credentials.cluster
        secure = self.credentials.server.startswith("https")
        return self._session.request(
            method,
            URL(self.credentials.server + target, encoded=True),
            data=data,
            headers=(*identity.headers, ("Content-Type", content_type)),
            ssl=identity.tls,
            server_hostname=(cluster.tls_server_name or None) if secure else None,
            proxy=cluster.proxy_url or None,
            timeout=aiohttp.ClientTimeout(total=timeout),
            allow_redirects=False,
        )

    def _unreachable(self, error: Exception, timeout: float) -> TransportError:
        why = str(error) or (
            f"timed out after {timeout:g} s" if isinstance(error, TimeoutError) else repr(error)
        )
        return TransportError(f"no answer from {self.credentials.server}: {why}")


async def connect(
    lifetime: Lifetime,
    credentials: Credentials,
    *,
    qps: float = 0,
    burst: int = 0,
    user_agent: str = "moorage",
) -> Client:
    """A client with its own connections, closed with `lifetime`. No rate limit unless `qps` > 0."""
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=_probed_socket),
        headers={"Accept": JSON, "User-Agent": user_agent},
        skip_auto_headers=["Accept-Encoding"],  # gzip costs both ends more than it saves
        cookie_jar=aiohttp.DummyCookieJar(),
    )
    lifetime.defer("API client", session.close)
    return Client(session, credentials, RateLimit(qps, burst) if qps > 0 else None)


def _probed_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A watch on a dead connection is merely silent, so have the kernel probe it."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


def _target(path: str, params: Mapping[str, str] | None) -> str:
    query = urlencode({key: value for key, value in params.items() if value}) if params else ""
    return f"{path}?{query}" if query else path


def _delay(retry_after: str) -> float:
    seconds = int(retry_after) if retry_after.isdecimal() and len(retry_after) < 10 else 1
    return min(max(seconds, 0.1), _LONGEST_RETRY_AFTER_SECONDS) * random.uniform(1.0, 1.25)
