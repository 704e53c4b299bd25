"""The pages that the router serves itself: health, the list of models, metrics and decisions."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder

from moorage.router.backend import Fetched
from moorage.router.exposition import RouterCollector
from moorage.router.framing import header_lines
from moorage.router.model_lists import MODELS_PATH
from moorage.router.service import Service
from moorage.routing.apis import credentials
from moorage.routing.dispatcher import KEPT_DECISIONS
from moorage.routing.models import read_cards
from moorage.routing.pool import ModelServer
from moorage.routing.refusal import Refusal

JSON = "application/json"
_TEXT = "text/plain; charset=utf-8"
_DECISIONS = "/debug/decisions"
_ENDPOINTS = "/debug/endpoints"
_LIVE = "/healthz", "/livez"
_READY = "/health", "/readyz"
_MODELS_SECONDS = 5.0


class LocalReply(NamedTuple):
    status: int
    content_type: str
    body: bytes


Gate = Callable[[web.Request], Awaitable[bool]]
"""Whether a caller is an operator. It may raise a Refusal instead of saying no."""


class Pages:
    """Only operators are shown what names a tenant: decisions, and requests' labels in metrics."""

    def __init__(self, service: Service, pool_name: str) -> None:
        self._service = service
        self._registries = {False: CollectorRegistry(), True: CollectorRegistry()}
        for operator, registry in self._registries.items():
            registry.register(RouterCollector(service.dispatcher, pool_name, in_full=operator))
            ProcessCollector(registry=registry)
        self._rendering = asyncio.Lock()

    def has(self, path: str) -> bool:
        # These are never passed on: one server's metrics or models would mislead.
        return path in (MODELS_PATH, "/metrics", *_LIVE, *_READY) or path.startswith("/debug/")

    async def get(
        self, path: str, headers: Mapping[str, str], *, operator: bool = False
    ) -> LocalReply:
        try:
            if path in _LIVE or path in _READY:
                return self._health(path)
            if path == MODELS_PATH:
                return await self._models(headers)
            if path == "/metrics":
                return await self._metrics(headers, operator=operator)
            if operator:
                return self._debug(path)
            raise Refusal(404, "such pages are for operators, on the router's --metrics-port")
        except Refusal as refusal:
            return LocalReply(refusal.status, JSON, refusal.as_json())

    def routes(self, gate: Gate) -> list[web.RouteDef]:
        """For the metrics port."""

        async def answer(request: web.Request) -> web.Response:
            path = request.rel_url.raw_path
            try:
                if path == MODELS_PATH:  # which would hand the caller's token to the servers
                    raise Refusal(404, "the list of models is on the proxy's port")
                operator = path not in (*_LIVE, *_READY) and await gate(request)
                page = await self.get(path, request.headers, operator=operator)
            except Refusal as refusal:
                page = LocalReply(refusal.status, JSON, refusal.as_json())
            headers = {"Content-Type": page.content_type}
            return web.Response(status=page.status, body=page.body, headers=headers)

        return [web.get("/{path:.*}", answer)]

    def _health(self, path: str) -> LocalReply:
        if path in _READY and not self._service.ready:
            raise Refusal(503, "the router is starting, draining or not the leader")
        return LocalReply(200, _TEXT, b"ok")

    async def _metrics(self, headers: Mapping[str, str], *, operator: bool) -> LocalReply:
        encode, content_type = choose_encoder(headers.get("accept", ""))
        async with self._rendering:  # thousands of series take long enough to stall streams
            return LocalReply(
                200, content_type, await asyncio.to_thread(encode, self._registries[operator])
            )

    def _debug(self, path: str) -> LocalReply:
        if path == _ENDPOINTS:
            return _json({"endpoints": [_describe(each) for each in self._service.pool.servers]})
        if path != _DECISIONS and not path.startswith(f"{_DECISIONS}/"):
            raise Refusal(404, "there is no such page")
        request_id = unquote(path.removeprefix(_DECISIONS).removeprefix("/")) or None
        decisions = self._service.dispatcher.explain(request_id)
        if request_id and not decisions:
            raise Refusal(404, f"that request is not among the last {KEPT_DECISIONS} decisions")
        return _json({"decisions": decisions})

    async def _models(self, headers: Mapping[str, str]) -> LocalReply:
        pool, lines = self._service.pool, header_lines(credentials(headers))

        async def ask(server: ModelServer) -> Fetched | None:
            try:
                backend = self._service.backend(server)
                return await backend.fetch(MODELS_PATH.encode(), lines, timeout=_MODELS_SECONDS)
            except OSError:
                return None

        servers = pool.healthy(pool.servers, monotonic())
        answers = list(filter(None, await asyncio.gather(*map(ask, servers))))
        lists = [read_cards(answer.body) for answer in answers if answer.status == 200]
        if any(each is not None for each in lists):
            models = {str(model.get("id")): model for each in lists for model in each or ()}
            return _json({"object": "list", "data": list(models.values())})
        for answer in answers:
            if answer.status in (401, 403):
                return LocalReply(answer.status, JSON, answer.body)
        raise Refusal(502, "no model server gave its list of models")


def _describe(server: ModelServer) -> dict[str, Any]:
    names = "name", "address", "labels", "waiting", "running", "in_flight", "in_flight_tokens"
    return {
        **{name: getattr(server, name) for name in (*names, "kv_usage", "stale")},
        "ejected": server.health.ejected_until > monotonic(),
        "engine": server.engine or None,
        "models": server.models and list(server.models),
    }


def _json(value: object) -> LocalReply:
    return LocalReply(200, JSON, msgspec.json.encode(value))
