"""The calls to one extender, in kube-scheduler's wire format."""

import logging
import ssl
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgspec

from moorage.framework.settings import Extender, ExtenderTls
from moorage.objects.duration import format_duration, parse_duration
from moorage.objects.errors import InputError
from moorage.objects.pod import Pod
from moorage.tls import client_context, pem_text

if TYPE_CHECKING:
    import aiohttp

log = logging.getLogger("moorage")

T = TypeVar("T")
Manifest = dict[str, Any]

_DEFAULT_TIMEOUT_SECONDS = 5.0
_MAX_REPLY_BYTES = 256 * 2**20  # a reply may repeat thousands of whole nodes
_MAX_TEXT = 300


class CallFailed(Exception):
    """The message is shown on the pod, so it never holds the URL's password."""


class Filtered(NamedTuple):
    passed: set[str]
    reasons: dict[str, str]
    unresolvable: set[str]


class _Reply(msgspec.Struct, rename=lambda name: name.replace("_", "")):
    """Go reads keys in any case, so ours are lowered before they get here."""


class _Named(_Reply):
    name: str


class _Node(_Reply):
    metadata: _Named


class _NodeList(_Reply):
    items: list[_Node] | None = None


class _Outcome(_Reply):
    error: str | None = None


class _FilterResult(_Outcome):
    nodes: _NodeList | None = None
    node_names: list[str] | None = None
    failed_nodes: dict[str, str] | None = None
    failed_and_unresolvable_nodes: dict[str, str] | None = None


class _HostPriority(_Reply):
    host: str
    score: int = 0


class _MetaPod(_Reply):
    uid: str


class _MetaVictims(_Reply):
    pods: list[_MetaPod] | None = None


class _PreemptionResult(_Reply):
    node_name_to_meta_victims: dict[str, _MetaVictims] | None = None


class Caller:
    def __init__(self, settings: Extender) -> None:
        self.settings = settings
        url = urlsplit(settings.url_prefix)
        self.name = url._replace(netloc=url.netloc.rpartition("@")[2], query="").geturl()
        self._seconds = parse_duration(settings.http_timeout) or _DEFAULT_TIMEOUT_SECONDS
        self._managed = {each.name for each in settings.managed_resources}
        self._session: aiohttp.ClientSession | None = None

    def is_interested(self, pod: Pod) -> bool:
        return not self._managed or any(
            not self._managed.isdisjoint(amounts)
            for container in pod.spec.containers + pod.spec.init_containers
            for amounts in (container.resources.requests, container.resources.limits)
        )

    async def open(self) -> None:
        import aiohttp  # slow to import, and most configurations have no extender

        connector = aiohttp.TCPConnector(ssl=self._tls())
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(total=self._seconds)
        )

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    async def filter(self, pod: Manifest, nodes: Sequence[str] | Sequence[Manifest]) -> Filtered:
        """`nodes` are names if the extender keeps its own cache of nodes."""
        result = await self._post(self.settings.filter_verb, self._args(pod, nodes), _FilterResult)
        passed = result.node_names if self.settings.node_cache_capable else None
        if passed is None:
            passed = [each.metadata.name for each in (result.nodes and result.nodes.items) or ()]
        hopeless = result.failed_and_unresolvable_nodes or {}
        reasons = (result.failed_nodes or {}) | hopeless
        return Filtered(set(passed), {n: r[:_MAX_TEXT] for n, r in reasons.items()}, set(hopeless))

    async def prioritize(
        self, pod: Manifest, nodes: Sequence[str] | Sequence[Manifest]
    ) -> dict[str, int]:
        verb, args = self.settings.prioritize_verb, self._args(pod, nodes)
        return {each.host: each.score for each in await self._post(verb, args, list[_HostPriority])}

    async def preempt(
        self, pod: Manifest, victims: Mapping[str, tuple[Sequence[Manifest], int]]
    ) -> dict[str, frozenset[str]]:
        """`victims` are pods and a count of budget violations. Returns UIDs for the nodes kept."""
        brief = self.settings.node_cache_capable
        sent = {
            node: {
                "Pods": [{"UID": each["metadata"]["uid"]} for each in pods] if brief else pods,
                "NumPDBViolations": violations,
            }
            for node, (pods, violations) in victims.items()
        }
        args = {
            "Pod": pod,
            "NodeNameToVictims": None if brief else sent,
            "NodeNameToMetaVictims": sent if brief else None,
        }
        result = await self._post(self.settings.preempt_verb, args, _PreemptionResult)
        return {
            node: frozenset(each.uid for each in kept.pods or ())
            for node, kept in (result.node_name_to_meta_victims or {}).items()
        }

    async def bind(self, pod: Pod, node: str) -> None:
        args = {"PodName": pod.name, "PodNamespace": pod.namespace, "PodUID": pod.uid, "Node": node}
        await self._post(self.settings.bind_verb, args, _Outcome)

    def _args(self, pod: Manifest, nodes: Sequence[Any]) -> dict[str, Any]:
        if self.settings.node_cache_capable:
            return {"Pod": pod, "Nodes": None, "NodeNames": nodes}
        return {"Pod": pod, "Nodes": {"metadata": {}, "items": nodes}, "NodeNames": None}

    async def _post(self, verb: str, args: object, type_: type[T]) -> T:
        import aiohttp

        try:
            decoded = _lowered(msgspec.json.decode(await self._exchange(verb, args)))
            # Go writes an empty list as null.
            empty: object = {} if isinstance(type_, msgspec.StructMeta) else []
            result = msgspec.convert(empty if decoded is None else decoded, type_)
            if isinstance(result, _Outcome) and result.error:
                raise ValueError(result.error)
        except TimeoutError:
            problem = f"no answer within {format_duration(self._seconds)}"
        except (msgspec.DecodeError, RecursionError) as error:
            problem = f"its reply cannot be read: {error}"
        except aiohttp.ClientResponseError as error:  # its text would quote the URL
            problem = f"its reply cannot be read: {error.message}"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            problem = str(error) or type(error).__name__
        else:
            return result
        raise CallFailed(f"{self.name.rstrip('/')}/{verb}: {problem[:_MAX_TEXT]}")

    async def _exchange(self, verb: str, args: object) -> bytearray:
        assert self._session is not None
        tls = self.settings.tls_config
        async with self._session.post(
            f"{self.settings.url_prefix.rstrip('/')}/{verb}",
            data=msgspec.json.encode(args),
            headers={"Content-Type": "application/json"},
            allow_redirects=False,
            server_hostname=(tls.server_name or None) if tls else None,
        ) as reply:
            if reply.status != 200:
                raise ValueError(f"it answered with status {reply.status}")
            body = bytearray()
            async for chunk in reply.content.iter_any():
                body += chunk
                if len(body) > _MAX_REPLY_BYTES:
                    raise ValueError(f"its reply is over {_MAX_REPLY_BYTES >> 20} MiB")
            return body

    def _tls(self) -> ssl.SSLContext:
        tls = self.settings.tls_config or ExtenderTls()
        try:
            authority = pem_text(tls.ca_data, tls.ca_file)
            # kube-scheduler does the same, and configurations in use depend on it.
            trusting = self.settings.enable_https and not authority and not tls.insecure
            if trusting:
                log.warning("extender %s has no caFile, so its identity is not checked", self.name)
            return client_context(
                authority,
                pem_text(tls.cert_data, tls.cert_file),
                pem_text(tls.key_data, tls.key_file),
                verify=not (tls.insecure or trusting),
            )
        except (OSError, ValueError) as error:
            raise InputError(f"extender {self.name}: tlsConfig: {error}") from None


def _lowered(value: Any, depth: int = 4) -> Any:
    """Node names, the only keys that are data, are in lower case already."""
    if isinstance(value, list):
        return [_lowered(each, depth) for each in value]
    if isinstance(value, dict) and depth:
        return {key.lower(): _lowered(each, depth - 1) for key, each in value.items()}
    return value
