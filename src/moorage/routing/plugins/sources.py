"""Plugins that say where data comes from. They hold settings; the router does the fetching."""

from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

from moorage.objects.errors import InputError
from moorage.routing import bodies
from moorage.routing.config import Seconds, Section
from moorage.routing.gauges import ENGINES, EngineMetrics, Metric, Reading
from moorage.routing.plugins.base import BuiltIn, Siblings

_ENGINE_LABELS = "llm-d.ai/engine-type", "inference.networking.k8s.io/engine-type"


class _MetricsSource(Section, frozen=True):
    scheme: Literal["http", "https"] | None = None
    path: str = "/metrics"
    insecure_skip_verify: bool = True
    ca_cert_path: str = ""
    client_cert_path: str = ""
    client_key_path: str = ""
    interval: Seconds = Seconds()

    def __post_init__(self) -> None:
        if not (self.path.startswith("/") and all("!" <= each <= "~" for each in self.path)):
            raise ValueError(f"{self.path!r} is not a path; write one like /metrics")


class MetricsSource(BuiltIn):
    name = "metrics-data-source"
    parameters: _MetricsSource


class _CustomMetric(Section, frozen=True):
    attribute_key: str
    metric_spec: str


class _EngineConfig(Section, frozen=True):
    name: str
    queued_requests_spec: str = ""
    running_requests_spec: str = ""
    kv_usage_spec: str = ""
    lora_spec: str = ""
    cache_info_spec: str = ""
    cache_block_size_label_name: str = "block_size"
    cache_num_blocks_label_name: str = "num_gpu_blocks"
    cache_block_size_spec: str = ""
    cache_num_blocks_spec: str = ""
    custom_metrics: tuple[_CustomMetric, ...] = ()

    def build(self) -> EngineMetrics:
        def metric(spec: str) -> Metric | None:
            return Metric(spec) if spec else None

        return EngineMetrics(
            waiting=metric(self.queued_requests_spec),
            running=metric(self.running_requests_spec),
            kv_usage=metric(self.kv_usage_spec),
            lora=metric(self.lora_spec),
            cache_info=metric(self.cache_info_spec),
            block_size_label=self.cache_block_size_label_name,
            blocks_label=self.cache_num_blocks_label_name,
            block_size=metric(self.cache_block_size_spec),
            blocks=metric(self.cache_num_blocks_spec),
            attributes={
                each.attribute_key: Metric(each.metric_spec) for each in self.custom_metrics
            },
        )


class _Extractor(Section, frozen=True):
    engine_label_key: str = ""
    default_engine: str = "vllm"
    engine_configs: tuple[_EngineConfig, ...] = ()


class MetricsExtractor(BuiltIn):
    name = "core-metrics-extractor"
    parameters: _Extractor

    def link(self, siblings: Siblings) -> None:
        given = self.parameters
        try:
            self.engines = {**ENGINES, **{each.name: each.build() for each in given.engine_configs}}
        except ValueError as error:
            raise InputError(f"engineConfigs: {error}") from None
        if given.default_engine not in self.engines:
            known = ", ".join(self.engines)
            raise InputError(f"defaultEngine {given.default_engine!r} is not one of {known}")

    def read(
        self, page: bytes, labels: Mapping[str, str], last_engine: str = ""
    ) -> tuple[str, Reading] | None:
        """Name the engine that wrote `page` and read it, trying the likeliest engines first."""
        keys = self.parameters.engine_label_key, *_ENGINE_LABELS
        likely = *map(labels.get, keys), last_engine, self.parameters.default_engine
        for name in dict.fromkeys((*likely, *self.engines)):
            if name in self.engines and (reading := self.engines[name].read(page)):
                return name, reading
        return None


class EndpointNotificationSource(BuiltIn):
    """Accepted for files that name it: endpoints' arrivals and departures are always followed."""

    name = "endpoint-notification-source"


class _FileDiscovery(Section, frozen=True):
    path: str
    watch_file: bool = False


class FileDiscovery(BuiltIn):
    name = "file-discovery"
    parameters: _FileDiscovery


class _Renderer(Section, frozen=True):
    url: str = ""
    timeout: Seconds = Seconds(0.4)

    def __post_init__(self) -> None:
        url = urlsplit(self.url)
        if self.url and not (url.scheme in ("http", "https") and url.hostname and url.port != 0):
            raise ValueError(f"{self.url!r} is not a URL; write one like http://localhost:8000")


class _Tokens(Section, frozen=True):
    model_name: str = ""
    vllm: _Renderer = _Renderer()
    estimate: dict[str, Any] = {}


class TokenProducer(BuiltIn):
    """Estimates tokens from bytes, or with `vllm.url` has a vLLM server count them."""

    name = "token-producer"
    parameters: _Tokens

    def link(self, siblings: Siblings) -> None:
        if self.parameters.estimate:
            siblings.warn(f"estimate of {self.name} is ignored: a picture counts as 256 tokens")

    @property
    def url(self) -> str:
        return self.parameters.vllm.url.rstrip("/")


class Parser(BuiltIn):
    """Says which paths carry a model and a prompt. Other requests pass through unread."""

    paths: tuple[str, ...] = ()


class OpenAiParser(Parser):
    name = "openai-parser"
    paths = *bodies.OPENAI_PATHS, bodies.CONVERSATION_PATH


class AnthropicParser(Parser):
    name = "anthropic-parser"
    paths = bodies.ANTHROPIC_PATHS


class VllmParser(Parser):
    name = "vllmhttp-parser"
    paths = (bodies.GENERATE_PATH,)


class PassthroughParser(Parser):
    name = "passthrough-parser"
