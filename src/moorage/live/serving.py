"""The scheduler's HTTP endpoints. `routes` is the one place that lists them."""

import logging
import ssl
from pathlib import Path

import msgspec
from aiohttp import web

from moorage.file_watch import read_and_follow
from moorage.kube.client import connect
from moorage.kube.credentials import load_credentials
from moorage.lifetime import Lifetime
from moorage.live.options import Options, SecureServing
from moorage.live.readers import Readers
from moorage.live.resource_metrics import write_resource_metrics
from moorage.live.scheduler import Scheduler
from moorage.objects.errors import InputError
from moorage.objects.pod import Pod
from moorage.web.access import Reviewer, Send, delegated_access
from moorage.web.guard import Guard, is_loopback, read_token
from moorage.web.probes import health_routes, metrics_route
from moorage.web.server import Address, serve
from moorage.web.tls import self_signed_tls, server_tls

log = logging.getLogger(__name__)

_TLS_VERSIONS = {"VersionTLS12": ssl.TLSVersion.TLSv1_2, "VersionTLS13": ssl.TLSVersion.TLSv1_3}


def routes(scheduler: Scheduler, readers: Readers) -> list[web.AbstractRouteDef]:
    """Served on both ports. A handler runs between two slices of the engine, so up to its first
    `await` it sees one consistent state; it must copy what it needs after that.
    """

    def lease_lost() -> str | None:
        leadership = scheduler.leadership if scheduler.dispatcher is not None else None
        lost = leadership is not None and not leadership.leading
        return "the Lease was not renewed in time" if lost else None

    async def configz(request: web.Request) -> web.Response:
        settings = msgspec.to_builtins(scheduler.plugin_sets.current.settings)
        for extender in settings.get("extenders", ()):
            (extender.get("tlsConfig") or {}).pop("keyData", None)
        return web.json_response({"componentconfig": settings})

    async def resources(request: web.Request) -> web.StreamResponse:
        pods = scheduler.watches.objects(Pod) if scheduler.dispatcher is not None else []
        return await write_resource_metrics(request, pods)

    return [
        *health_routes(
            live={"leaderElection": lease_lost},
            ready={"sync": scheduler.not_ready, "watches": scheduler.stale},
        ),
        metrics_route(scheduler.metrics.registry),
        web.get("/metrics/resources", resources),
        web.get("/configz", configz),
        *readers.routes(),
        *(scheduler.shadow.routes() if scheduler.shadow is not None else ()),
    ]


async def start_serving(lifetime: Lifetime, scheduler: Scheduler) -> None:
    async def through(kubeconfig: Path | None) -> Send:
        credentials = load_credentials(kubeconfig) if kubeconfig else scheduler.credentials
        return (await connect(lifetime, credentials)).request

    options, readers = scheduler.options, Readers(lifetime, scheduler)
    served = routes(scheduler, readers)
    if options.listen:
        wanted = Address.parse(options.listen)
        guard = _guard(lifetime, options, wanted)
        address = await serve(
            lifetime, wanted, served, middlewares=[guard.middleware], add_headers=guard.add_headers
        )
        log.info("serving the dashboard, the API and metrics at http://%s", address)
    if (secure := options.secure) is not None:
        reviewer = Reviewer(
            await through(secure.authentication_kubeconfig),
            await through(secure.authorization_kubeconfig),
            remember_seconds=10,
        )
        open_paths = [path.strip() for path in secure.authorization_always_allow_paths.split(",")]
        access = delegated_access(reviewer, open_paths)
        address = Address(secure.bind_address, secure.secure_port)
        tls, headers = _tls(secure), Guard().add_headers
        await serve(lifetime, address, served, tls=tls, middlewares=[access], add_headers=headers)
        log.info("serving https://%s", address)


def _guard(lifetime: Lifetime, options: Options, address: Address) -> Guard:
    local, path = is_loopback(address.host), options.token_file
    checks_host = bool(options.allow_host) or (local and path is None)
    guard = Guard("", options.cors_origin, options.allow_host if checks_host else None)
    if path is None:
        if not local:
            log.warning(
                "%s is open to the network without a token, so anyone who reaches it can read "
                "the names and labels of all pods; give --token-file",
                address,
            )
        return guard

    def set_token(content: bytes, source: str) -> None:
        guard.token = read_token(content, source)

    read_and_follow(lifetime, path, set_token)
    return guard


def _tls(secure: SecureServing) -> ssl.SSLContext:
    if secure.tls_min_version not in _TLS_VERSIONS:
        raise InputError(f"--tls-min-version takes {' or '.join(_TLS_VERSIONS)}")
    certificate, key = secure.tls_cert_file, secure.tls_private_key_file
    if key and not certificate:
        raise InputError("--tls-private-key-file needs --tls-cert-file")
    if not certificate and secure.cert_dir and (secure.cert_dir / "kube-scheduler.crt").exists():
        certificate, key = (secure.cert_dir / f"kube-scheduler.{end}" for end in ("crt", "key"))
    if certificate:
        context = server_tls(certificate, key, client_authority=secure.client_ca_file)
    else:
        context = self_signed_tls(client_authority=secure.client_ca_file)
    context.minimum_version = _TLS_VERSIONS[secure.tls_min_version]
    return context
