"""Replaying a request trace through a routing policy and simulated servers, on virtual time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from moorage.objects.errors import InputError, MoorageError
from moorage.offline.simulation.serving.batching import Generation, Hardware, SimulatedServer
from moorage.offline.simulation.serving.traces import Trace
from moorage.routing.dispatcher import Dispatcher
from moorage.routing.policy import RoutingPolicy
from moorage.routing.pool import EndpointPool, Location, ModelServer
from moorage.routing.refusal import Refusal
from moorage.routing.request import BYTES_PER_TOKEN, Request
from moorage.routing.ticket import Ticket

_SCRAPE_SECONDS = 0.05
_PUMP_SECONDS = 0.005
_NEXT_TIME = attrgetter("next_time")
_MODEL = "simulated"
_USAGE = b'"usage":{"prompt_tokens":%d,"completion_tokens":%d,"cached_tokens":%d}'


@dataclass(frozen=True)
class Replayed:
    """Simulated figures. Times are in seconds, and describe the requests that were served."""

    requests: int
    refused: int
    ttft_p50: float
    ttft_p90: float
    ttft_p99: float
    latency_p50: float
    latency_p90: float
    cache_hit_ratio: float
    """Cached prompt tokens over all prompt tokens."""
    output_tokens_per_second: float


def replay(
    trace: Trace,
    policy: RoutingPolicy,
    servers: Sequence[Hardware] = (Hardware(),) * 8,
    *,
    speed: float = 1.0,
    seed: int = 0,
) -> Replayed:
    """Run the trace, `speed` times as fast as it was recorded, through a policy not yet used."""
    if not servers or not 0 < speed < math.inf:
        raise InputError("a replay needs at least one server, and a speed above 0")
    run = _Run(policy, servers, seed)
    start = trace.arrivals[0].timestamp
    for index, arrival in enumerate(trace.arrivals):
        run.advance((arrival.timestamp - start) / 1000 / speed)
        run.arrive(index, trace.prompt(index), max(arrival.output_length, 1))
    run.advance(math.inf)
    return run.result(len(trace.arrivals))


class _Client:
    """Stands where the proxy would, for one request."""

    ticket: Ticket

    def __init__(self, run: "_Run", job: Generation) -> None:
        self.run = run
        self.job = job
        self.server: SimulatedServer | None = None

    def dispatched(self, ticket: Ticket) -> None:
        run, server = self.run, self.run.servers[ticket.endpoint]
        run.changed.update(run.servers[share.server] for share in ticket.shares)
        if server.fits(ticket.request.prompt_tokens, self.job.output_tokens):
            self.server, run.clients[self.job] = server, self
            server.submit(self.job, run.now)
        else:
            run.dispatcher.end(ticket, run.now, error="ModelServerError")

    def refused(self, refusal: Refusal) -> None:
        if refusal.status == 500:
            raise MoorageError(refusal.message)
        if self.server is not None:
            self.server.cancel(self.job)
            self.run.changed.add(self.server)
            del self.run.clients[self.job]


class _Run:
    def __init__(self, policy: RoutingPolicy, servers: Sequence[Hardware], seed: int) -> None:
        pool = EndpointPool(
            Location(f"server-{i}", f"server-{i}", 8000) for i in range(len(servers))
        )
        self.dispatcher = Dispatcher(policy, pool, seed=seed)
        self.servers: dict[ModelServer, SimulatedServer] = dict(
            zip(pool.servers, map(SimulatedServer, servers), strict=True)
        )
        self._members = {server: member for member, server in self.servers.items()}
        self.changed = set(self._members)
        """The servers whose next report may differ from their last."""
        self.clients: dict[Generation, _Client] = {}
        self.now = 0.0
        self._scraped = -math.inf
        self._served: list[tuple[float, float, int, int, int]] = []

    def arrive(self, index: int, prompt: bytes, output_tokens: int) -> None:
        request = Request(id=str(index), path="/", model=_MODEL, prompt=prompt, body=prompt)
        request.target_model, request.prompt_tokens = _MODEL, len(prompt) // BYTES_PER_TOKEN
        client = _Client(self, Generation(prompt, output_tokens))
        client.ticket = self.dispatcher.open(request, client, self.now)
        self.dispatcher.submit(client.ticket, self.now)

    def advance(self, until: float) -> None:
        while True:
            server = min(self.servers.values(), key=_NEXT_TIME)
            # Nothing in the queue can change while every server is idle, except by expiring.
            waits = self.dispatcher.queue and (
                server.next_time < math.inf or self.dispatcher.policy.config.flow_control.ttl
            )
            pump = self.now + _PUMP_SECONDS if waits else math.inf
            moment = min(server.next_time, pump, until)
            if moment == math.inf:
                return
            self._scrape(moment)
            self.now = moment
            if moment == server.next_time:
                self._step(server)
            elif moment == until:
                return
            if self.dispatcher.queue:
                self.dispatcher.pump(moment)

    def _scrape(self, moment: float) -> None:
        """Nothing has changed since the last event, so the latest scrape before `moment` is due."""
        due = moment // _SCRAPE_SECONDS * _SCRAPE_SECONDS
        if due > self._scraped:
            self._scraped = due
            for server in self.changed:
                self._members[server].observe(server.reading(), due)
            self.changed.clear()

    def _step(self, server: SimulatedServer) -> None:
        begun, ended = server.step(max_stride=1 << 30)
        self.changed.add(server)
        for job in begun:
            ticket = self.clients[job].ticket
            self.changed.update(self.servers[share.server] for share in ticket.shares)
            ticket.open_reply(200, "text/event-stream")
            self.dispatcher.see(ticket, b"", self.now)
        for job in ended:
            ticket = self.clients.pop(job).ticket
            assert ticket.reply is not None
            assert ticket.reply.last_time is not None
            counts = job.prompt_tokens, job.output_tokens, job.cached_tokens
            times = ticket.reply.last_time - ticket.arrived, self.now - ticket.arrived
            self._served.append((*times, *counts))
            self.dispatcher.see(ticket, _USAGE % counts, self.now)
            self.dispatcher.end(ticket, self.now)

    def result(self, requests: int) -> Replayed:
        ttft, latency, prompt, output, cached = np.array(self._served or [(0,) * 5]).T
        p50, p90, p99 = np.percentile(ttft, (50, 90, 99)).tolist()
        return Replayed(
            requests=requests,
            refused=requests - len(self._served),
            ttft_p50=p50,
            ttft_p90=p90,
            ttft_p99=p99,
            latency_p50=float(np.percentile(latency, 50)),
            latency_p90=float(np.percentile(latency, 90)),
            cache_hit_ratio=float(cached.sum() / max(prompt.sum(), 1)),
            output_tokens_per_second=float(output.sum() / (self.now or 1)),
        )
