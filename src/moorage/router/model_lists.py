"""Keeping each server's list of models fresh."""

import asyncio
import logging
import math
from collections.abc import Callable
from time import monotonic

from moorage.lifetime import cancel_all
from moorage.router.backend import Backend
from moorage.router.framing import header_lines
from moorage.routing.apis import credentials
from moorage.routing.models import read_model_list
from moorage.routing.pool import EndpointPool, ModelServer
from moorage.routing.ticket import Ticket

log = logging.getLogger("moorage.route")

MODELS_PATH = "/v1/models"
_FRESH_SECONDS = 5.0
_TIMEOUT_SECONDS = 2.0
# Requests for a model that nobody lists have the lists read again, but only so often.
_SOONEST_SECONDS = 0.2
_MOST_PER_SECOND = 100


class ModelLists:
    """The router has no API key of its own, so a server that wants one is asked with a client's."""

    def __init__(self, pool: EndpointPool, backend: Callable[[ModelServer], Backend]) -> None:
        self.pending: dict[ModelServer, asyncio.Task[None]] = {}
        self._pool = pool
        self._backend = backend
        self._locked: set[ModelServer] = set()

    def read_due(self, now: float) -> None:
        self._locked.intersection_update(self._pool.servers)
        for server in self._pool.servers:
            # Soon after one that failed, since a server that is starting has yet to list anything.
            fresh = 1.0 if server.health.unreachable else _FRESH_SECONDS
            if now - server.listed_at > fresh and server not in self._locked:
                self._start(server, b"", now)

    def read_for(self, ticket: Ticket) -> list[asyncio.Task[None]]:
        """Start the readings that this request calls for, and return those that it should await."""
        call, servers = ticket.call, self._pool.servers
        listed = not call.model or any(each.lists(call.model) for each in servers)
        if listed and not (self._locked and call.key):
            return []
        now, awaited = monotonic(), []
        soonest = max(_SOONEST_SECONDS, len(servers) / _MOST_PER_SECOND)
        for server in servers:
            locked = server in self._locked
            if server.health.unreachable or not (call.key if locked else server.models):
                continue
            unsure = not listed or server.models is None
            if (unsure or locked) and now - server.listed_at > (
                soonest if unsure else _FRESH_SECONDS
            ):
                key = header_lines(credentials(ticket.request.headers)) if locked else b""
                self._start(server, key, now)
            if unsure and server in self.pending:
                awaited.append(self.pending[server])
        return awaited

    async def close(self) -> None:
        await cancel_all(self.pending.values())

    def _start(self, server: ModelServer, key: bytes, now: float) -> None:
        if server not in self.pending:
            server.listed_at = now
            self.pending[server] = asyncio.create_task(self._read(server, key))

    async def _read(self, server: ModelServer, key: bytes) -> None:
        """A reading that fails leaves the last list in force."""
        try:
            backend = self._backend(server)
            status, page = await backend.fetch(MODELS_PATH.encode(), key, timeout=_TIMEOUT_SECONDS)
        except OSError:
            return
        finally:
            del self.pending[server]
        if status in (401, 403):
            self._locked.add(server)
            if not key:
                server.listed_at = -math.inf  # the next request with a key need not wait its turn
        elif status == 200:
            before, server.models = server.models, read_model_list(page)
            if server.models and server.models != before:
                log.info("%s has %s", server.name, ", ".join(map(repr, server.models))[:500])
        elif key:
            self._locked.discard(server)
