"""Who may read a page. The API server decides, as it does for Kubernetes' own components."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from moorage.objects.errors import MoorageError
from moorage.objects.meta import Part

log = logging.getLogger(__name__)

_CACHED = 1024
# Anyone who can reach the port can make us ask, so that must not crowd the API server.
_CONCURRENT_REVIEWS = 8
_TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"

Send = Callable[[str, str, bytes], Awaitable[bytes]]
"""An API client's `request`."""


class _Caller(Part, frozen=True):
    username: str = ""
    uid: str = ""
    groups: tuple[str, ...] = ()
    extra: dict[str, list[str]] = {}


class _Verdict(Part, frozen=True):
    authenticated: bool = False
    user: _Caller = _Caller()
    allowed: bool = False


class _Review(Part, frozen=True):
    status: _Verdict = _Verdict()


class Reviewer:
    """Only a yes is remembered, so that invented tokens cannot push out the true ones."""

    def __init__(self, authentication: Send, authorization: Send, remember_seconds: float) -> None:
        self._send = {_TOKEN_REVIEWS: authentication, _ACCESS_REVIEWS: authorization}
        self._remember_seconds = remember_seconds
        self._turn = asyncio.Semaphore(_CONCURRENT_REVIEWS)
        self._cache: dict[bytes, tuple[float, _Verdict]] = {}

    async def check(self, request: web.Request, caller: _Caller | None = None) -> None:
        """Raises unless RBAC allows `caller`, or else the token's bearer, this non-resource URL."""
        caller = caller or await self._bearer(request)
        verb = "get" if request.method == "HEAD" else request.method.lower()
        spec = {
            "user": caller.username,
            "uid": caller.uid,
            "groups": caller.groups,
            "extra": caller.extra,
            "nonResourceAttributes": {"path": request.path, "verb": verb},
        }
        if not (await self._review(_ACCESS_REVIEWS, spec)).allowed:
            raise web.HTTPForbidden(text=f"{caller.username} may not {verb} {request.path}\n")

    async def _bearer(self, request: web.Request) -> _Caller:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and token.strip() and token.isascii():
            verdict = await self._review(_TOKEN_REVIEWS, {"token": token.strip()})
            if verdict.authenticated:
                return verdict.user
        text = "Unauthorized: this page needs a Kubernetes bearer token\n"
        raise web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": "Bearer"})

    async def _review(self, path: str, spec: dict[str, Any]) -> _Verdict:
        body = msgspec.json.encode({"spec": spec})
        key = hashlib.sha256(body).digest()
        if (cached := self._cache.get(key)) and time.monotonic() < cached[0]:
            return cached[1]
        try:
            async with asyncio.timeout(10), self._turn:
                answer = await self._send[path]("POST", path, body)
            verdict = msgspec.json.decode(answer, type=_Review).status
        except (MoorageError, TimeoutError, msgspec.DecodeError) as error:
            log.warning("cannot check a caller: %s", str(error) or "timed out")
            raise web.HTTPServiceUnavailable(text="the caller could not be checked\n") from None
        if verdict.authenticated or verdict.allowed:
            if len(self._cache) >= _CACHED:
                del self._cache[next(iter(self._cache))]
            self._cache[key] = time.monotonic() + self._remember_seconds, verdict
        return verdict


def delegated_access(reviewer: Reviewer, open_paths: Sequence[str]) -> Middleware:
    """Admits callers by their certificate or token, as kube-scheduler does.

    `open_paths` need no caller; one that ends in `*` is a prefix.
    """
    prefixes = tuple(path[:-1] for path in open_paths if path.endswith("*"))

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in open_paths and not request.path.startswith(prefixes):
            await reviewer.check(request, _certified(request))
        return await handler(request)

    return check


def _certified(request: web.Request) -> _Caller | None:
    certificate = request.get_extra_info("peercert") or {"subject": ()}
    subject = [pair for part in certificate["subject"] for pair in part]
    groups = [value for name, value in subject if name == "organizationName"]
    name = dict(subject).get("commonName")
    return _Caller(name, groups=(*groups, "system:authenticated")) if name else None
