"""Who may read the HTTPS endpoints. The API server decides, as it does for kube-scheduler."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from moorage.kube.client import Client
from moorage.kube.decoding import parse
from moorage.kube.errors import KubeError
from moorage.objects.meta import Part

log = logging.getLogger(__name__)

CACHE_SECONDS = 10.0
_CACHED = 1024
# Anyone who can reach the port can make us ask, so that must not crowd the API server.
_CONCURRENT_REVIEWS = 8
_TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"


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


class _Reviewer:
    def __init__(self, client: Client, path: str) -> None:
        self._client = client
        self._path = path
        self._turn = asyncio.Semaphore(_CONCURRENT_REVIEWS)
        self._cache: dict[bytes, tuple[float, _Verdict]] = {}

    async def review(self, spec: dict[str, Any]) -> _Verdict:
        body = msgspec.json.encode({"spec": spec})
        key = hashlib.sha256(body).digest()
        if (cached := self._cache.get(key)) and time.monotonic() < cached[0]:
            return cached[1]
        try:
            async with asyncio.timeout(10), self._turn:
                verdict = parse(
                    await self._client.request("POST", self._path, body), _Review
                ).status
        except (KubeError, TimeoutError) as error:
            log.warning("cannot check a caller: %s", str(error) or "timed out")
            raise web.HTTPServiceUnavailable(text="the caller could not be checked\n") from None
        if len(self._cache) >= _CACHED:
            del self._cache[next(iter(self._cache))]
        self._cache[key] = time.monotonic() + CACHE_SECONDS, verdict
        return verdict


def delegated_access(
    authentication: Client, authorization: Client, open_paths: Sequence[str]
) -> Middleware:
    """Admits callers whose token or certificate RBAC allows on the path as a non-resource URL.

    `open_paths` need no caller; one that ends in `*` is a prefix.
    """
    tokens = _Reviewer(authentication, _TOKEN_REVIEWS)
    access = _Reviewer(authorization, _ACCESS_REVIEWS)
    prefixes = tuple(path[:-1] for path in open_paths if path.endswith("*"))

    async def identify(request: web.Request) -> _Caller:
        if certificate := request.get_extra_info("peercert"):
            subject = [pair for part in certificate["subject"] for pair in part]
            groups = [value for name, value in subject if name == "organizationName"]
            if name := dict(subject).get("commonName"):
                return _Caller(name, groups=(*groups, "system:authenticated"))
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and token.strip() and token.isascii():
            verdict = await tokens.review({"token": token.strip()})
            if verdict.authenticated:
                return verdict.user
        raise web.HTTPUnauthorized(text="Unauthorized\n", headers={"WWW-Authenticate": "Bearer"})

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in open_paths and not request.path.startswith(prefixes):
            caller = await identify(request)
            verb = "get" if request.method == "HEAD" else request.method.lower()
            spec = {
                "user": caller.username,
                "uid": caller.uid,
                "groups": caller.groups,
                "extra": caller.extra,
                "nonResourceAttributes": {"path": request.path, "verb": verb},
            }
            if not (await access.review(spec)).allowed:
                raise web.HTTPForbidden(text=f"{caller.username} may not {verb} {request.path}\n")
        return await handler(request)

    return check
