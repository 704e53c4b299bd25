"""Putting the router together, reloading its configuration, and draining it."""

import asyncio
import gc
import logging
import resource
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from moorage import lifetime as lifetimes
from moorage.kube.files import follow
from moorage.lifetime import Lifetime
from moorage.objects.documents import read_file
from moorage.objects.errors import InputError, MoorageError
from moorage.router.discovery_cluster import follow_cluster
from moorage.router.discovery_files import parse_endpoint, read_catalog, read_endpoints
from moorage.router.kv_events import KvEventFollower
from moorage.router.options import Options
from moorage.router.pages import Pages
from moorage.router.proxy import Proxy
from moorage.router.scraper import Scraper, prepare_scraping
from moorage.router.service import Service
from moorage.routing.config import read_config
from moorage.routing.policy import RoutingPolicy, load_plugins
from moorage.routing.presets import preset
from moorage.routing.tally import Tally
from moorage.web.server import Address, serve

if TYPE_CHECKING:
    from moorage.router.grpc_server import ExtProcServer

log = logging.getLogger("moorage.route")

_DRAIN_POLL_SECONDS = 0.02
_NO_ENDPOINTS = (
    "say where the model servers are, with --endpoint URL, --endpoints-file, --pool-name or "
    "--endpoint-selector; or try --pretend 4"
)


@dataclass
class Router:
    """A running router, and the addresses that it got."""

    service: Service
    proxy: Address | None = None
    ext_proc: Address | None = None
    health: Address | None = None
    metrics: Address | None = None


def run_router(options: Options) -> None:
    """Run until a signal."""
    # Each request in flight takes two sockets, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    async def start(lifetime: Lifetime) -> None:
        await start_router(lifetime, options)
        gc.freeze()  # so that no later collection walks the modules
        gc.set_threshold(10_000)  # no cycle holds a request that has ended

    lifetimes.serve(start, deadline=options.drain_seconds + lifetimes.DEADLINE_SECONDS)


async def start_router(lifetime: Lifetime, options: Options) -> Router:
    """Start everything. Stopping `lifetime` first drains the requests in flight."""
    # Made first, so that plugins outlast every request, even plugins that a reload brings.
    policies = _Policies(lifetime.child("plugins"), options)
    service = Service(lifetime, *await policies.first())
    router = Router(service)
    leadership = await _discover(lifetime, service, options)
    policies.reload_into(lifetime, service)
    lifetime.spawn("scraping", Scraper(service, options).run())
    lifetime.spawn("KV events", KvEventFollower(service).run())

    pool_name = (options.cluster.name if options.cluster else "") or "default"
    if options.metrics is not None:
        pages = Pages(service, pool_name, for_operators=True)
        router.metrics = await serve(lifetime, options.metrics, pages.routes())
        log.info("metrics are at http://%s/metrics", router.metrics)
    ext_proc = proxy = None
    if options.grpc is not None:
        from moorage.router.grpc_server import ExtProcServer  # slow to import

        elected = options.cluster is not None and options.cluster.leader_election
        ext_proc = ExtProcServer(service, options.grpc, options.limits, elected=elected)
        router.ext_proc, router.health = await ext_proc.start(lifetime)
        log.info("ext_proc is at %s, and gRPC health at %s", router.ext_proc, router.health)
    if options.listen is not None:
        pages = Pages(service, pool_name, for_operators=options.metrics is None)
        proxy = Proxy(service, pages, options.limits)
        router.proxy = await proxy.start(lifetime, options.listen)
        log.info("the proxy is at http://%s/v1", router.proxy)

    seconds = options.drain_seconds
    lifetime.defer(
        "draining",
        lambda: _drain(service, leadership, proxy, ext_proc, seconds),
        timeout=seconds + 5,
    )
    return router


async def _drain(
    service: Service,
    leadership: Lifetime | None,
    proxy: Proxy | None,
    ext_proc: "ExtProcServer | None",
    seconds: float,
) -> None:
    service.draining, deadline = True, monotonic() + seconds
    if proxy is not None:
        proxy.stop_accepting()
    if leadership is not None:
        await leadership.stop()
    while any(server.busy for server in (proxy, ext_proc) if server is not None):
        if monotonic() > deadline:
            log.warning("ending the requests that have outlasted --drain-timeout")
            break
        await asyncio.sleep(_DRAIN_POLL_SECONDS)


async def _discover(lifetime: Lifetime, service: Service, options: Options) -> Lifetime | None:
    """Start whatever fills the pool and the catalog. Returns the lifetime of any lease."""
    if options.objects_file is not None:

        def set_catalog(data: bytes, source: str) -> None:
            service.dispatcher.catalog = read_catalog(data, source)

        _read_and_follow(lifetime, options.objects_file, set_catalog)
    if options.cluster is not None:
        return await follow_cluster(lifetime, service, options.cluster)

    fixed = [parse_endpoint(url) for url in options.endpoints]
    if options.start_servers is not None:
        fixed += await options.start_servers(lifetime)

    def set_endpoints(data: bytes, source: str) -> None:
        service.set_endpoints(fixed + read_endpoints(data, source))

    plugin = service.dispatcher.policy.discovery
    if options.endpoints_file is not None:
        _read_and_follow(lifetime, options.endpoints_file, set_endpoints)
    elif fixed:
        service.set_endpoints(fixed)
    elif plugin is not None:
        given = plugin.parameters
        _read_and_follow(lifetime, Path(given.path), set_endpoints, watch=given.watch_file)
    else:
        raise InputError(_NO_ENDPOINTS)
    return None


def _read_and_follow(
    lifetime: Lifetime, path: Path, apply: Callable[[bytes, str], None], *, watch: bool = True
) -> None:
    """A file that is wrong at the start is an error; later, its last good content stays."""

    def changed(data: bytes | InputError) -> None:
        try:
            if isinstance(data, InputError):
                raise data
            apply(data, str(path))
        except InputError as error:
            log.error("keeping what the file said before: %s", error)

    data = read_file(path)
    apply(data, str(path))
    if watch and path.is_file():
        lifetime.spawn(f"watch of {path}", follow(path, data, changed))


class _Policies:
    """Builds each version of the configuration beside the one in use."""

    def __init__(self, lifetime: Lifetime, options: Options) -> None:
        self._lifetime = lifetime
        self._options = options
        self._classes = load_plugins(options.plugin_files)
        self._tally = Tally()
        self._data = read_file(options.config_file) if options.config_file else None

    async def first(self) -> tuple[RoutingPolicy, Lifetime]:
        return await self._build(self._options.config_text or self._data)

    def reload_into(self, lifetime: Lifetime, service: Service) -> None:
        path, versions = self._options.config_file, asyncio.Queue[bytes | InputError]()

        async def reload() -> None:
            while True:
                data = await versions.get()
                try:
                    if isinstance(data, InputError):
                        raise data
                    service.switch(*await self._build(data))
                except MoorageError as error:
                    self._tally.reloads["refused"] += 1
                    log.error("keeping the old configuration: %s", error)
                else:
                    self._tally.reloads["applied"] += 1
                    log.info("reloaded %s", path)

        if path is not None and self._data is not None and path.is_file():
            lifetime.spawn(f"watch of {path}", follow(path, self._data, versions.put_nowait))
            lifetime.spawn("reloading", reload())

    async def _build(self, data: bytes | str | None) -> tuple[RoutingPolicy, Lifetime]:
        options = self._options
        source = str(options.config_file or ("--config-text" if data else "--plugin"))
        config = preset(options.preset) if data is None else read_config(data, source)
        policy = RoutingPolicy(config, source, self._classes, self._tally)
        prepare_scraping(policy, options)
        for warning in policy.roster.warnings:
            log.warning("%s", warning)
        lifetime = self._lifetime.child("plugins")
        try:
            await policy.start(lifetime)
        except MoorageError:
            await lifetime.stop()
            raise
        return policy, lifetime
