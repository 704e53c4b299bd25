"""The scheduler's HTTP endpoints. `routes` is the one place that lists them."""

import logging
import ssl
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web

from moorage.kube.client import Client, connect
from moorage.kube.credentials import load_credentials
from moorage.lifetime import Lifetime
from moorage.live.access import delegated_access
from moorage.live.options import SecureServing
from moorage.live.resource_metrics import write_resource_metrics
from moorage.objects.errors import InputError
from moorage.objects.pod import Pod
from moorage.web.probes import health_routes, metrics_route
from moorage.web.server import Address, serve
from moorage.web.tls import self_signed_tls, server_tls

if TYPE_CHECKING:
    from moorage.live.scheduler import Scheduler

log = logging.getLogger(__name__)

_TLS_VERSIONS = {"VersionTLS12": ssl.TLSVersion.TLSv1_2, "VersionTLS13": ssl.TLSVersion.TLSv1_3}


def routes(scheduler: "Scheduler") -> list[web.AbstractRouteDef]:
    """Served on both ports. A handler runs between two slices of the engine, so up to its first
    `await` it sees one consistent state; it must copy what it needs after that.
    """

    def lease_lost() -> str | None:
        election = scheduler.election
        lost = election is not None and scheduler.dispatcher is not None and not election.leading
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
        *health_routes(live={"leaderElection": lease_lost}, ready={"sync": scheduler.not_ready}),
        metrics_route(scheduler.metrics.registry),
        web.get("/metrics/resources", resources),
        web.get("/configz", configz),
        *(scheduler.shadow.routes() if scheduler.shadow is not None else ()),
    ]


async def start_serving(lifetime: Lifetime, scheduler: "Scheduler") -> None:
    async def reviewer(kubeconfig: Path | None) -> Client:
        credentials = load_credentials(kubeconfig) if kubeconfig else scheduler.credentials
        return await connect(lifetime, credentials)

    served = routes(scheduler)
    if listen := scheduler.options.listen:
        log.info("serving http://%s", await serve(lifetime, listen, served))
    if (secure := scheduler.options.secure) is not None:
        access = delegated_access(
            await reviewer(secure.authentication_kubeconfig),
            await reviewer(secure.authorization_kubeconfig),
            [path.strip() for path in secure.authorization_always_allow_paths.split(",")],
        )
        address = Address(secure.bind_address, secure.secure_port)
        await serve(lifetime, address, served, tls=_tls(secure), middlewares=[access])
        log.info("serving https://%s", address)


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
