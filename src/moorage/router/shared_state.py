"""Carrying routers' messages to each other, through two streams in Redis or Valkey.

No request waits for any of this. A router that starts reads the recent past of one stream, and so
knows where prompts went before it; the other, of loads, is only worth reading as it comes.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError
from moorage.router.service import Service
from moorage.routing.sharing import LOAD_LASTS_SECONDS, Sharing

log = logging.getLogger("moorage.route")

_SEND_SECONDS = 0.01
_REPEAT_SECONDS = LOAD_LASTS_SECONDS / 4
_TIMEOUT_SECONDS = 2.0
_RECONNECT_SECONDS = 1.0
_KEPT_PLACEMENTS = 10_000
_KEPT_LOADS = 200
_PAST_SECONDS = 600
_READ_AT_ONCE = 100


def share_state(lifetime: Lifetime, service: Service, url: str, pool_name: str) -> None:
    """Raises InputError if the URL is wrong. A server that is down is waited for."""
    try:
        client = Redis.from_url(
            url.replace("valkey", "redis", 1) if url.startswith("valkey") else url,
            protocol=2,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
        )
        # This opens nothing, and refuses an option that it does not know.
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, RedisError):  # the message could show the URL's password
        raise InputError("--state is not a Redis URL; write one like redis://HOST:6379") from None
    state = _SharedState(client, service, pool_name)
    lifetime.defer("connections to --state", client.aclose)
    lifetime.spawn("sending to other routers", state.keep(state.send))
    lifetime.spawn("hearing other routers", state.keep(state.receive))
    lifetime.spawn("forgetting other routers", state.forget())


class _SharedState:
    def __init__(self, client: Redis, service: Service, pool_name: str) -> None:
        self._client = client
        self._service = service
        self._picked = asyncio.Event()
        self._sharing = Sharing(service.dispatcher, self._picked.set)
        self._name = os.urandom(8)
        # The braces keep both streams on one node of a sharded server.
        self._placements = f"moorage:route:1:{{{pool_name}}}:placements".encode()
        self._loads = f"moorage:route:1:{{{pool_name}}}:loads".encode()
        self._positions: dict[Any, Any] = {}
        self._connected: bool | None = None
        service.dispatcher.observers.append(self._sharing)

    async def keep(self, work: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await work()
            except (RedisError, OSError) as error:
                if self._connected is not False:
                    log.warning("routing alone until --state answers: %s", error)
                self._connected = False
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def send(self) -> None:
        sharing, told, told_at = self._sharing, b"", 0.0
        while True:
            self._picked.clear()
            load, now = sharing.own_load(), monotonic()
            if sharing.unsent or load != told or now - told_at > _REPEAT_SECONDS:
                pipeline = self._client.pipeline(transaction=False)
                while sharing.unsent:
                    entry = {self._name: sharing.unsent.popleft()}
                    pipeline.xadd(self._placements, entry, maxlen=_KEPT_PLACEMENTS)  # type: ignore[arg-type]
                pipeline.xadd(self._loads, {self._name: load}, maxlen=_KEPT_LOADS)
                if now - told_at > _REPEAT_SECONDS:
                    for stream in (self._placements, self._loads):
                        pipeline.expire(stream, _PAST_SECONDS)
                    told_at = now
                await pipeline.execute()
                told = load
                if not self._connected:
                    log.info("sharing prefixes and load through --state")
                self._connected = True
            # Until they hear of a pick, other routers will choose the same quiet server.
            with suppress(TimeoutError):
                async with asyncio.timeout(_SEND_SECONDS):
                    await self._picked.wait()

    async def receive(self) -> None:
        service = self._service
        # The past is of no use before we know the servers, and the size of their caches.
        while not service.synced or not all(each.introduced for each in service.pool.servers):  # noqa: ASYNC110
            await asyncio.sleep(_SEND_SECONDS)
        seconds, _ = await self._client.time()
        self._positions.setdefault(self._placements, f"{(seconds - _PAST_SECONDS) * 1000}-0")
        self._positions[self._loads] = f"{seconds * 1000}-0"
        while True:
            block_ms = int(_REPEAT_SECONDS * 1000)
            streams: Any = await self._client.xread(self._positions, _READ_AT_ONCE, block_ms)
            for stream, entries in streams:
                for position, fields in entries:
                    self._positions[stream] = position
                    self._hear(fields)

    def _hear(self, fields: dict[bytes, bytes]) -> None:
        for router, data in fields.items():
            if router != self._name:
                with suppress(ValueError):  # perhaps from a later version
                    self._sharing.hear(router, data, monotonic())

    async def forget(self) -> None:
        while True:
            await asyncio.sleep(_REPEAT_SECONDS)
            self._sharing.count_loads(monotonic())
