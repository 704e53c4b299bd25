"""The endpoints of a pool: their load, their health, and what each request holds of them."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from moorage.routing.config import Count
from moorage.routing.endpoint import Endpoint
from moorage.routing.gauges import Reading
from moorage.routing.health import Health
from moorage.routing.models import ModelList

_MAX_STORED = 200_000
_MAX_ON_DEMAND = 10_000


@dataclass(frozen=True)
class Location:
    """Where an endpoint is, as discovery found it."""

    name: str
    host: str
    port: int
    namespace: str = "default"
    labels: Mapping[str, str] = field(default_factory=dict)
    tls: bool = False
    uid: str = ""
    rank: int = 0
    """Which of its pod's ports this is."""

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class ModelServer(Endpoint):
    """An endpoint with the bookkeeping that plugins do not see."""

    def __init__(self, location: Location) -> None:
        super().__init__(
            location.name, location.address, namespace=location.namespace, labels=location.labels
        )
        self.location = location
        self.stale = True
        """Whether `waiting` and `running` are local counts, for want of a report."""
        self.updated = float("-inf")
        self.health = Health(location.name)
        self.introduced = True
        """False while the router has yet to ask it for its metrics and its models."""
        self.engine = ""
        self.models: ModelList | None = None
        """None if its list cannot be read, and so it may have any."""
        self.listed_at = -math.inf
        self.takes_adapters = False
        self.heard_at = -math.inf
        """When it last sent a token, or its metrics last showed work."""
        self.counts_tokens = False
        """Whether its metrics would show any work at all."""
        self.reports_work = False
        self.unanswered = 0
        """This router's requests whose reply has not begun."""
        self._others = Load()
        self._progress: tuple[float | None, float | None] = None, None
        self._reports = 0
        self._started: float | None = None

    def observe(self, reading: Reading, now: float) -> None:
        """Take in a scrape. What it lacks keeps its last value."""
        self.updated, self.stale = now, False
        self._reports += 1
        if reading.waiting is not None:
            self.waiting = reading.waiting
        if reading.running is not None or reading.waiting is not None:
            # The page may have been written before our latest requests arrived.
            self.running = max(reading.running or 0, self.in_flight - self.waiting)
        if reading.kv_usage is not None:
            self.kv_usage = reading.kv_usage
        if reading.block_tokens:
            self.block_tokens = reading.block_tokens
        if reading.blocks:
            self.cache_tokens = reading.blocks * self.block_tokens
        if reading.adapters:
            self.active_adapters, self.waiting_adapters, self.max_adapters = reading.adapters
        if reading.attributes:
            self.attributes = {**self.attributes, **reading.attributes}
        if reading.started is not None:
            if self._started not in (None, reading.started):
                self.restarted()
            self._started = reading.started
        self.takes_adapters, self.counts_tokens = reading.takes_adapters, reading.tokens is not None
        self.reports_work = bool(reading.waiting or reading.running)
        if (progress := (reading.tokens, reading.kv_usage)) != self._progress:
            self._progress, self.heard_at = progress, now

    def restarted(self) -> None:
        """Its cache is empty, and it may have other models."""
        self.state.clear()
        self.listed_at = -math.inf

    def lists(self, model: str) -> bool:
        return model in (self.models or ()) or model in self.active_adapters

    def own_load(self) -> "Load":
        others = self._others
        return Load(
            self.in_flight - others.requests, self.in_flight_tokens - others.tokens, self.unanswered
        )

    def count_others(self, load: "Load") -> None:
        """Take in what the other routers together have in flight here."""
        before, self._others = self._others, load
        self.in_flight += load.requests - before.requests
        self.in_flight_tokens += load.tokens - before.tokens
        if self.stale:
            self._count_locally()

    def miss_report(self, now: float, staleness: float) -> None:
        """A scrape failed. Once the last report is too old, count for ourselves."""
        if now - self.updated > staleness:
            self.stale, self.kv_usage = True, 0.0
            self._count_locally()

    def reserve(self, tokens: int) -> "LoadShare":
        self.in_flight += 1
        self.in_flight_tokens += tokens
        self.unanswered += 1
        self.waiting += 1
        return LoadShare(self, tokens, self._reports)

    def begin(self, share: "LoadShare") -> None:
        """The reply has begun, so the prompt has been read."""
        if share.begun:
            return
        share.begun = True
        self.in_flight_tokens -= share.tokens
        self.unanswered -= 1
        if self.stale:
            self._count_locally()
        elif self.waiting and (share.reports == self._reports or self.waiting > self.unanswered):
            self.waiting -= 1
            self.running += 1

    def release(self, share: "LoadShare") -> None:
        self.begin(share)
        self.in_flight -= 1
        if self.stale:
            self._count_locally()
        elif self.running:
            self.running -= 1

    def _count_locally(self) -> None:
        self.waiting = self.unanswered + self._others.unanswered
        self.running = self.in_flight - self.waiting


class Load(Struct, frozen=True, array_like=True, gc=False):
    """What routers have in flight on one server."""

    requests: Count = 0
    tokens: Count = 0
    unanswered: Count = 0


class LoadShare(Struct, eq=False):
    """One request's share of an endpoint's load."""

    server: ModelServer
    tokens: int
    reports: int
    begun: bool = False


class EndpointPool:
    def __init__(self, locations: Iterable[Location] = ()) -> None:
        self.servers: list[ModelServer] = []
        self._keepers: OrderedDict[int, str] = OrderedDict()
        self._on_demand: set[str] = set()
        self.replace(locations)

    def replace(self, locations: Iterable[Location]) -> None:
        """Make these the servers. Those that stay keep their load and their state."""
        known = {_identity(server.location): server for server in self.servers}
        servers: dict[str, ModelServer] = {}
        for location in locations:
            server = known.get(_identity(location)) or ModelServer(location)
            server.location, server.labels = location, location.labels
            servers[server.address] = server
        self.servers = list(servers.values())

    def healthy(self, among: list[ModelServer], now: float) -> list[ModelServer]:
        """Those not ejected; or all, when that leaves none, since trying beats refusing."""
        return [server for server in among if server.health.ejected_until <= now] or among

    def having(self, model: str, among: list[ModelServer]) -> list[ModelServer]:
        """Those that list the model, cannot be asked, or may load it as an adapter."""
        if not model:
            return among
        found = [each for each in among if each.models is None or each.lists(model)]
        if len(found) == len(among):
            return found
        bases = {each.models.get(model) for each in found if each.models is not None}
        if bases and model not in self._on_demand:
            return found
        return found + [
            each
            for each in among
            if each.takes_adapters
            and each not in found
            and (bases <= {None} or not bases.isdisjoint(each.models or ()))
        ]

    def served_unlisted(self, model: str) -> None:
        """A server has loaded this adapter on demand, so others of the same base model may too."""
        if len(self._on_demand) < _MAX_ON_DEMAND:
            self._on_demand.add(model)

    def remember(self, digest: int, address: str) -> None:
        """That server has stored what has the id with this `id_digest`."""
        self._keepers[digest] = address
        if len(self._keepers) > _MAX_STORED:
            self._keepers.popitem(last=False)

    def keeper_of(self, stored_id: str) -> ModelServer | None:
        return self.find(self._keepers.get(id_digest(stored_id), ""))

    def find(self, address: str) -> ModelServer | None:
        return next((server for server in self.servers if server.address == address), None)


def id_digest(stored_id: str) -> int:
    """Whoever has an id can read what is stored under it, so the id itself is never shared."""
    return xxh3_64_intdigest(stored_id.encode())


def _identity(location: Location) -> tuple[object, ...]:
    return location.namespace, location.name, location.uid, location.address, location.tls


def is_listed(endpoint: Endpoint, addresses: frozenset[str]) -> bool:
    """Whether `addresses`, each with or without a port, include the endpoint."""
    host = endpoint.address.rpartition(":")[0]
    return not addresses.isdisjoint((endpoint.address, host, host.strip("[]")))
