"""Noticing that a server has hung, long before any timeout would.

A server is silent while it has requests to answer, sends nothing to any of them, and its metrics
show no work. It has stalled when that lasts several times as long as any recent silence in the pool
that ended well.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from moorage.routing.pool import ModelServer
from moorage.routing.ticket import Ticket

_LEAST_SECONDS = 2.0
_TIMES_THE_USUAL = 4
_HALF_LIFE_SECONDS = 300.0
# Nothing shows while a prompt is read, so each is allowed for at a slow server's pace.
_TOKENS_PER_SECOND = 2000


class StallWatch:
    def __init__(self) -> None:
        self._usual = 0.0
        self._checked = 0.0
        self._silences: dict[ModelServer, tuple[float, float]] = {}
        """At the last check: when each server was last heard, and how long it had been silent."""

    def patience(self, prompt_tokens: int) -> float:
        seconds = max(_LEAST_SECONDS, _TIMES_THE_USUAL * self._usual)
        return seconds + prompt_tokens / _TOKENS_PER_SECOND

    def check(
        self, tickets: Iterable[Ticket], servers: Sequence[ModelServer], now: float
    ) -> Iterator[list[Ticket]]:
        """The requests that each stalled server has kept waiting. Call several times a second."""
        waiting: defaultdict[ModelServer, list[Ticket]] = defaultdict(list)
        for ticket in tickets:
            server = ticket.endpoint
            if ticket.reply is not None and ticket.reply.last_time is not None:
                server.heard_at = max(server.heard_at, ticket.reply.last_time)
            elif ticket.scheduled and ticket.decision.prefill is None:
                waiting[server].append(ticket)
        self._learn(waiting, now)
        # While nobody answers, there is nothing to say how long an answer should take.
        answering = [each for each in servers if each.health.answered_at > -math.inf]
        for server, kept in waiting.items():
            if server.health.unreachable or any(each is not server for each in answering):
                patience = self.patience(max(each.request.prompt_tokens for each in kept))
                late = [each for each in kept if silence(each, now) > patience]
                if len(late) > 1 or (late and _should_show(late[0])):
                    yield late

    def _learn(self, waiting: dict[ModelServer, list[Ticket]], now: float) -> None:
        self._usual *= 0.5 ** ((now - self._checked) / _HALF_LIFE_SECONDS)
        self._checked = now
        for server, (heard_at, seconds) in self._silences.items():
            if server.heard_at > heard_at and server.health.allowance == math.inf:
                self._usual = max(self._usual, seconds)
        self._silences = {
            server: (server.heard_at, silence(kept[0], now))
            for server, kept in waiting.items()
            if not server.health.unreachable
        }


def silence(ticket: Ticket, now: float) -> float:
    return now - max(ticket.picked, ticket.endpoint.heard_at)


def _should_show(ticket: Ticket) -> bool:
    """Whether work on this one request would be seen. One long reply, not streamed, may not be."""
    server = ticket.endpoint
    if ticket.call.streamed or server.health.unreachable or server.health.allowance == 1:
        return True
    return not server.stale and (server.counts_tokens or not server.reports_work)
