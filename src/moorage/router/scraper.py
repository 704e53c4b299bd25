"""Reading each endpoint's metrics: often while it has work, and seldom while it has none."""

import asyncio
import logging
import math
import ssl
from dataclasses import dataclass, replace
from functools import lru_cache
from time import monotonic

from moorage.objects.errors import InputError
from moorage.router.backend import Backend, describe_failure
from moorage.router.options import RouterOptions
from moorage.router.service import Service
from moorage.routing.gauges import Metric
from moorage.routing.plugins.saturation import UtilizationDetector
from moorage.routing.plugins.sources import MetricsSource
from moorage.routing.policy import RoutingPolicy
from moorage.routing.pool import ModelServer
from moorage.tls import client_context, pem_text

log = logging.getLogger("moorage.route")

_IDLE_SECONDS = 1.0
_TIMEOUT_SECONDS = 2.0
_INTRODUCTION_SECONDS = 0.01
# In a large busy pool the interval stretches, to keep scraping to about a tenth of a core.
_MOST_PER_SECOND = 400


@dataclass(slots=True)
class _Target:
    backend: Backend
    last: float = -math.inf
    busy: bool = False
    pending: bool = False
    scraped: bool = False
    problem: str = ""


def prepare_scraping(policy: RoutingPolicy, options: RouterOptions) -> None:
    """Apply the deprecated flags that name metrics, and check the source's files."""
    engines = policy.extractor.engines
    try:
        metrics = {name: Metric(spec) if spec else None for name, spec in options.metric_specs}
        engines["vllm"] = replace(engines["vllm"], **metrics)  # type: ignore[arg-type]
        if policy.metrics_source is not None:
            _tls_context(policy.metrics_source)
    except (ValueError, OSError) as error:
        raise InputError(f"cannot scrape metrics as configured: {error}") from None


@lru_cache(maxsize=16)
def _tls_context(source: MetricsSource) -> ssl.SSLContext:
    given = source.parameters
    key_path = given.client_key_path or given.client_cert_path
    pems = [pem_text(b"", path) for path in (given.ca_cert_path, given.client_cert_path, key_path)]
    return client_context(*pems, verify=not given.insecure_skip_verify)


class Scraper:
    def __init__(self, service: Service, options: RouterOptions) -> None:
        self._service = service
        self._options = options
        self._targets: dict[ModelServer, _Target] = {}
        self._source: MetricsSource | None = None

    async def run(self) -> None:
        try:
            while True:
                source = self._service.dispatcher.policy.metrics_source
                if source is not self._source:
                    self._source = source
                    self._keep([])
                interval = max(
                    self._options.scrape_seconds, source.parameters.interval if source else 0
                )
                if source is not None:
                    self._start_due(source, interval)
                else:
                    for server in self._service.pool.servers:
                        server.miss_report(monotonic(), 0)
                self._service.model_lists.read_due(monotonic())
                await asyncio.sleep(interval if self._introduce() else _INTRODUCTION_SECONDS)
        finally:
            self._keep([])

    def _introduce(self) -> bool:
        """Let in those that have been asked for their metrics and models. True if all have."""
        newcomers = [each for each in self._service.pool.servers if not each.introduced]
        for server in newcomers:
            scraped = server not in self._targets or self._targets[server].scraped
            server.introduced = scraped and server not in self._service.model_lists.pending
        return not newcomers

    def _keep(self, servers: list[ModelServer]) -> None:
        for server in self._targets.keys() - servers:
            self._targets.pop(server).backend.close()

    def _start_due(self, source: MetricsSource, interval: float) -> None:
        servers, now = self._service.pool.servers, monotonic()
        self._keep(servers)
        working = {each for each in servers if each.in_flight or each.waiting or each.running}
        often = max(interval, len(working) / _MOST_PER_SECOND) - interval / 2
        seldom = max(_IDLE_SECONDS, len(servers) / _MOST_PER_SECOND)
        for server in servers:
            target = self._targets.get(server) or self._add(server, source)
            eager = (target.busy or server in working) and not target.problem
            if not target.pending and now - target.last >= (often if eager else seldom):
                target.pending, target.last, target.busy = True, now, server in working
                self._service.in_background(self._scrape(server, target, source))

    def _add(self, server: ModelServer, source: MetricsSource) -> _Target:
        place, scheme = server.location, source.parameters.scheme
        secure = place.tls if scheme is None else scheme == "https"
        backend = Backend(place.host, place.port, _tls_context(source) if secure else None)
        self._targets[server] = _Target(backend)
        return self._targets[server]

    async def _scrape(self, server: ModelServer, target: _Target, source: MetricsSource) -> None:
        dispatcher = self._service.dispatcher
        try:
            problem = await self._read(server, target, source.parameters.path)
        except OSError as error:
            problem, now = describe_failure(error), monotonic()
            if isinstance(error, ConnectionRefusedError):
                server.health.lose(problem, now)
                server.restarted()
            elif (
                isinstance(error, TimeoutError) and server.engine and server.heard_at < target.last
            ):
                server.health.lose("it has stopped answering", now)
        finally:
            target.pending, target.scraped = False, True
        if problem:
            dispatcher.tally.poll_errors += 1
            server.miss_report(monotonic(), self._staleness(dispatcher.policy))
            if not target.problem:
                log.warning("no metrics from %s, so counting locally: %s", server.name, problem)
        target.problem = problem

    async def _read(self, server: ModelServer, target: _Target, path: str) -> str:
        """Returns what went wrong, if anything."""
        status, page = await target.backend.fetch(path.encode(), timeout=_TIMEOUT_SECONDS)
        server.health.reach()
        if status != 200:
            return f"{path} answered {status}"
        found = self._service.dispatcher.policy.extractor.read(page, server.labels, server.engine)
        if found is None:
            return f"{path} has no metric of any engine that we know"
        server.engine, reading = found
        server.observe(reading, monotonic())
        return ""

    def _staleness(self, policy: RoutingPolicy) -> float:
        detector = policy.detector
        if isinstance(detector, UtilizationDetector):
            return (
                detector.parameters.metrics_staleness_threshold or self._options.staleness_seconds
            )
        return self._options.staleness_seconds
