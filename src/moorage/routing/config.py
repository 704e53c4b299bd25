"""The EndpointPickerConfig file, in its old and new spellings."""

from typing import Annotated, Any, TypeVar

import msgspec

from moorage.objects import conversion
from moorage.objects.documents import load_documents
from moorage.objects.duration import parse_duration
from moorage.objects.errors import InputError, located
from moorage.objects.quantity import parse_amount

KIND = "EndpointPickerConfig"
API_VERSIONS = ("llm-d.ai/v1", "llm-d.ai/v1alpha1", "inference.networking.x-k8s.io/v1alpha1")
_GATES = ("flowControl", "haPopulateNonLeaderDatastore", "dataLayer", "enableLegacyMetrics")

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Positive = Annotated[int, msgspec.Meta(gt=0, le=2**53)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Real = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
PositiveReal = Annotated[float, msgspec.Meta(gt=0, le=1e15)]


class Seconds(float):
    """Written as a Go duration."""


class Amount(int):
    """Written as a Kubernetes quantity."""


class Section(msgspec.Struct, rename="camel", forbid_unknown_fields=True, frozen=True):
    """A part of the file. Attributes are its fields in snake_case."""


class Reference(Section, frozen=True):
    plugin_ref: str = ""


class PluginSpec(Section, frozen=True):
    type: str
    name: str = ""
    parameters: dict[str, Any] = {}


class Weighted(Section, frozen=True):
    plugin_ref: str
    weight: Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)] | None = None


class ProfileSpec(Section, frozen=True):
    name: str
    plugins: tuple[Weighted, ...] = ()


class Source(Reference, frozen=True):
    extractors: tuple[Reference, ...] = ()


class Discovery(Reference, frozen=True):
    """Before `llm-d.ai/v1`, its own `pluginRef` named what `endpoints` does now."""

    endpoints: Reference = Reference()
    peers: Reference = Reference()


class CrossReplica(Section, frozen=True):
    syncer_plugin_ref: str = ""
    sync_interval: Seconds = Seconds()
    publish_timeout: Seconds = Seconds()


class DataLayer(Section, frozen=True):
    inject_defaults: bool = True
    sources: tuple[Source, ...] = ()
    discovery: Discovery = Discovery()
    cross_replica: CrossReplica = CrossReplica()
    peer_discovery: Reference = Reference()
    cross_replica_syncer_plugin_ref: str = ""
    cross_replica_sync_interval: Seconds = Seconds()


class RequestHandler(Section, frozen=True):
    parsers: tuple[Reference, ...] = ()
    propagate_priority: bool = False


class BandSpec(Section, frozen=True):
    priority: int = 0
    max_bytes: Amount = Amount()
    max_requests: Amount = Amount()
    ttl: Seconds | None = msgspec.field(default=None, name="defaultRequestTTL")
    fairness_policy_ref: str = ""
    ordering_policy_ref: str = ""


class FlowControl(Section, frozen=True):
    max_bytes: Amount = Amount()
    max_requests: Amount = Amount()
    ttl: Seconds = msgspec.field(default=Seconds(60), name="defaultRequestTTL")
    no_endpoint_ttl: Seconds | None = msgspec.field(default=None, name="noEndpointRequestTTL")
    priority_bands: tuple[BandSpec, ...] = ()
    default_priority_band: BandSpec = BandSpec()
    default_negative_priority_band: BandSpec | None = None
    usage_limit_policy_plugin_ref: str = ""
    saturation_detector: Reference = Reference()
    enable_eviction: bool = False


class Config(Section, frozen=True):
    api_version: str = API_VERSIONS[0]
    kind: str = KIND
    metadata: dict[str, Any] = {}
    feature_gates: tuple[str, ...] = ()
    plugins: tuple[PluginSpec, ...] = ()
    scheduling_profiles: tuple[ProfileSpec, ...] = ()
    data_layer: DataLayer = DataLayer()
    request_handler: RequestHandler = RequestHandler()
    flow_control: FlowControl = FlowControl()
    parser: Reference = Reference()
    saturation_detector: dict[str, Any] = {}
    """The older place of a reference to the detector; older still, of its parameters."""

    def __post_init__(self) -> None:
        if self.kind != KIND:
            raise ValueError(f"kind is {self.kind!r}; expected {KIND}")
        if self.api_version not in API_VERSIONS:
            raise ValueError(f"apiVersion is {self.api_version!r}; use {' or '.join(API_VERSIONS)}")
        for gate in self.feature_gates:
            name, _, value = gate.partition("=")
            if name not in _GATES or value.lower() not in ("", "true", "false"):
                raise ValueError(f"featureGates: {gate!r} is unknown; use {', '.join(_GATES)}")

    @property
    def flow_control_on(self) -> bool:
        settings = dict(gate.partition("=")[::2] for gate in self.feature_gates)
        return settings.get("flowControl", "false").lower() != "false"


def read_config(data: bytes | str, source: str) -> Config:
    """Read the file's form, or raise InputError. A RoutingPolicy checks its plugins."""
    documents = load_documents(data, source, strict=True)
    if len(documents) != 1:
        raise InputError(f"{source}: expected one {KIND}, and found {len(documents)} documents")
    with located(source):
        return convert(documents[0], Config)


def convert(value: Any, kind: type[T]) -> T:
    """Check a part of the file against its type. As in Go, a null field is an absent one."""
    return conversion.convert(value, kind, _decode)


def _decode(kind: type, value: Any) -> Any:
    number = parse_duration(str(value)) if kind is Seconds else parse_amount("memory", str(value))
    if number < 0:
        raise ValueError(f"{value} is negative")
    return kind(number)
