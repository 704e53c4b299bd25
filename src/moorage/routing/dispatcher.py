"""The life of a request, from its arrival to its end, whoever carries its bytes."""

import logging
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from random import Random
from time import perf_counter
from typing import Any, Protocol, cast

from msgspec import Struct, structs

from moorage.routing import refusal as reasons
from moorage.routing.apis import NO_ANSWER
from moorage.routing.bodies import edit_body, read_call
from moorage.routing.catalog import Catalog
from moorage.routing.endpoint import Endpoint
from moorage.routing.flow import FlowQueue
from moorage.routing.health import Doubt
from moorage.routing.judging import Judge
from moorage.routing.policy import RoutingPolicy
from moorage.routing.pool import EndpointPool, ModelServer, id_digest, is_listed
from moorage.routing.presets import preset
from moorage.routing.profile import Decision
from moorage.routing.refusal import Refusal
from moorage.routing.request import BYTES_PER_TOKEN, Request, Response
from moorage.routing.ticket import Caller, Ticket

log = logging.getLogger("moorage.route")

KEPT_DECISIONS = 256
# Servers' reports must have time to show what one eviction freed.
_EVICTION_PAUSE_SECONDS = 0.1


class Observer(Protocol):
    """Hears what becomes of requests, and changes nothing but their added headers."""

    def picked(self, ticket: Ticket) -> None: ...

    def stored(self, stored_id: str, server: ModelServer) -> None: ...

    def ended(self, ticket: Ticket, error: str) -> None: ...


class _Record(Struct):
    id: str
    model: str
    target_model: str
    priority: int
    prompt_tokens: int
    decision: Decision


class Dispatcher:
    """Choosing an endpoint and reserving its load are one step here, so that a burst spreads."""

    def __init__(
        self, policy: RoutingPolicy, pool: EndpointPool, *, seed: int | None = None
    ) -> None:
        self.policy = policy
        self.pool = pool
        self.catalog = Catalog()
        self.tally = policy.tally
        self.random = Random(seed)
        self.queue: FlowQueue[Ticket] = FlowQueue(policy)
        self.in_flight: dict[Ticket, None] = {}
        self.isolate_keys = True
        """Whether each API key has a prefix cache of its own."""
        self.observers: list[Observer] = []
        self._judge = Judge(pool)
        self._queueing = policy.config.flow_control_on
        self._records: deque[_Record] = deque(maxlen=KEPT_DECISIONS)
        self._anywhere = RoutingPolicy(preset("random"), "built-in")
        self._next_eviction = 0.0
        self._pumping = False

    def configure(self, policy: RoutingPolicy) -> None:
        """Switch policies. Those waiting keep their places; those in flight, their plugins."""
        policy.inherit(self.policy)
        waiting, self.queue = self.queue, FlowQueue(policy)
        self.policy, self._queueing = policy, policy.config.flow_control_on
        for ticket in waiting:
            self.queue.add(ticket, ticket.request, ticket.arrived)

    def open(
        self,
        request: Request,
        caller: Caller,
        now: float,
        method: str = "POST",
        *,
        read: bool = True,
    ) -> Ticket:
        """Read the request's body, if `read`, and apply rewrites to it; or raise a Refusal."""
        request.random = self.random
        read = read and method == "POST"
        parse = read and request.path.rstrip("/").endswith(self.policy.parsed_paths)
        try:
            call = read_call(request, method, parse=parse, isolate=self.isolate_keys)
        except Refusal as refusal:
            self.count_refusal(refusal)
            raise
        rule = self.catalog.resolve(request)
        call.model = request.target_model or call.model
        tally = self.tally.of(request)
        if rule is not None:
            self.tally.rewrites[rule, *tally.labels[:2]] += 1
        tally.total += 1
        tally.request_size.observe(len(request.body))
        if request.target_model != request.model:
            request.body = edit_body(request.body, {"model": request.target_model})
        ticket = Ticket(request, call, caller, tally, now)
        ticket.scheduled = method == "POST"
        return ticket

    def count_refusal(self, refusal: Refusal) -> None:
        """Count a request that was refused before it had a ticket."""
        self.tally.of(Request()).errors[refusal.code] += 1

    def submit(self, ticket: Ticket, now: float) -> None:
        """Dispatch, queue or refuse the request. While any wait, call `pump` every millisecond."""
        request = ticket.request
        if not ticket.scheduled:
            self._dispatch(ticket, now)
        elif not self._queueing:
            if request.priority < 0 and self.pool.servers and self.saturation(now) >= 1:
                message = "the pool is saturated, and this request is sheddable"
                self.refuse(ticket, Refusal(429, message, reasons.SATURATED), now)
            else:
                self._dispatch(ticket, now)
        elif self.pool.servers and not self.pool.having(ticket.call.model, self.pool.servers):
            self._dispatch(ticket, now)  # which refuses it, without a wait
        elif self.queue.has_room(request):
            self.queue.add(ticket, request, ticket.arrived)
            self.pump(now)
        else:
            ticket.tally.queue_outcomes["RejectedCapacity"].observe(0)
            self.refuse(ticket, Refusal(429, "the queue is full", reasons.SATURATED), now)

    def pump(self, now: float) -> None:
        """Let waiting requests go as far as there is room, and refuse those that are overdue."""
        if self._pumping:
            return
        self._pumping = True
        try:
            self._expire(now)
            while self.queue and any(each.introduced for each in self.pool.servers):
                ticket = self.queue.next(self.saturation(now) if self._queueing else 0, now)
                if ticket is None:
                    self._evict(now)
                    break
                self._leave_queue(ticket, "Dispatched", now)
                self._dispatch(ticket, now)
        finally:
            self._pumping = False

    def saturation(self, now: float) -> float:
        return self.policy.detector.saturation(self.pool.healthy(self.pool.servers, now))

    def answered(self, ticket: Ticket, status: int, content_type: str, now: float) -> bool:
        """The head of a reply has come. False if it is not to be passed on.

        Then the request has been dispatched to another server, or refused.
        """
        ticket.open_reply(status, content_type)
        if status < 400 or not self._judge.suspects(ticket, status, now):
            return True
        doubt = self._judge.doubt(ticket, status, f"it answered {status}", now)
        return not self._try_another(ticket, status, doubt, now) and not ticket.ended

    def see(self, ticket: Ticket, piece: bytes, now: float) -> bytes:
        """Take in a piece of the reply's body, and return what to pass on."""
        reply = ticket.reply
        assert reply is not None
        if stored_id := reply.find_id(piece):
            self.pool.remember(id_digest(stored_id), ticket.endpoint.address)
            for observer in self.observers:
                observer.stored(stored_id, ticket.endpoint)
        if reply.last_time is not None:
            if reply.response.streamed:
                ticket.tally.itl.observe(now - reply.last_time)
            reply.last_time = now
        elif reply.has_token(piece):
            reply.last_time = now
            if ticket.shares:
                reply.response.first_token_seconds = now - ticket.picked
                ticket.end_prefill()
                ticket.endpoint.begin(ticket.shares[0])
            if reply.response.status < 400:
                ticket.tally.ttft.observe(now - ticket.arrived)
                self._served(ticket, now)
        return reply.feed(piece)

    def fail(self, ticket: Ticket, cause: str, now: float, *, status: int = 502) -> None:
        """The server has given no whole answer. Dispatch to another, or refuse with `status`."""
        doubt = None if ticket.blamed else self._judge.doubt(ticket, NO_ANSWER, cause, now)
        if not self._try_another(ticket, NO_ANSWER, doubt, now):
            self.refuse(ticket, Refusal(status, f"the model server failed: {cause}"), now)

    def unreachable(self, ticket: Ticket, cause: str, now: float, *, sent: bool) -> None:
        """As `fail`, for a server that takes no connection. It may have been `sent` one before."""
        ticket.endpoint.health.lose(cause, now)
        ticket.endpoint.restarted()
        if not self._try_another(ticket, NO_ANSWER, None, now, sent=sent):
            self.refuse(ticket, Refusal(502, f"the model server failed: {cause}"), now)

    def prefilled(self, ticket: Ticket, reader: ModelServer, failure: str, now: float) -> None:
        """The call to the prefill server has ended; badly, if there is a `failure`."""
        ticket.end_prefill()
        self._judge.prefilled(ticket, reader, failure, now)

    def choose_afresh(self, ticket: Ticket, reader: ModelServer, now: float) -> None:
        """The decode server cannot do without the prefill server, which has failed."""
        if not self._try_another(ticket, NO_ANSWER, None, now, culprit=reader):
            self.refuse(ticket, Refusal(502, "the prefill server failed"), now)

    def check_stalls(self, now: float) -> None:
        """Move requests off servers that have hung. Call several times a second."""
        for ticket, doubt in self._judge.stalled(self.in_flight, now):
            self._try_another(ticket, NO_ANSWER, doubt, now, or_wait=True)

    def move(self, ticket: Ticket, address: str, now: float) -> None:
        """The gateway reports which endpoint served the request, perhaps a fallback."""
        served = self.pool.find(address)
        if served is None or served is ticket.endpoint or ticket.decision.port or not ticket.shares:
            return
        self._release(ticket, now)
        picks = ticket.request.picks
        picks.update({name: served for name, each in picks.items() if each is ticket.endpoint})
        self._reserve(ticket, ticket.decision, served, now)

    def refuse(self, ticket: Ticket, refusal: Refusal, now: float) -> None:
        if not ticket.ended:
            caller = ticket.caller
            self.end(ticket, now, error=refusal.code)
            caller.refused(refusal)

    def end(self, ticket: Ticket, now: float, *, error: str = "") -> None:
        """End the ticket; a second call does nothing. Without `error`, its reply is complete."""
        if ticket.ended:
            return
        ticket.ended = True
        del ticket.caller
        if not ticket.shares and ticket in self.queue:
            self._leave_queue(ticket, "EvictedContextCancelled", now)
        reply = ticket.reply
        answering = reply is not None and reply.last_time is not None
        if reply is not None and not error:
            reply.response.complete = True
            if reply.response.status < 400:
                if not answering:
                    self._served(ticket, now)
                ticket.endpoint.health.settle(ticket.likeness.kind)
        elif error == "Cancelled" and ticket.shares and not answering and not ticket.blamed:
            self._judge.abandoned(ticket, now)
        self._release(ticket, now)
        if reply is not None and not error and reply.response.status >= 400:
            error = "ModelServerError"
        if error:
            ticket.tally.errors[error] += 1
        elif reply is not None:
            ticket.tally.complete(reply, now - ticket.arrived)
        for observer in self.observers:
            observer.ended(ticket, error)

    def explain(self, request_id: str | None = None) -> list[dict[str, Any]]:
        """The latest decisions, oldest first; or only those for one request."""
        return [
            {**structs.asdict(record), "decision": record.decision.explain()}
            for record in self._records
            if request_id in (None, record.id)
        ]

    def _served(self, ticket: Ticket, now: float) -> None:
        if ticket.scheduled:  # a hung engine's server still answers a GET
            self._judge.served(ticket, now)

    def _try_another(
        self,
        ticket: Ticket,
        status: int,
        doubt: Doubt | None,
        now: float,
        *,
        sent: bool = True,
        or_wait: bool = False,
        culprit: ModelServer | None = None,
    ) -> bool:
        """Note that this attempt has failed, and dispatch another if that is safe and possible.

        With `or_wait` the attempt may yet succeed, so it is only given up for a healthy server.
        """
        server, decision = culprit or ticket.endpoint, None
        ticket.failures[server], ticket.blamed = doubt or ticket.failures.get(server), True
        if self._judge.may_resend(ticket, status, sent=sent):
            with suppress(Refusal):
                candidates = self._candidates(ticket, now)
                if not or_wait or candidates[0].health.ejected_until <= now:
                    self._release(ticket, now)
                    decision = self._choose(ticket, candidates, now)
        if doubt is not None:
            self._judge.file(server, doubt, ticket, resent=decision is not None)
        if decision is None:
            return False
        self.tally.retries += 1
        if self._reserve(ticket, decision, decision.picked[0], now):
            ticket.caller.dispatched(ticket)
        return True

    def _candidates(self, ticket: Ticket, now: float) -> list[ModelServer]:
        """Those that could serve the request and are not ejected; or raises a Refusal."""
        servers, call = self.pool.servers, ticket.call
        if servers and not (servers := self.pool.having(call.model, servers)):
            raise Refusal(404, f"no server has the model {call.model[:200]!r}; see /v1/models")
        if ticket.subset is not None:
            servers = [each for each in servers if is_listed(each, ticket.subset)]
        if call.refers_to and (keeper := self.pool.keeper_of(call.refers_to)) in servers:
            servers = [keeper]
        if ticket.failures:
            servers = [each for each in servers if each not in ticket.failures]
        if not servers:
            where = "the pool" if ticket.subset is None else "the gateway's subset"
            raise Refusal(503, f"there are no endpoints in {where}", reasons.NO_ENDPOINTS)
        return self.pool.healthy([each for each in servers if each.introduced] or servers, now)

    def _choose(self, ticket: Ticket, candidates: list[ModelServer], now: float) -> Decision:
        trusted = self._judge.trusted(candidates, ticket, now)
        try:
            return self._decide(ticket, trusted, now)
        except Refusal as refusal:
            if refusal.status != 429 or len(trusted) == len(candidates):
                raise
        return self._decide(ticket, candidates, now)  # the filters wanted one of the others

    def _dispatch(self, ticket: Ticket, now: float) -> None:
        try:
            decision = self._choose(ticket, self._candidates(ticket, now), now)
        except Refusal as refusal:
            self.tally.attempts["failure", ticket.tally.labels[1], "", "", ""] += 1
            self.refuse(ticket, refusal, now)
            return
        if self._reserve(ticket, decision, decision.picked[0], now):
            ticket.caller.dispatched(ticket)

    def _decide(self, ticket: Ticket, candidates: Sequence[Endpoint], now: float) -> Decision:
        request, decision, start = ticket.request, Decision(candidates), perf_counter()
        request.time, ticket.policy = now, self.policy if ticket.scheduled else self._anywhere
        names = request.id, request.model, request.target_model
        self._records.append(_Record(*names, request.priority, request.prompt_tokens, decision))
        try:
            ticket.policy.decide(request, decision)
            headers = request.headers
            conditional = "prefer" in headers and "if-available" in headers["prefer"].lower()
            if conditional and not request.cached_tokens[decision.picked[0]]:
                raise Refusal(412, "the chosen endpoint has none of this prompt cached")
        except Refusal as refusal:
            decision.refusal = refusal.message
            if refusal.status == 500:
                log.error("%s", refusal)
            raise
        finally:
            self.tally.scheduling.observe(perf_counter() - start)
        return decision

    def _reserve(self, ticket: Ticket, decision: Decision, picked: Endpoint, now: float) -> bool:
        """False if a plugin failed, in which case the ticket has been refused."""
        request, tally, server = ticket.request, self.tally, cast(ModelServer, picked)
        reader = cast(ModelServer, decision.prefill or server)
        cached = request.cached_tokens.get(reader, 0)
        uncached = request.prompt_tokens - cached
        ticket.shares.append(server.reserve(uncached if reader is server else 0))
        if reader is not server:
            ticket.shares.append(reader.reserve(uncached))
        ticket.output_tokens = ticket.policy.load.output_tokens(request)
        server.in_flight_tokens += ticket.output_tokens
        ticket.endpoint, ticket.decision = server, decision
        ticket.picked, ticket.reply, ticket.blamed = now, None, False
        ticket.tally.running += 1
        self.in_flight[ticket] = None

        target, port = ticket.tally.labels[1], str(server.location.port)
        tally.attempts["success", target, server.name, server.namespace, port] += 1
        if request.prompt_tokens:
            tally.hit_ratio.observe(cached / request.prompt_tokens)
            tally.hit_bytes.observe(cached * BYTES_PER_TOKEN)
        if decision.stages:
            tally.stages[target, decision.stages] += 1
        try:
            ticket.policy.post_schedule(request, server)
        except Refusal as refusal:
            log.error("%s", refusal)
            self.refuse(ticket, refusal, now)
            return False
        for observer in self.observers:
            observer.picked(ticket)
        return True

    def _release(self, ticket: Ticket, now: float) -> None:
        if not ticket.shares:
            return
        ticket.end_prefill()
        ticket.endpoint.release(ticket.shares.pop())
        ticket.endpoint.in_flight_tokens -= ticket.output_tokens
        ticket.tally.running -= 1
        del self.in_flight[ticket]
        response = ticket.reply.result() if ticket.reply else Response()
        response.seconds = now - ticket.picked
        ticket.request.time = now
        ticket.policy.post_response(ticket.request, ticket.endpoint, response)

    def _leave_queue(self, ticket: Ticket, outcome: str, now: float) -> None:
        self.queue.remove(ticket)
        ticket.tally.queue_outcomes[outcome].observe(now - ticket.arrived)

    def _expire(self, now: float) -> None:
        empty = not self.pool.servers
        while (ticket := self.queue.overdue(now, pool_is_empty=empty)) is not None:
            self._leave_queue(ticket, "EvictedTTL", now)
            if empty:
                refusal = Refusal(503, "no endpoint appeared in time", reasons.NO_ENDPOINTS)
            else:
                refusal = Refusal(429, "the pool stayed saturated", reasons.TTL_EXPIRED)
            self.refuse(ticket, refusal, now)

    def _evict(self, now: float) -> None:
        if not self.policy.config.flow_control.enable_eviction or now < self._next_eviction:
            return
        self._next_eviction = now + _EVICTION_PAUSE_SECONDS
        below = min(self.queue.highest_priority, 0)
        victims = [each for each in reversed(self.in_flight) if each.request.priority < below]
        if victims:
            victim = min(victims, key=lambda each: each.request.priority)
            message = "evicted to make room for a request of higher priority"
            self.refuse(victim, Refusal(429, message, reasons.EVICTED), now)
