"""The webhook's server, and what it knows of the cluster."""

import asyncio
import logging
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from moorage.admission.mutation import Mutator, Scope
from moorage.admission.registration import TIMEOUT_SECONDS, Endpoint, Registration, has_run_before
from moorage.admission.review import Request, Verdict, read_request, write_response
from moorage.admission.settings import Settings, read_settings
from moorage.admission.validation import review_config_map
from moorage.kube.client import Client, connect
from moorage.kube.credentials import load_credentials
from moorage.kube.errors import KubeError
from moorage.kube.informer import Informer, failing
from moorage.kube.queue_maps import QueueMaps
from moorage.lifetime import Lifetime, in_thread
from moorage.objects.duration import parse_duration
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
_SHARE_OF_TIMEOUT = 0.8


@dataclass(frozen=True, slots=True)
class Options:
    kubeconfig: Path | None
    namespace: str
    listen: str
    scheduler_names: Sequence[str]
    only_named: bool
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
    def __init__(self, client: Client, queue_maps: QueueMaps, scope: Scope) -> None:
        self.settings = Settings()
        self.on_settings: Callable[[], None] = lambda: None
        self._client = client
        self._queue_maps = queue_maps
        self._scope = scope
        self._maps: dict[str, ConfigMap] = {}
        """As in the scheduler, one that is deleted stays in force."""
        self._validating = asyncio.Lock()
        self._started = False
        self._namespaces = Informer(client, Namespace)
        self._priority_classes = Informer(client, PriorityClass)
        self.informers: list[Informer[Any]] = [self._namespaces, self._priority_classes]

    async def watch(self, lifetime: Lifetime, *, first_run: bool) -> None:
        """Returns once it knows enough to answer."""
        for informer in self.informers:
            informer.start(lifetime)
        await self._queue_maps.start(lifetime, self._client, self._on_config_map)
        self.informers += self._queue_maps.informers
        for informer in self.informers:
            await informer.synced.wait()
        self._maps = {m.name: m for m in self._queue_maps.current(first_run=first_run) if m}
        self._read_settings(None)
        self._started = True

    def _on_config_map(self, changed: ConfigMap) -> None:
        if not self._started:
            return
        try:
            self._maps |= {each.name: each for each in self._queue_maps.current() if each}
        except InputError as error:
            log.error("%s", error)
        if self.settings.hot_refresh:
            self._read_settings(self.settings)

    def _read_settings(self, previous: Settings | None) -> None:
        maps = [self._maps[name] for name in CONFIG_MAP_NAMES if name in self._maps]
        try:
            entries = merge_keys(maps)
        except InputError as error:
            # Exiting would have the API server refuse the very edit that mends this.
            log.error("reading the settings without any binaryData: %s", error)
            entries = merge_keys(ConfigMap(each.metadata, each.data) for each in maps)
        self.settings, warnings = read_settings(entries, previous)
        self.on_settings()
        for warning in warnings:
            log.warning("%s", warning)

    async def mutate(self, request: Request) -> Verdict:
        namespace = await self._find_namespace(request.namespace)
        classes = self._priority_classes.objects
        return Mutator(self.settings, self._scope, namespace, classes).review(request)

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
        # A large document takes long enough to read that pods would wait behind it. A thread cannot
        # be stopped, so it keeps its turn even after its request has been given up.
        await self._validating.acquire()
        namespaces = self._queue_maps.possible_namespaces
        check = partial(review_config_map, request, namespaces, dict(self._maps))
        work = asyncio.create_task(in_thread(check))
        work.add_done_callback(lambda _: self._validating.release())
        return await asyncio.shield(work)


def _patience(http: web.Request) -> float:
    """Answer before the API server gives up, since its failurePolicy may be to accept."""
    try:
        timeout = parse_duration(http.query.get("timeout", ""))
    except ValueError:
        timeout = TIMEOUT_SECONDS
    return _SHARE_OF_TIMEOUT * timeout


def _route(path: str, review: Callable[[Request], Awaitable[Verdict]]) -> web.RouteDef:
    async def answer(http: web.Request) -> web.Response:
        deadline = asyncio.get_running_loop().time() + _patience(http)
        if (http.content_length or 0) > MAX_REVIEW_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_REVIEW_BYTES, http.content_length or 0)
        try:
            request = read_request(await http.read())
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"not an AdmissionReview: {error}\n") from None
        # An HTTP error would let the object through unchecked, under failurePolicy Ignore.
        try:
            async with asyncio.timeout_at(deadline):
                verdict = await review(request)
        except TimeoutError:
            verdict = Verdict("it could not be checked in time; try again, or make it smaller")
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            verdict = Verdict(f"cannot read the object: {error}")
        except Exception as error:
            log.exception("cannot review %s", request.subject)
            verdict = Verdict(f"it met a defect in Moorage: {error!r:.500}")
        if verdict.refusal:
            user = request.user_info.username
            log.info("refused %s by %s: %s", request.subject, user, verdict.refusal)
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
    # Beside a cluster, the kubeconfig's namespace is its user's, and holds no pods of ours.
    own = "" if options.url and not options.namespace else namespace
    scope = Scope(options.scheduler_names, not options.only_named, own)
    queue_maps = QueueMaps(namespace, search=not options.namespace)
    webhook = Webhook(client, queue_maps, scope)
    first_run = tls is None and not await has_run_before(client, namespace)
    await webhook.watch(lifetime, first_run=first_run)
    registration = None
    if tls is None:
        folder = tempfile.TemporaryDirectory(prefix="moorage-admission-")
        lifetime.defer("serving certificate", folder.cleanup)
        endpoint = Endpoint(namespace, options.service, options.url)
        registration = Registration(client, endpoint, scope, options.fail_closed, Path(folder.name))
        follow = registration.follow
        webhook.on_settings = lambda: follow(webhook.settings, queue_maps.possible_namespaces)
        webhook.on_settings()
        await registration.issue()
        tls = server_tls(registration.certificate)
    routes = [
        _route("/mutate", webhook.mutate),
        _route("/validate-conf", webhook.validate),
        web.get("/health", _healthy),
        *health_routes(ready={"watches": partial(failing, webhook.informers)}),
    ]
    address = await serve(lifetime, address, routes, tls=tls, max_body_bytes=MAX_REVIEW_BYTES)
    if registration:
        await registration.register()
        lifetime.spawn("registration", registration.maintain())
    log.info("admitting pods for scheduler %s on https://%s", ", ".join(scope.names), address)
    return address
