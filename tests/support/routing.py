"""A dispatcher with no I/O around it, for tests of the request pipeline."""

import json

from moorage.routing.config import Config, convert, read_config
from moorage.routing.dispatcher import Dispatcher
from moorage.routing.gauges import Reading
from moorage.routing.policy import RoutingPolicy
from moorage.routing.pool import EndpointPool, Location
from moorage.routing.presets import PRESETS, preset
from moorage.routing.refusal import Refusal
from moorage.routing.request import Request


def policy(config="default", classes=(), tally=None):
    """From a preset's name, YAML, or a list of plugins, each a type or a (type, parameters)."""
    if isinstance(config, list):
        pairs = [(each, {}) if isinstance(each, str) else each for each in config]
        plugins = [{"type": kind, "parameters": parameters} for kind, parameters in pairs]
        config = convert({"plugins": plugins}, Config)
    else:
        config = preset(config) if config in PRESETS else read_config(config, "config.yaml")
    return RoutingPolicy(config, "config.yaml", classes, tally)


class Sent:
    """A request, and what became of it."""

    def __init__(self, rig):
        self.rig = rig
        self.to = self.refusal = self.ticket = None
        self.tried = ""

    def dispatched(self, ticket):
        self.to = ticket.endpoint.name
        self.tried += self.to
        self.rig.order.append(self)

    def refused(self, refusal):
        self.refusal = refusal

    @property
    def outcome(self):
        return (self.refusal.status, self.refusal.reason) if self.refusal else self.to

    @property
    def request(self):
        return self.ticket.request

    @property
    def scores(self):
        return list(self.ticket.decision.primary.totals)

    @property
    def survivors(self):
        survivors = self.ticket.decision.primary.survivors if self.to else ()
        return "".join(each.name for each in survivors)

    def begin(self):
        self.ticket.open_reply(200, "text/event-stream")
        self.rig.dispatcher.see(self.ticket, b"data: {}\n\n", self.rig.now)
        return self

    def fail(self, status):
        """The server answers so. Returns whether that answer reaches the client."""
        dispatcher, now = self.rig.dispatcher, self.rig.now
        if passed_on := dispatcher.answered(self.ticket, status, "", now):
            dispatcher.see(self.ticket, b"{}", now)
            dispatcher.end(self.ticket, now)
        return passed_on

    def finish(self, **usage):
        if self.ticket.reply is None:
            self.begin()
        self.rig.dispatcher.see(self.ticket, json.dumps({"usage": usage}).encode(), self.rig.now)
        self.rig.dispatcher.end(self.ticket, self.rig.now)
        return self


class Rig:
    """Endpoints are named a, b, c... Each keyword gives one attribute's value for each of them."""

    def __init__(self, config="default", count=None, classes=(), **columns):
        count = len(next(iter(columns.values()), "abc")) if count is None else count
        self.pool = EndpointPool(
            Location(chr(97 + i), f"10.0.0.{i + 1}", 8000) for i in range(count)
        )
        self.dispatcher = Dispatcher(policy(config, classes), self.pool, seed=1)
        self.now = 0.0
        self.resendable = True
        """As in the proxy. Behind a gateway it is not."""
        self.order = []
        for server in self.pool.servers:
            server.observe(Reading(waiting=0, running=0), 0)
        for name, values in columns.items():
            for server, value in zip(self.pool.servers, values, strict=True):
                setattr(server, name, value)

    def __getitem__(self, name):
        return next(server for server in self.pool.servers if server.name == name)

    def send(self, prompt="hi", *, priority=None, only=None, headers=None, path=None, **fields):
        body = json.dumps({"model": "m", "prompt": prompt, **fields}).encode()
        sent = Sent(self)
        request = Request(id=f"r{len(self.order)}", body=body, headers=headers or {})
        request.path = path or request.path
        try:
            sent.ticket = self.dispatcher.open(request, sent, self.now)
        except Refusal as refusal:
            sent.refusal = refusal
            return sent
        sent.ticket.resendable = self.resendable
        if priority is not None:
            request.priority = priority
        if only is not None:
            sent.ticket.subset = frozenset(self[name].address for name in only)
        self.dispatcher.submit(sent.ticket, self.now)
        return sent

    def wait(self, seconds=0.001):
        self.now += seconds
        self.dispatcher.pump(self.now)
        self.dispatcher.check_stalls(self.now)

    @property
    def ejected(self):
        servers = self.pool.servers
        return "".join(each.name for each in servers if each.health.ejected_until > self.now)

    @property
    def idle(self):
        counts = [(each.in_flight, each.in_flight_tokens) for each in self.pool.servers]
        return not any(map(any, counts)) and not self.dispatcher.in_flight


def text(tokens, letter="x"):
    return letter * (4 * tokens)
