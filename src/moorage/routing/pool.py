"""The endpoints of a pool: their load, their health, and what each request holds of them."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from moorage.routing.endpoint import Endpoint
from moorage.routing.gauges import Reading

log = logging.getLogger("moorage.route")

_FAILURES_TO_EJECT = 3
_FIRST_EJECTION_SECONDS = 2.0
_LONGEST_EJECTION_SECONDS = 30.0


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
        self.ejected_until = 0.0
        self.unreachable = False
        self._failures = 0
        self._ejection_seconds = _FIRST_EJECTION_SECONDS
        self._reports = 0
        self._unbegun = 0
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
                self.state.clear()
            self._started = reading.started

    def miss_report(self, now: float, staleness: float) -> None:
        """A scrape failed. Once the last report is too old, count for ourselves."""
        if now - self.updated > staleness:
            self.stale, self.kv_usage = True, 0.0
            self._count_locally()

    def reserve(self, tokens: int) -> "LoadShare":
        self.in_flight += 1
        self.in_flight_tokens += tokens
        self._unbegun += 1
        self.waiting += 1
        return LoadShare(self, tokens, self._reports)

    def begin(self, share: "LoadShare") -> None:
        """The reply has begun, so the prompt has been read."""
        if share.begun:
            return
        share.begun = True
        self.in_flight_tokens -= share.tokens
        self._unbegun -= 1
        if self.stale:
            self._count_locally()
        elif self.waiting and (share.reports == self._reports or self.waiting > self._unbegun):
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
        self.waiting, self.running = self._unbegun, self.in_flight - self._unbegun

    def succeed(self) -> None:
        self._failures, self._ejection_seconds = 0, _FIRST_EJECTION_SECONDS
        self.reach()

    def fail(self, now: float, cause: str, *, unreachable: bool = False) -> None:
        """Count a failure. Several in a row, or one failed connection, eject the endpoint."""
        self._failures += 1
        if now < self.ejected_until or not (unreachable or self._failures >= _FAILURES_TO_EJECT):
            return
        if not self.unreachable:
            log.warning("%s is ejected: %s", self.name, cause)
        if unreachable:
            self.unreachable = True
            self.state.clear()  # it will come back with an empty cache
        self.ejected_until = now + self._ejection_seconds
        self._ejection_seconds = min(2 * self._ejection_seconds, _LONGEST_EJECTION_SECONDS)

    def reach(self) -> None:
        """The server answered, so an ejection for being unreachable is over."""
        if self.unreachable:
            log.info("%s is back", self.name)
            self.unreachable, self.ejected_until = False, 0.0
            self.succeed()


class LoadShare(Struct, eq=False):
    """One request's share of an endpoint's load."""

    server: ModelServer
    tokens: int
    reports: int
    begun: bool = False


class EndpointPool:
    def __init__(self, locations: Iterable[Location] = ()) -> None:
        self.servers: list[ModelServer] = []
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
        return [server for server in among if server.ejected_until <= now] or among

    def find(self, address: str) -> ModelServer | None:
        return next((server for server in self.servers if server.address == address), None)


def _identity(location: Location) -> tuple[object, ...]:
    return location.namespace, location.name, location.uid, location.address, location.tls


def is_listed(endpoint: Endpoint, addresses: frozenset[str]) -> bool:
    """Whether `addresses`, each with or without a port, include the endpoint."""
    host = endpoint.address.rpartition(":")[0]
    return not addresses.isdisjoint((endpoint.address, host, host.strip("[]")))
