"""Drives the dispatcher in real time, for the proxy and the ext_proc server alike."""

import asyncio
import logging
import ssl
from collections.abc import Callable, Coroutine, Iterable
from functools import cached_property
from time import monotonic
from typing import Any

from moorage.lifetime import Lifetime, cancel_all
from moorage.router.backend import Backend
from moorage.router.model_lists import ModelLists
from moorage.router.options import RequestLimits
from moorage.router.tokenizer import Tokenizer
from moorage.routing.dispatcher import Dispatcher
from moorage.routing.policy import RoutingPolicy
from moorage.routing.pool import EndpointPool, Location, ModelServer
from moorage.routing.refusal import Refusal
from moorage.routing.ticket import Ticket
from moorage.tls import client_context

log = logging.getLogger("moorage.route")

_PUMP_SECONDS = 0.001
_RETIRE_POLL_SECONDS = 0.1
_STALL_CHECK_SECONDS = 0.2
_INTRODUCTION_POLL_SECONDS = 0.01
_LIST_WAIT_SECONDS = 1.0
# A body is held twice: as it came, and as the prompt that was read from it.
_COPIES = 2


class MemoryClaim:
    """One client's part of the memory that all requests together may take."""

    __slots__ = ("_service", "size")

    def __init__(self, service: "Service") -> None:
        self.size = 0
        self._service = service

    def grow(self, size: int) -> bool:
        """False if there is no room, even without the requests that began to arrive earlier.

        Those go first, so that clients which stall cannot keep out those which do not.
        """
        service = self._service
        service.room -= _COPIES * size
        self.size += size
        while service.room < 0 and (oldest := next(iter(service.arriving), self)) is not self:
            service.arriving.pop(oldest)()
        return service.room >= 0

    def awaits_more(self, refuse: Callable[[], None]) -> None:
        """The request is still arriving. `refuse` ends it, and must shrink the claim."""
        self._service.arriving.setdefault(self, refuse)

    def has_arrived(self) -> None:
        self._service.arriving.pop(self, None)

    def shrink_to(self, size: int) -> None:
        self._service.room += _COPIES * (self.size - size)
        self.size = size
        if not size:
            self.has_arrived()


def out_of_room() -> Refusal:
    return Refusal(503, "the router holds too many requests; try again shortly")


class Service:
    def __init__(
        self,
        lifetime: Lifetime,
        policy: RoutingPolicy,
        policy_lifetime: Lifetime,
        limits: RequestLimits,
    ) -> None:
        self.limits = limits
        self.room = max(limits.held_bytes, 4 * _COPIES * limits.body_bytes)
        self.arriving: dict[MemoryClaim, Callable[[], None]] = {}
        """How to refuse each request that is incomplete, the oldest first."""
        self.pool = EndpointPool()
        self.dispatcher = Dispatcher(policy, self.pool)
        self.model_lists = ModelLists(self.pool, self.backend)
        self.synced = False
        """Whether discovery has said what the pool is."""
        self.leading: Callable[[], bool] = lambda: True
        self.draining = False
        self._lifetime = lifetime
        self._policy_lifetime = policy_lifetime
        self._backends: dict[ModelServer, Backend] = {}
        self._tokenizer = Tokenizer.of(policy)
        self._pump: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        lifetime.defer("connections to model servers", self._close)
        lifetime.spawn("watch for hung servers", self._watch_for_stalls())

    @property
    def ready(self) -> bool:
        return self.synced and self.leading() and not self.draining

    def set_endpoints(self, locations: Iterable[Location]) -> None:
        before = set(self.pool.servers)
        self.pool.replace(locations)
        self.synced = True
        after = set(self.pool.servers)
        for server in before - after:
            log.info("%s has left the pool", server.name)
            if backend := self._backends.pop(server, None):
                backend.close()
        for server in self.pool.servers:
            if server not in before:
                log.info("%s has joined the pool, at %s", server.name, server.address)
                place, server.introduced = server.location, False
                tls = self._tls if place.tls else None
                self._backends[server] = Backend(place.host, place.port, tls)
        self.dispatcher.tally.keep_endpoints({server.name for server in after})

    def backend(self, server: ModelServer) -> Backend:
        """Raises ConnectionError if the endpoint has left the pool."""
        if server not in self._backends:
            raise ConnectionError("it has left the pool")
        return self._backends[server]

    def submit(self, ticket: Ticket) -> None:
        tokenizer = self._tokenizer
        if (
            self._awaits_introductions(ticket)
            or self.model_lists.read_for(ticket)
            or (tokenizer is not None and tokenizer.wants(ticket))
        ):
            self.in_background(self._prepare_and_submit(ticket))
        else:
            self._submit(ticket)

    def in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run one request's work. Unlike a lifetime's task, its failure stops nothing else."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def switch(self, policy: RoutingPolicy, policy_lifetime: Lifetime) -> None:
        """Use a new policy. The old one's plugins close once its last request has ended."""
        old, old_lifetime = self.dispatcher.policy, self._policy_lifetime
        self.dispatcher.configure(policy)
        self._policy_lifetime = policy_lifetime
        if self._tokenizer is not None:
            self._tokenizer.close()
        self._tokenizer = Tokenizer.of(policy)

        async def retire() -> None:
            while old.tickets:  # noqa: ASYNC110 - reloads are rare, and requests stay cheap
                await asyncio.sleep(_RETIRE_POLL_SECONDS)
            await old_lifetime.stop()

        self._lifetime.spawn("closing of replaced plugins", retire())

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return client_context("", "", "", verify=True)

    def _awaits_introductions(self, ticket: Ticket) -> bool:
        """Whether only a server that has yet to say what it is might have the request's model."""
        model, newcomers = ticket.call.model, False
        for server in self.pool.servers:
            if not server.introduced:
                newcomers = True
            elif not model or server.lists(model):
                return False
        return newcomers

    async def _prepare_and_submit(self, ticket: Ticket) -> None:
        deadline = monotonic() + 2 * _LIST_WAIT_SECONDS
        while self._awaits_introductions(ticket) and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_INTRODUCTION_POLL_SECONDS)
        if readings := self.model_lists.read_for(ticket):
            await asyncio.wait(readings, timeout=_LIST_WAIT_SECONDS)
        if self._tokenizer is not None and self._tokenizer.wants(ticket) and not ticket.ended:
            await self._tokenizer.count(ticket.request)
        if not ticket.ended:
            self._submit(ticket)

    async def _watch_for_stalls(self) -> None:
        while True:
            before = monotonic()
            await asyncio.sleep(_STALL_CHECK_SECONDS)
            # If we ourselves were held up, what servers sent meanwhile has yet to be read.
            if (now := monotonic()) - before < 3 * _STALL_CHECK_SECONDS:
                self.dispatcher.check_stalls(now)

    def _submit(self, ticket: Ticket) -> None:
        self.dispatcher.submit(ticket, monotonic())
        if self._pump is None and self.dispatcher.queue:
            self._keep_pumping()

    def _keep_pumping(self) -> None:
        self._pump = None
        if self.dispatcher.queue:
            self._pump = asyncio.get_running_loop().call_later(_PUMP_SECONDS, self._keep_pumping)
            self.dispatcher.pump(monotonic())

    async def _close(self) -> None:
        if self._pump is not None:
            self._pump.cancel()
        if self._tokenizer is not None:
            self._tokenizer.close()
        for backend in self._backends.values():
            backend.close()
        await cancel_all(self._tasks)
        await self.model_lists.close()
