"""What each answer says of its server, and whether the request should go to another."""

import math
from collections.abc import Iterable, Iterator

from moorage.routing import apis
from moorage.routing.health import DOUBT_SECONDS, STRIKES_TO_EJECT, Doubt, Evidence
from moorage.routing.pool import EndpointPool, ModelServer
from moorage.routing.stalls import StallWatch, silence
from moorage.routing.ticket import Ticket

# A request that crashes servers must not get to crash them all. Failed connections do not count.
_MAX_SENDS = 3
# Nor does looking for the server that has a model or a stored response, up to this many in all.
_MAX_TRIES = 32
_REJECTIONS_TO_CHECK = 2
# How many unchecked failures in a row turn a kind of request away from a server: usually, and
# while some client is known to be sending bad ones.
_TOLERANCE = 2
_TOLERANCE_IF_MIXED = 8


class Judge:
    def __init__(self, pool: EndpointPool) -> None:
        self._pool = pool
        self._stalls = StallWatch()
        self._doubted: set[ModelServer] = set()
        self._mixed_at: dict[int, float] = {}
        """When one server last failed some of each kind and served others."""

    def trusted(self, among: list[ModelServer], ticket: Ticket, now: float) -> list[ModelServer]:
        """Those that have room in their allowance, and have not just failed the like of this."""
        likeness, prompt = ticket.likeness, ticket.request.prompt
        mixed = now - self._mixed_at.get(likeness.kind, -math.inf) < DOUBT_SECONDS
        tolerance = _TOLERANCE_IF_MIXED if mixed else _TOLERANCE
        return [
            server
            for server in among
            if server.unanswered < (health := server.health).allowance
            and not (health.doubts and health.shuns(likeness, prompt, tolerance, now))
        ] or among

    def suspects(self, ticket: Ticket, status: int, now: float) -> bool:
        """Whether an answer with this status, 400 or above, may be the server's fault."""
        if status in apis.FAILED:
            return True
        # A bad request is the client's own affair, unless this server alone calls them all bad.
        health = ticket.endpoint.health
        health.reject(now)
        return (
            ticket.resendable
            and not ticket.failures
            and health.rejections > _REJECTIONS_TO_CHECK
            and any(
                each.health.answered_at >= health.rejecting_since for each in self._pool.servers
            )
        )

    def may_resend(self, ticket: Ticket, status: int, *, sent: bool) -> bool:
        """Count an attempt that has failed, and say whether another is allowed."""
        if not sent:
            return ticket.resendable and ticket.sends < _MAX_SENDS
        ticket.sends += not self._was_looking(ticket, status)
        safe = status in ticket.call.resend_after or status not in apis.FAILED
        within_limits = ticket.sends < _MAX_SENDS and len(ticket.failures) < _MAX_TRIES
        return ticket.resendable and safe and within_limits

    def doubt(self, ticket: Ticket, status: int, cause: str, now: float) -> Doubt | None:
        """The doubt that this attempt's failure casts on its server. `file` it after any resend."""
        if status == 404 and ticket.call.refers_to:
            return None
        evidence = Evidence.LACKS_MODEL if self._was_looking(ticket, status) else Evidence.UNCHECKED
        return Doubt(ticket.likeness, cause, now, evidence)

    def file(self, server: ModelServer, doubt: Doubt, ticket: Ticket, *, resent: bool) -> None:
        if doubt.evidence is Evidence.UNCHECKED:
            # If the same request has failed elsewhere too, it is the likelier culprit.
            earlier = [
                other
                for peer in self._doubted - {server}
                for other in peer.health.doubts
                if other.request == doubt.request
                and other.evidence in (Evidence.UNCHECKED, Evidence.SUGGESTIVE)
            ]
            for other in earlier:
                other.evidence = Evidence.SETTLED
            if resent:
                doubt.evidence = Evidence.RESENT
            elif earlier or ticket.sends > 1:
                doubt.evidence = Evidence.SETTLED
        server.health.doubt(doubt)
        self._doubted.add(server)

    def served(self, ticket: Ticket, now: float) -> None:
        """The first token has come."""
        server, kind, model = ticket.endpoint, ticket.likeness.kind, ticket.call.model
        server.heard_at = now
        server.health.succeed(now)
        if server.takes_adapters and model and server.models and model not in server.models:
            self._pool.served_unlisted(model)
        for peer, doubt in ticket.failures.items():
            if doubt is not None:
                peer.health.confirm(doubt, now - ticket.picked, now)
        if not self._doubted:
            return
        self._doubted = {each for each in self._pool.servers if each.health.doubts}
        # If this server fails some of the kind and serves others, they differ in the request.
        if mixed := server.health.has_failed(kind):
            recent = {k: at for k, at in self._mixed_at.items() if now - at < DOUBT_SECONDS}
            self._mixed_at = recent | {kind: now}
        for peer in self._doubted - {server}:
            if not mixed:
                peer.health.peer_served(kind, now)
            elif peer.health.has_failed(kind):
                peer.health.settle(kind)

    def prefilled(self, ticket: Ticket, reader: ModelServer, failure: str, now: float) -> None:
        """Another server reads the prompt after a failure, so its answer is the check."""
        if failure:
            doubt = ticket.failures[reader] = Doubt(
                ticket.likeness, failure, now, Evidence.UNCHECKED
            )
            self.file(reader, doubt, ticket, resent=True)
        else:
            reader.health.succeed(now)

    def stalled(self, tickets: Iterable[Ticket], now: float) -> Iterator[tuple[Ticket, Doubt]]:
        """Each request that a hung server holds, once: the next server is given its time."""
        for late in list(self._stalls.check(tickets, self._pool.servers, now)):
            for ticket in late:
                if not ticket.stalled and not ticket.ended:
                    ticket.stalled = True
                    grave = len(late) > 1 or ticket.resendable
                    yield ticket, self._silent(ticket, now, grave=grave)

    def abandoned(self, ticket: Ticket, now: float) -> None:
        """The client has left before the first token, perhaps because the server has hung."""
        if silence(ticket, now) > self._stalls.patience(ticket.request.prompt_tokens) / 2:
            self.file(ticket.endpoint, self._silent(ticket, now, grave=False), ticket, resent=False)

    @staticmethod
    def _silent(ticket: Ticket, now: float, *, grave: bool) -> Doubt:
        seconds, counted = silence(ticket, now), ticket.endpoint.counts_tokens
        strikes = STRIKES_TO_EJECT if grave or counted else 1
        # A whole reply may rightly take long at the peer, if we know that this server made none.
        whole = counted and not ticket.call.streamed and not ticket.request.has_media
        cause = f"it was silent for {seconds:.0f} s"
        within = math.inf if whole else seconds
        return Doubt(ticket.likeness, cause, now, Evidence.UNCHECKED, strikes, within)

    @staticmethod
    def _was_looking(ticket: Ticket, status: int) -> bool:
        model = ticket.call.model
        unlisted = model and not ticket.endpoint.lists(model)
        return status == 404 and bool(ticket.call.refers_to or unlisted)
