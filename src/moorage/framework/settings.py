"""KubeSchedulerConfiguration."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

from msgspec import Meta, field

from moorage.framework.args import Strict
from moorage.objects.conversion import convert
from moorage.objects.documents import load_documents
from moorage.objects.duration import parse_duration
from moorage.objects.errors import InputError, located

API_VERSION = "kubescheduler.config.k8s.io/v1"
KIND = "KubeSchedulerConfiguration"

Percentage = Annotated[int, Meta(ge=0, le=100)]
Positive = Annotated[int, Meta(gt=0, lt=2**31)]
MAX_WEIGHT = 2**31 - 1


class PluginEntry(Strict, frozen=True):
    name: str
    weight: Annotated[int, Meta(ge=0, le=MAX_WEIGHT)] = 0


class PluginSet(Strict, frozen=True):
    enabled: tuple[PluginEntry, ...] = ()
    disabled: tuple[PluginEntry, ...] = ()


class PluginSets(Strict, frozen=True):
    multi_point: PluginSet = PluginSet()
    pre_enqueue: PluginSet = PluginSet()
    queue_sort: PluginSet = PluginSet()
    pre_filter: PluginSet = PluginSet()
    filter: PluginSet = PluginSet()
    post_filter: PluginSet = PluginSet()
    pre_score: PluginSet = PluginSet()
    score: PluginSet = PluginSet()
    reserve: PluginSet = PluginSet()
    permit: PluginSet = PluginSet()
    pre_bind: PluginSet = PluginSet()
    bind: PluginSet = PluginSet()
    post_bind: PluginSet = PluginSet()
    # kube-scheduler's points for pod groups. The engine does their work, so they have no effect.
    placement_generate: PluginSet = PluginSet()
    placement_score: PluginSet = PluginSet()
    pod_group_post_filter: PluginSet = PluginSet()


class PluginConfig(Strict, frozen=True):
    name: str
    args: dict[str, Any] = {}


class ProfileSettings(Strict, frozen=True):
    scheduler_name: str = ""
    """Empty unless the file says."""
    percentage_of_nodes_to_score: Percentage | None = None
    plugins: PluginSets = PluginSets()
    plugin_config: tuple[PluginConfig, ...] = ()


class ClientConnection(Strict, frozen=True):
    kubeconfig: str = ""
    qps: float = 0
    """There is no limit unless this is positive."""
    burst: Annotated[int, Meta(ge=0)] = 0
    content_type: str = ""
    accept_content_types: str = ""


class LeaderElection(Strict, frozen=True):
    leader_elect: bool | None = None
    lease_duration: str = "15s"
    renew_deadline: str = "10s"
    retry_period: str = "2s"
    resource_lock: str = "leases"
    resource_name: str = ""
    resource_namespace: str = ""


class ExtenderTls(Strict, frozen=True):
    insecure: bool = False
    server_name: str = ""
    cert_file: str = ""
    key_file: str = ""
    ca_file: str = ""
    cert_data: bytes = b""
    key_data: bytes = b""
    ca_data: bytes = b""


class ManagedResource(Strict, frozen=True):
    name: str
    ignored_by_scheduler: bool = False


class Extender(Strict, frozen=True):
    url_prefix: str
    filter_verb: str = ""
    prioritize_verb: str = ""
    preempt_verb: str = ""
    bind_verb: str = ""
    weight: Annotated[int, Meta(ge=0, le=MAX_WEIGHT)] = 0
    enable_https: bool = field(default=False, name="enableHTTPS")
    tls_config: ExtenderTls | None = None
    http_timeout: str = "5s"
    node_cache_capable: bool = False
    ignorable: bool = False
    managed_resources: tuple[ManagedResource, ...] = ()


class Settings(Strict, frozen=True):
    api_version: str = API_VERSION
    kind: str = KIND
    parallelism: Positive = 16
    percentage_of_nodes_to_score: Percentage = 0
    pod_initial_backoff_seconds: Positive = 1
    pod_max_backoff_seconds: Positive = 10
    enable_profiling: bool = True
    enable_contention_profiling: bool = True
    delay_cache_until_active: bool = False
    client_connection: ClientConnection = ClientConnection()
    leader_election: LeaderElection = LeaderElection()
    profiles: tuple[ProfileSettings, ...] = ()
    extenders: tuple[Extender, ...] = ()

    @property
    def scheduler_names(self) -> list[str]:
        """The profile names that the file spells out."""
        return [each.scheduler_name for each in self.profiles if each.scheduler_name]


def read_settings(data: bytes | str, source: str) -> Settings:
    documents = load_documents(data, source, strict=True)
    if len(documents) != 1:
        raise InputError(f"{source}: holds {len(documents)} documents; it needs one {KIND}")
    return parse_settings(documents[0], source)


def parse_settings(document: Any, source: str) -> Settings:
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise InputError(f"{source}: is not a {KIND}; it needs `kind: {KIND}`")
    if (version := document.get("apiVersion")) != API_VERSION:
        raise InputError(f"{source}: apiVersion is {version!r}; change it to {API_VERSION}")
    with located(source):
        settings = convert(document, Settings)
    problems = [
        *_profile_problems(settings),
        *election_problems(settings.leader_election),
        *_extender_problems(settings.extenders),
    ]
    if problems:
        raise InputError(*(f"{source}: {each}" for each in problems))
    return settings


def _repeated(names: list[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _profile_problems(settings: Settings) -> Iterator[str]:
    if settings.pod_max_backoff_seconds < settings.pod_initial_backoff_seconds:
        yield "podMaxBackoffSeconds: must be at least podInitialBackoffSeconds"
    for name in _repeated(settings.scheduler_names):
        yield f"profiles: two have the schedulerName {name!r}; rename one"
    for index, profile in enumerate(settings.profiles):
        if not profile.scheduler_name and len(settings.profiles) > 1:
            yield f"profiles[{index}].schedulerName: is required when there are several profiles"
        for name in _repeated([each.name for each in profile.plugin_config]):
            yield f"profiles[{index}].pluginConfig: {name} appears twice; merge the entries"


def election_problems(election: LeaderElection) -> Iterator[str]:
    if election.leader_elect is False:
        return
    if election.resource_lock != "leases":
        yield "leaderElection.resourceLock: must be 'leases'"
    seconds = []
    for name, text in (
        ("leaseDuration", election.lease_duration),
        ("renewDeadline", election.renew_deadline),
        ("retryPeriod", election.retry_period),
    ):
        try:
            seconds.append(parse_duration(text))
        except ValueError as error:
            yield f"leaderElection.{name}: {error}"
    # Zero asks for the default, as in kube-scheduler.
    if (
        len(seconds) == 3
        and not (seconds[0] or 15) > (seconds[1] or 10) > 1.2 * (seconds[2] or 2) > 0
    ):
        yield "leaderElection: needs leaseDuration > renewDeadline > 1.2 x retryPeriod > 0"


def _extender_problems(extenders: tuple[Extender, ...]) -> Iterator[str]:
    if sum(bool(each.bind_verb) for each in extenders) > 1:
        yield "extenders: only one may have a bindVerb"
    for name in _repeated([each.name for one in extenders for each in one.managed_resources]):
        yield f"extenders: {name} is managed twice; list it once"
    for index, extender in enumerate(extenders):
        if extender.prioritize_verb and not extender.weight:
            yield f"extenders[{index}].weight: must be positive with a prioritizeVerb"
        if not _is_url(extender.url_prefix):
            yield f"extenders[{index}].urlPrefix: must be an address like http://host:8888/prefix"
        try:
            if parse_duration(extender.http_timeout) < 0:
                raise ValueError("cannot be negative")
        except ValueError as error:
            yield f"extenders[{index}].httpTimeout: {error}"


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


@dataclass(frozen=True, slots=True)
class NodeSort:
    """A queue configuration's `nodesortpolicy`, which overrides how resources are scored."""

    type: str
    """`fair` or `binpacking`."""
    weights: Mapping[str, float]
    """By Kubernetes' resource names."""
