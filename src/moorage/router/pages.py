"""The pages that the router serves itself: health, the list of models, metrics and decisions."""

import asyncio
from collections.abc import Mapping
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
from moorage.router.service import Service
from moorage.routing.dispatcher import KEPT_DECISIONS
from moorage.routing.pool import ModelServer
from moorage.routing.refusal import Refusal

JSON = "application/json"
_TEXT = "text/plain; charset=utf-8"
_MODELS = "/v1/models"
_DECISIONS = "/debug/decisions"
_ENDPOINTS = "/debug/endpoints"
_LIVE = "/healthz", "/livez"
_READY = "/health", "/readyz"
_MODELS_SECONDS = 5.0


class Page(NamedTuple):
    status: int
    content_type: str
    body: bytes


class _Models(msgspec.Struct):
    data: list[dict[str, Any]]


class Pages:
    """`for_operators` adds the pages that show what other clients are doing."""

    def __init__(self, service: Service, pool_name: str, *, for_operators: bool) -> None:
        self._service = service
        self._for_operators = for_operators
        self._registry = CollectorRegistry()
        self._registry.register(RouterCollector(service.dispatcher, pool_name))
        ProcessCollector(registry=self._registry)
        self._rendering = asyncio.Lock()

    def has(self, path: str) -> bool:
        # These are never passed on, even if served elsewhere: one server's metrics would mislead.
        ours = _MODELS, "/metrics", _ENDPOINTS, _DECISIONS, *_LIVE, *_READY
        return path in ours or path.startswith(f"{_DECISIONS}/")

    async def get(self, path: str, headers: Mapping[str, str]) -> Page:
        try:
            if path in _LIVE or path in _READY:
                return self._health(path)
            if path == _MODELS:
                return await self._models(headers)
            if self._for_operators and self.has(path):
                return await self._for_operator(path, headers)
            raise Refusal(404, "there is no such page on this port")
        except Refusal as refusal:
            return Page(refusal.status, JSON, refusal.as_json())

    def routes(self) -> list[web.RouteDef]:
        async def answer(request: web.Request) -> web.Response:
            page = await self.get(request.rel_url.raw_path, request.headers)
            headers = {"Content-Type": page.content_type}
            return web.Response(status=page.status, body=page.body, headers=headers)

        return [web.get("/{path:.*}", answer)]

    def _health(self, path: str) -> Page:
        if path in _READY and not self._service.ready:
            raise Refusal(503, "the router is starting, draining or not the leader")
        return Page(200, _TEXT, b"ok")

    async def _for_operator(self, path: str, headers: Mapping[str, str]) -> Page:
        if path == "/metrics":
            encode, content_type = choose_encoder(headers.get("accept", ""))
            async with self._rendering:  # thousands of series take long enough to stall streams
                return Page(200, content_type, await asyncio.to_thread(encode, self._registry))
        if path == _ENDPOINTS:
            return _json({"endpoints": [_describe(each) for each in self._service.pool.servers]})
        request_id = unquote(path.removeprefix(_DECISIONS).removeprefix("/")) or None
        decisions = self._service.dispatcher.explain(request_id)
        if request_id and not decisions:
            raise Refusal(404, f"that request is not among the last {KEPT_DECISIONS} decisions")
        return _json({"decisions": decisions})

    async def _models(self, headers: Mapping[str, str]) -> Page:
        names = "authorization", "x-api-key"
        lines = header_lines({name: headers[name] for name in names if name in headers})

        async def ask(server: ModelServer) -> Fetched | None:
            try:
                backend = self._service.backend(server)
                return await backend.fetch(_MODELS.encode(), lines, timeout=_MODELS_SECONDS)
            except OSError:
                return None

        servers = self._service.dispatcher.candidates(monotonic())
        answers = list(filter(None, await asyncio.gather(*map(ask, servers))))
        lists = [each for answer in answers if (each := _read_models(answer)) is not None]
        if lists:
            models = {str(model.get("id")): model for each in lists for model in each}
            return _json({"object": "list", "data": list(models.values())})
        for answer in answers:
            if answer.status in (401, 403):
                return Page(answer.status, JSON, answer.body)
        raise Refusal(502, "no model server gave its list of models")


def _read_models(answer: Fetched) -> list[dict[str, Any]] | None:
    try:
        return msgspec.json.decode(answer.body, type=_Models).data if answer.status == 200 else None
    except (ValueError, RecursionError):
        return None


def _describe(server: ModelServer) -> dict[str, Any]:
    names = "name", "address", "labels", "waiting", "running", "in_flight", "in_flight_tokens"
    return {
        **{name: getattr(server, name) for name in (*names, "kv_usage", "stale")},
        "ejected": server.ejected_until > monotonic(),
    }


def _json(value: object) -> Page:
    return Page(200, JSON, msgspec.json.encode(value))
