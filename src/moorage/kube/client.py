"""Requests to the API server."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec
from msgspec.structs import replace

from moorage.kube.connections import Answer, Pool
from moorage.kube.credentials import Credentials
from moorage.kube.decoding import Page, Undecodable, decoder, parse, peek_next_page, unzipped
from moorage.kube.errors import Gone, NotFound, NotSent, TransportError, Unreadable, api_error
from moorage.kube.pacing import RateLimit
from moorage.lifetime import Lifetime
from moorage.objects.meta import Object, Part
from moorage.objects.paths import group_path, path_of

T = TypeVar("T", bound=Object)
Manifest = dict[str, Any]

JSON = "application/json"
TIMEOUT_SECONDS = 30.0
# For each page the server counts all that remains, so small pages make a long list quadratic.
PAGE_SIZE = 2000
_RETRIES = 10
_VERSION_SECONDS = 10.0
_LONGEST_RETRY_AFTER_SECONDS = 60.0
_LONGEST_LINE_BYTES = 64 << 20
_encode = msgspec.json.Encoder().encode


class Patch(StrEnum):
    MERGE = "application/merge-patch+json"
    STRATEGIC = "application/strategic-merge-patch+json"
    JSON = "application/json-patch+json"


class _Resource(Part, frozen=True):
    name: str


class _Discovery(Part, frozen=True):
    resources: tuple[_Resource, ...] = ()


class Client:
    """Every method raises a `KubeError` if it fails. Make one with `connect`.

    A 429, or a 5xx to a read, is retried if it names a delay in Retry-After, and a 401 once with
    renewed credentials. Nothing else is retried, since only the caller knows whether that is safe.
    """

    def __init__(
        self, pool: Pool, credentials: Credentials, limit: RateLimit | None, user_agent: str
    ) -> None:
        self.credentials = credentials
        self.before_write: Callable[[], None] | None = None
        """Called at the instant before each write is sent, retries too. It raises to forbid it."""
        self.answers = Counter[tuple[str, int]]()
        """Requests by method and status, which is 0 where no answer came."""
        self._pool = pool
        self._limit = limit
        self._versions: dict[type[Object], tuple[str, float]] = {}
        url = urlsplit(credentials.server)
        self._prefix = url.path
        self._headers = f"Host: {url.netloc}\r\nUser-Agent: {user_agent}\r\nAccept: {JSON}\r\n"

    async def served_version(self, kind: type[Object]) -> str:
        """The best version in which the server has this kind, or "" if it has none of ours."""
        for version in (kind.API_VERSION, *kind.OTHER_VERSIONS):
            with suppress(NotFound):
                found = parse(await self.request("GET", group_path(version)), _Discovery)
                if any(resource.name == kind.PLURAL for resource in found.resources):
                    return version
        return ""

    async def path(
        self, kind: type[Object], namespace: str = "", name: str = "", subresource: str = ""
    ) -> str:
        """Where this server keeps it."""
        return path_of(kind, namespace, name, subresource, await self._version(kind))

    async def _version(self, kind: type[Object]) -> str:
        """Asks now and then, for a kind that has several."""
        version, until = self._versions.get(kind, ("", 0.0))
        if kind.OTHER_VERSIONS and time.monotonic() >= until:
            version = await self.served_version(kind)
            self._versions[kind] = version, time.monotonic() + _VERSION_SECONDS
        return version

    async def get(self, kind: type[T], name: str, namespace: str = "") -> T:
        path = await self.path(kind, namespace, name)
        found = decoder(kind).object(await self.request("GET", path))
        if not isinstance(found, Undecodable):
            return found
        if not found.usable:
            problem = f"{kind.KIND} {found.remains.key} cannot be read: {found.problem}"
            raise Unreadable(problem, found.remains)
        return found.remains

    async def get_manifest(self, kind: type[Object], name: str, namespace: str = "") -> Manifest:
        """The whole object, as `update` needs it."""
        return parse(await self.request("GET", await self.path(kind, namespace, name)), Manifest)

    async def pages(
        self,
        kind: type[T],
        namespace: str = "",
        *,
        fields: str = "",
        labels: str = "",
        whole: bool = False,
    ) -> AsyncIterator[Page[T]]:
        """One consistent, current list. `fields` and `labels` are selectors.

        Raises `Gone` if the list expires between pages. A `whole` one, of one page, cannot.
        """
        limit = "" if whole else str(PAGE_SIZE)
        params = {"limit": limit, "fieldSelector": fields, "labelSelector": labels}
        self._versions.pop(kind, None)  # the cluster may have been upgraded
        version = await self._version(kind)
        path = path_of(kind, namespace, version=version)

        def fetch(token: str) -> asyncio.Task[bytes]:
            query = params | {"continue": token}
            # A compressed page fits the socket's buffer, so the server does not wait for us.
            return asyncio.create_task(
                self.request("GET", path, params=query, timeout=70, compressed=True)
            )

        coming = fetch("")
        try:
            while True:
                data = await coming
                if token := peek_next_page(data):
                    coming = fetch(token)
                    await asyncio.sleep(0)  # the server works on the next page while we decode
                page = decoder(kind).page(data)
                if "api_version" in kind.__struct_fields__:  # which a list's items leave out
                    page.items[:] = [replace(each, api_version=version) for each in page.items]
                yield page
                if not page.next_page:
                    return
                if not token:
                    coming = fetch(page.next_page)
        finally:
            if not coming.cancel() and not coming.cancelled():
                coming.exception()  # or asyncio would log it as overlooked

    async def list(
        self, kind: type[T], namespace: str = "", *, fields: str = "", labels: str = ""
    ) -> list[T]:
        """The objects that can be used. `list_all` tells of the others."""
        return (await self.list_all(kind, namespace, fields=fields, labels=labels)).items

    async def list_all(
        self, kind: type[T], namespace: str = "", *, fields: str = "", labels: str = ""
    ) -> Page[T]:
        """A list as one page. Objects with only a damaged status count among its items."""
        read = partial(self.pages, kind, namespace, fields=fields, labels=labels)
        try:
            pages = [page async for page in read()]
        except Gone:
            pages = [page async for page in read(whole=True)]
        damaged = [bad for page in pages for bad in page.undecodable]
        items = [item for page in pages for item in page.items]
        items += [bad.remains for bad in damaged if bad.usable]
        return Page(items, [bad for bad in damaged if not bad.usable], "", "")

    async def create(self, kind: type[Object], manifest: Mapping[str, Any]) -> Manifest:
        path = await self.path(kind, manifest.get("metadata", {}).get("namespace", ""))
        body = {"apiVersion": kind.API_VERSION, "kind": kind.KIND, **manifest}
        return parse(await self.request("POST", path, body), Manifest)

    async def update(
        self, kind: type[Object], manifest: Mapping[str, Any], *, subresource: str = ""
    ) -> Manifest:
        meta = manifest["metadata"]
        path = await self.path(kind, meta.get("namespace", ""), meta["name"], subresource)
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
        path = await self.path(kind, namespace, name, subresource)
        return parse(await self.request("PATCH", path, patch, content_type=how.value), Manifest)

    async def apply(self, kind: type[Object], manifest: Mapping[str, Any], manager: str) -> None:
        """Server-side apply. Unlike a POST, it can be granted for one name alone."""
        meta = manifest["metadata"]
        await self.request(
            "PATCH",
            await self.path(kind, meta.get("namespace", ""), meta["name"]),
            {"apiVersion": kind.API_VERSION, "kind": kind.KIND, **manifest},
            params={"fieldManager": manager, "force": "true"},
            content_type="application/apply-patch+yaml",
        )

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
        await self.request("DELETE", await self.path(kind, namespace, name), options)

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        params: Mapping[str, str] | None = None,
        content_type: str = JSON,
        timeout: float = TIMEOUT_SECONDS,
        compressed: bool = False,
        check: Callable[[], None] | None = None,
    ) -> bytes:
        """Send `body`, as JSON unless it is bytes, and return the body of a successful answer.

        `check` is called after each wait for the rate limit or for a retry. It raises to give up.
        """
        data = body if isinstance(body, bytes) else b"" if body is None else encode(body)
        target = _target(path, params) if params else path
        headers = f"Content-Type: {content_type}\r\n" + "Accept-Encoding: gzip\r\n" * compressed
        renewed = False
        for retries_left in range(_RETRIES, -1, -1):
            if self._limit is not None:
                await self._limit.wait()
            if check is not None:
                check()
            status, answer, retry_after = await self._send(method, target, data, headers, timeout)
            if compressed:
                answer = unzipped(answer)
            if status < 300:
                return answer
            if status == 401 and not renewed:
                renewed = True
            elif (
                retries_left
                and retry_after
                and (status == 429 or (status >= 500 and method == "GET"))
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
        on_alive: Callable[[], None] = lambda: None,
    ) -> None:
        """Pass on each whole line of a long answer until it ends, or `on_line` raises.

        `on_alive` is called when the answer begins, and whenever more of it comes.
        """
        begun = bytearray()

        def on_data(data: bytes) -> None:
            on_alive()
            *lines, rest = data.split(b"\n")
            if lines and begun:
                lines[0] = bytes(begun) + lines[0]
                begun.clear()
            begun.extend(rest)
            for line in lines:
                if line:
                    on_line(line)
            if len(begun) > _LONGEST_LINE_BYTES:
                raise TransportError("a watch sent a line that does not end")

        answer = await self._send("GET", _target(path, params), b"", "", timeout, on_data)
        if answer.retry_after:
            await asyncio.sleep(_delay(answer.retry_after))
        if answer.status != 200:
            raise api_error(answer.status, answer.body)

    async def _send(
        self,
        method: str,
        target: str,
        data: bytes,
        headers: str,
        timeout: float,
        on_data: Callable[[bytes], None] | None = None,
    ) -> Answer:
        identity = await self.credentials.identity()
        head = (
            f"{method} {self._prefix}{target} HTTP/1.1\r\n{self._headers}{identity.headers}"
            f"{headers}Content-Length: {len(data)}\r\n\r\n"
        )
        connection = await self._pool.take(identity.tls)
        try:
            if method != "GET" and self.before_write is not None:
                self.before_write()
            answer = await connection.exchange(head.encode() + data, timeout, on_data)
        except TransportError:
            self.answers[method, 0] += 1
            raise
        finally:
            self._pool.give_back(connection)
        self.answers[method, answer.status] += 1
        if answer.status == 401:
            self.credentials.refused(identity)
        return answer


async def connect(
    lifetime: Lifetime,
    credentials: Credentials,
    *,
    qps: float = 0,
    burst: int = 0,
    user_agent: str = "moorage",
) -> Client:
    """A client with its own connections, closed with `lifetime`. No rate limit unless `qps` > 0."""
    cluster = credentials.cluster
    pool = Pool(
        credentials.server, tls_server_name=cluster.tls_server_name, proxy=credentials.proxy
    )
    lifetime.defer("API client", pool.close)
    return Client(pool, credentials, RateLimit(qps, burst) if qps > 0 else None, user_agent)


def encode(body: Any) -> bytes:
    try:
        return _encode(body)
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        raise NotSent(f"it cannot be written as JSON: {error}") from None


def _target(path: str, params: Mapping[str, str]) -> str:
    query = urlencode({key: value for key, value in params.items() if value})
    return f"{path}?{query}" if query else path


def _delay(retry_after: bytes) -> float:
    seconds = int(retry_after) if retry_after.isdigit() and len(retry_after) < 10 else 1
    return min(max(seconds, 0.1), _LONGEST_RETRY_AFTER_SECONDS) * random.uniform(1.0, 1.25)
