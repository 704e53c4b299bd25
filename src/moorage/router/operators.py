"""Who may read the metrics port's pages that name tenants."""

import ipaddress
import logging
from hashlib import sha256
from time import monotonic
from typing import Any

import msgspec
from aiohttp import web

from moorage.kube.client import Client, connect
from moorage.kube.credentials import load_credentials
from moorage.kube.errors import KubeError
from moorage.lifetime import Lifetime
from moorage.router.options import RouterOptions
from moorage.router.pages import Gate
from moorage.routing.refusal import Refusal

log = logging.getLogger("moorage.route")

_REMEMBER_SECONDS = 60.0
_MAX_REMEMBERED = 1000
# Anyone can make us ask the API server, with one invented token after another.
_MAX_UNDER_REVIEW = 8
_REVIEWS_PER_SECOND = 20


async def operators_gate(lifetime: Lifetime, options: RouterOptions) -> Gate:
    reviewer = None
    if options.metrics_auth or (options.metrics_auth is None and options.cluster is not None):
        credentials = load_credentials(options.kubeconfig)
        rate = _REVIEWS_PER_SECOND
        reviewer = _Reviewer(await connect(lifetime, credentials, qps=rate, burst=rate))

    async def gate(request: web.Request) -> bool:
        if options.metrics_client_ca and not request.get_extra_info("peercert"):
            raise Refusal(401, "this page needs a client certificate")
        if reviewer is not None:
            await reviewer.check(request.headers.get("authorization", ""), request.path)
        elif options.metrics_auth is None and not options.metrics_client_ca:
            return _is_local(request.remote)  # nobody else can vouch for the caller
        return True

    return gate


def _is_local(address: str | None) -> bool:
    ip = ipaddress.ip_address(address or "0.0.0.0")
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


class _Reviewer:
    """Asks Kubernetes whose a bearer token is, and whether they may `get` the path."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._allowed_until: dict[tuple[bytes, str], float] = {}
        self._under_review = 0

    async def check(self, authorization: str, path: str) -> None:
        scheme, _, token = authorization.partition(" ")
        status = 401
        if scheme.lower() == "bearer" and token.strip() and token.isascii():
            status = await self._verdict(token.strip(), path)
        if status == 401:
            raise Refusal(401, "this page needs a Kubernetes bearer token")
        if status == 403:
            raise Refusal(403, f"this token may not get the nonResourceURL {path[:200]}")

    async def _verdict(self, token: str, path: str) -> int:
        key, now = (sha256(token.encode()).digest(), path), monotonic()
        if now < self._allowed_until.get(key, 0):
            return 200
        if self._under_review >= _MAX_UNDER_REVIEW:
            raise Refusal(429, "too many tokens are being checked")
        self._under_review += 1
        try:
            status = await self._ask(token, path)
        except KubeError as error:
            log.warning("cannot check a token for the metrics port: %s", error)
            raise Refusal(503, "the token could not be checked; see the router's log") from None
        finally:
            self._under_review -= 1
        if status == 200:
            if len(self._allowed_until) >= _MAX_REMEMBERED:
                self._allowed_until.clear()
            self._allowed_until[key] = now + _REMEMBER_SECONDS
        return status

    async def _ask(self, token: str, path: str) -> int:
        identity = await self._review("authentication", "TokenReview", {"token": token})
        if not identity.get("authenticated"):
            return 401
        user = identity.get("user", {})
        asked = {name: user.get(name) for name in ("uid", "groups", "extra")}
        asked |= {
            "user": user.get("username"),
            "nonResourceAttributes": {"verb": "get", "path": path},
        }
        access = await self._review("authorization", "SubjectAccessReview", asked)
        return 200 if access.get("allowed") else 403

    async def _review(self, group: str, kind: str, spec: dict[str, Any]) -> dict[str, Any]:
        version = f"{group}.k8s.io/v1"
        body = {"apiVersion": version, "kind": kind, "spec": spec}
        answer = await self._client.request("POST", f"/apis/{version}/{kind.lower()}s", body)
        status: dict[str, Any] = msgspec.json.decode(answer).get("status", {})
        return status
