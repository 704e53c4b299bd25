"""Putting the router together, reloading its configuration, and draining it."""

import asyncio
import gc
import logging
import os
import resource
import ssl
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from moorage import lifetime as lifetimes
from moorage.file_watch import follow, read_and_follow
from moorage.lifetime import Lifetime
from moorage.objects.documents import read_file
from moorage.objects.errors import InputError, MoorageError
from moorage.router.discovery_cluster import follow_cluster
from moorage.router.discovery_files import parse_endpoint, read_catalog, read_endpoints
from moorage.router.operators import operators_gate
from moorage.router.options import RouterOptions
from moorage.router.pages import Pages
from moorage.router.proxy import Proxy
from moorage.router.scraper import Scraper, prepare_scraping
from moorage.router.service import Service
from moorage.routing.config import read_config
from moorage.routing.policy import RoutingPolicy, load_plugins
from moorage.routing.presets import preset
from moorage.routing.tally import Tally
from moorage.web.server import Address, serve
from moorage.web.tls import self_signed_tls, server_tls

if TYPE_CHECKING:
    from moorage.router.grpc_server import ExtProcServer

log = logging.getLogger("moorage.route")

_DRAIN_POLL_SECONDS = 0.02
_RELOAD_POLL_SECONDS = 0.5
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


def run_router(options: RouterOptions) -> None:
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


async def start_router(lifetime: Lifetime, options: RouterOptions) -> Router:
    """Start everything. Stopping `lifetime` first drains the requests in flight."""
    # Made first, so that plugins outlast every request, even plugins that a reload brings.
    policies = _Policies(lifetime.child("plugins"), options)
    service = Service(lifetime, *await policies.first(), options.limits)
    service.dispatcher.isolate_keys = options.isolate_keys
    router = Router(service)
    leadership = await _discover(lifetime, service, options)
    policies.reload_into(lifetime, service)
    lifetime.spawn("scraping", Scraper(service, options).run())
    lifetime.spawn("KV events", _follow_kv_events(service))

    pool_name = (options.cluster.name if options.cluster else "") or "default"
    if options.state_url:
        from moorage.router.shared_state import share_state

        share_state(lifetime, service, options.state_url, pool_name)
    _trace(lifetime, service, options.tracing)
    pages = Pages(service, pool_name)
    if options.metrics is not None:
        routes, tls = pages.routes(await operators_gate(lifetime, options)), _metrics_tls(options)
        router.metrics = await serve(lifetime, options.metrics, routes, tls=tls)
        log.info("metrics are at %s://%s/metrics", "https" if tls else "http", router.metrics)
    ext_proc = proxy = None
    if options.grpc is not None:
        from moorage.router.grpc_server import ExtProcServer  # slow to import

        ext_proc = ExtProcServer(service, options)
        router.ext_proc, router.health = await ext_proc.start(lifetime)
        log.info("ext_proc is at %s, and gRPC health at %s", router.ext_proc, router.health)
    if options.listen is not None:
        proxy = Proxy(service, pages, options.allowed_paths)
        router.proxy = await proxy.start(lifetime, options.listen)
        log.info("the proxy is at http://%s/v1", router.proxy)

    seconds = options.drain_seconds
    lifetime.defer(
        "draining",
        lambda: _drain(service, leadership, proxy, ext_proc, seconds),
        timeout=seconds + 5,
    )
    return router


def _trace(lifetime: Lifetime, service: Service, wanted: bool | None) -> None:
    names = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"
    collector = next(filter(None, map(os.environ.get, names)), "")
    if wanted is False or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return
    try:
        if wanted or collector:
            from moorage.router.tracing import export_traces

            export_traces(lifetime, service.dispatcher, collector)
    except ModuleNotFoundError:
        if wanted:
            raise
        # A platform may set the variable on every pod.
        log.warning("no traces are exported: they need Moorage's extra `tracing`")


def _metrics_tls(options: RouterOptions) -> ssl.SSLContext | None:
    folder, authority = options.metrics_cert_dir, options.metrics_client_ca
    if folder is not None:
        return server_tls(folder / "tls.crt", folder / "tls.key", client_authority=authority)
    return self_signed_tls(client_authority=authority) if authority else None


async def _follow_kv_events(service: Service) -> None:
    """ZeroMQ is an extra, so it is left alone until a configuration calls for it."""
    while not service.dispatcher.policy.follows_kv_events:  # noqa: ASYNC110 - reloads are rare
        await asyncio.sleep(_RELOAD_POLL_SECONDS)
    from moorage.router.kv_events import KvEventFollower

    await KvEventFollower(service).run()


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


async def _discover(
    lifetime: Lifetime, service: Service, options: RouterOptions
) -> Lifetime | None:
    """Start whatever fills the pool and the catalog. Returns the lifetime of any lease."""
    if options.objects_file is not None:

        def set_catalog(data: bytes, source: str) -> None:
            service.dispatcher.catalog = read_catalog(data, source)

        read_and_follow(lifetime, options.objects_file, set_catalog)
    if options.cluster is not None:
        return await follow_cluster(lifetime, service, options.cluster, options.kubeconfig)

    fixed = [parse_endpoint(url) for url in options.endpoints]
    if options.start_servers is not None:
        fixed += await options.start_servers(lifetime)

    def set_endpoints(data: bytes, source: str) -> None:
        service.set_endpoints(fixed + read_endpoints(data, source))

    plugin = service.dispatcher.policy.discovery
    if options.endpoints_file is not None:
        read_and_follow(lifetime, options.endpoints_file, set_endpoints)
    elif fixed:
        service.set_endpoints(fixed)
    elif plugin is not None:
        given = plugin.parameters
        read_and_follow(lifetime, Path(given.path), set_endpoints, watch=given.watch_file)
    else:
        raise InputError(_NO_ENDPOINTS)
    return None


class _Policies:
    """Builds each version of the configuration beside the one in use."""

    def __init__(self, lifetime: Lifetime, options: RouterOptions) -> None:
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
        if policy.follows_kv_events and find_spec("zmq") is None:
            raise MoorageError(
                "KV events need ZeroMQ; in Moorage's folder, run: pip install '.[router]'"
            )
        for warning in policy.roster.warnings:
            log.warning("%s", warning)
        lifetime = self._lifetime.child("plugins")
        try:
            await policy.start(lifetime)
        except MoorageError:
            await lifetime.stop()
            raise
        return policy, lifetime
