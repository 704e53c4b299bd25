"""The webhook's server, and what it knows of the cluster."""

import asyncio
import logging
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from moorage.admission.mutation import Mutator
from moorage.admission.registration import Endpoint, Registration
from moorage.admission.review import Request, Verdict, read_request, write_response
from moorage.admission.settings import Settings, read_settings
from moorage.admission.validation import review_config_map
from moorage.kube.client import Client, connect
from moorage.kube.credentials import load_credentials
from moorage.kube.errors import KubeError
from moorage.kube.informer import Informer
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError
from moorage.objects.kinds import ConfigMap, Namespace, PriorityClass
from moorage.queues import CONFIG_MAP_NAMES
from moorage.queues.configmaps import merge_keys
from moorage.web.probes import health_routes
from moorage.web.server import Address, serve
from moorage.web.tls import server_tls

log = logging.getLogger(__name__)

# A review holds two copies of an object, each within the API server's limit of 3 MiB.
MAX_REVIEW_BYTES = 7 * 2**20
_LOOK_UP_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Options:
    kubeconfig: Path | None
    namespace: str
    listen: str
    scheduler_name: str
    service: str
    url: str
    fail_closed: bool
    certificate: Path | None
    key: Path | None

    def check(self) -> None:
        if sum(map(bool, (self.service, self.url, self.certificate))) != 1:
            raise InputError(
                "give one of --service or --url, to say where the API server finds the webhook, "
                "or --tls-cert-file, if you register it yourself"
            )
        if self.key and not self.certificate:
            raise InputError("--tls-private-key-file needs --tls-cert-file")
        if self.fail_closed and self.certificate:
            raise InputError("with --tls-cert-file, set failurePolicy in your own registration")
        if self.url and not _is_https(self.url):
            raise InputError(f"--url {self.url!r} must be like https://HOST:PORT")
        if self.service and not (
            self.service.isascii() and self.service.replace("-", "").isalnum()
        ):
            raise InputError(f"--service {self.service!r} must be a Service's name, without dots")


def _is_https(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return (
            url.isascii() and parts.scheme == "https" and bool(parts.hostname) and parts.port != 0
        )
    except ValueError:
        return False


class Webhook:
    def __init__(self, client: Client, namespace: str, scheduler_name: str) -> None:
        self._client = client
        self._namespace = namespace
        self._scheduler_name = scheduler_name
        self._settings = Settings()
        self._started = False
        self._namespaces = Informer(client, Namespace)
        self._priority_classes = Informer(client, PriorityClass)
        self._config_maps = [
            Informer(
                client,
                ConfigMap,
                self._on_config_map,
                self._on_config_map,
                namespace=namespace,
                fields=f"metadata.name={name}",
            )
            for name in CONFIG_MAP_NAMES
        ]

    async def watch(self, lifetime: Lifetime) -> None:
        """Returns once it knows enough to answer."""
        informers: list[Informer[Any]] = [self._namespaces, self._priority_classes]
        informers += self._config_maps
        for informer in informers:
            informer.start(lifetime)
        for informer in informers:
            await informer.synced.wait()
        self._read_settings()
        self._started = True

    def _stored(self) -> dict[str, ConfigMap]:
        return {each.name: each for one in self._config_maps for each in one.objects.values()}

    def _on_config_map(self, changed: ConfigMap) -> None:
        if self._started and self._settings.hot_refresh:
            try:
                self._read_settings()
            except InputError as error:
                log.error("keeping the old settings: %s", error)

    def _read_settings(self) -> None:
        self._settings, warnings = read_settings(merge_keys(self._stored().values()))
        for warning in warnings:
            log.warning("%s", warning)

    async def mutate(self, request: Request) -> Verdict:
        namespace = await self._find_namespace(request.namespace)
        classes = self._priority_classes.objects
        return Mutator(self._settings, self._scheduler_name, namespace, classes).review(request)

    async def _find_namespace(self, name: str) -> Namespace | None:
        """A namespace and its first pod often come in one file, faster than the watch."""
        found = self._namespaces.objects.get(name)
        if found or not name.replace("-", "").isalnum():
            return found
        try:
            async with asyncio.timeout(_LOOK_UP_SECONDS):
                return await self._client.get(Namespace, name)
        except (KubeError, TimeoutError):
            return None

    async def validate(self, request: Request) -> Verdict:
        # A large document takes long enough to read that pods would wait behind it.
        return await asyncio.to_thread(review_config_map, request, self._namespace, self._stored())


def _route(path: str, review: Callable[[Request], Awaitable[Verdict]]) -> web.RouteDef:
    async def answer(http: web.Request) -> web.Response:
        try:
            request = read_request(await http.read())
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"not an AdmissionReview: {error}\n") from None
        try:
            verdict = await review(request)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            # An HTTP error would let the object through unchecked, under failurePolicy Ignore.
            verdict = Verdict(f"cannot read the object: {error}")
        if verdict.refusal:
            what = f"{request.operation} of a {request.kind.kind} in {request.namespace}"
            log.info("refused %s by %s: %s", what, request.user_info.username, verdict.refusal)
        return web.Response(body=write_response(request, verdict), content_type="application/json")

    return web.post(path, answer)


async def _healthy(_: web.Request) -> web.Response:
    return web.Response(text="OK")


async def start_webhook(lifetime: Lifetime, options: Options) -> Address:
    options.check()
    address = Address.parse(options.listen)
    tls = server_tls(options.certificate, options.key) if options.certificate else None
    credentials = load_credentials(options.kubeconfig)
    namespace = options.namespace or credentials.namespace or "default"
    client = await connect(lifetime, credentials, user_agent="moorage-admission")
    webhook = Webhook(client, namespace, options.scheduler_name)
    await webhook.watch(lifetime)
    registration = None
    if tls is None:
        folder = tempfile.TemporaryDirectory(prefix="moorage-admission-")
        lifetime.defer("serving certificate", folder.cleanup)
        endpoint = Endpoint(namespace, options.service, options.url)
        registration = Registration(client, endpoint, options.fail_closed, Path(folder.name))
        await registration.issue()
        tls = server_tls(registration.certificate)
    routes = [
        _route("/mutate", webhook.mutate),
        _route("/validate-conf", webhook.validate),
        web.get("/health", _healthy),
        *health_routes(),
    ]
    address = await serve(lifetime, address, routes, tls=tls, max_body_bytes=MAX_REVIEW_BYTES)
    if registration:
        await registration.register()
        lifetime.spawn("registration", registration.maintain())
    log.info("admitting pods for scheduler %s on https://%s", options.scheduler_name, address)
    return address
