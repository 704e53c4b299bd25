"""Reading a model server's load from its Prometheus page.

A general parser spends milliseconds on a page that is read twenty times a second, so this one
searches for the few lines that it wants and looks at nothing else.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

_SPEC = re.compile(r"\s*([a-zA-Z_:][a-zA-Z0-9_:]*)\s*(?:\{([^{}]*)\})?\s*")
_LABEL = re.compile(rb'(?<!\w)(\w++)\s*+=\s*+"((?:[^"\\]|\\.)*+)"')
_MAX_LINE_BYTES = 16_384
_MAX_SERIES = 4096
_MAX_VALUE = 1e12

Labels = Mapping[bytes, bytes]


class Metric:
    """A metric spec, `name` or `name{label=value,...}`, with any older names."""

    def __init__(self, spec: str, *older: str) -> None:
        match = _SPEC.fullmatch(spec)
        pairs = [pair.partition("=") for pair in (match[2] or "").split(",")] if match else []
        if match is None or any(name.strip() and not equals for name, equals, _ in pairs):
            raise ValueError(f"{spec!r} is not a metric; write name or name{{label=value}}")
        self._labels = {
            name.strip().encode(): value.strip().strip('"').encode()
            for name, equals, value in pairs
            if equals
        }
        names = [each for name in (match[1], *older) for each in (name, name.replace(":", "_"))]
        self._needles = [f"\n{name}".encode() for name in dict.fromkeys(names)]
        self._repeated = match[1].startswith("sglang")

    def is_declared(self, page: bytes) -> bool:
        """A metric with labels has no series until it is first set, but it has its TYPE line."""
        return any(b"\n# TYPE %b " % needle[1:] in page for needle in self._needles)

    def values(self, page: bytes) -> list[float]:
        """One for each part of the server that has requests of its own."""
        series = self.series(page)
        if not self._repeated or len(series) < 2:
            return [value for _, value in series]
        # Every rank of a data-parallel group reports the group's figure, and with priorities
        # each gives both the total and its parts.
        groups: dict[bytes | None, float] = {}
        for labels, value in series:
            group = _labels(labels).get(b"dp_rank")
            groups[group] = max(value, groups.get(group, value))
        return list(groups.values())

    def series(self, page: bytes) -> list[tuple[bytes, float]]:
        """The labels and value of each series. `page` must start and end with a newline."""
        for needle in self._needles:
            found: list[tuple[bytes, float]] = []
            end = 0
            while len(found) < _MAX_SERIES and (start := page.find(needle, end)) >= 0:
                start += len(needle)
                end = page.find(b"\n", start)
                sample = _sample(page[start:end]) if end - start < _MAX_LINE_BYTES else None
                if sample and (
                    not self._labels or self._labels.items() <= _labels(sample[0]).items()
                ):
                    found.append(sample)
            if found:
                return found
        return []


def _sample(rest: bytes) -> tuple[bytes, float] | None:
    """Split what follows a metric's name on its line."""
    labels = b""
    if rest.lstrip().startswith(b"{"):
        labels, _, rest = rest.rpartition(b"}")
    elif not rest[:1].isspace():
        return None  # a longer name
    try:
        value = float(rest.split(maxsplit=1)[0])
    except (ValueError, IndexError):
        return None
    return (labels, value) if abs(value) <= _MAX_VALUE else None


def _labels(text: bytes) -> dict[bytes, bytes]:
    return dict(_LABEL.findall(text))


@dataclass(slots=True)
class Reading:
    """What one page says. None stands for a metric that it lacks."""

    waiting: int | None = None
    running: int | None = None
    kv_usage: float | None = None
    block_tokens: int | None = None
    blocks: int | None = None
    adapters: tuple[frozenset[str], frozenset[str], int] | None = None
    """Those running, those waiting, and the limit."""
    takes_adapters: bool = False
    tokens: float | None = None
    """A count that grows with every step of work."""
    started: float | None = None
    attributes: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class EngineMetrics:
    """Where one kind of model server reports its load."""

    waiting: Metric | None = None
    running: Metric | None = None
    kv_usage: Metric | None = None
    lora: Metric | None = None
    cache_info: Metric | None = None
    block_size_label: str = "block_size"
    blocks_label: str = "num_gpu_blocks"
    block_size: Metric | None = None
    blocks: Metric | None = None
    tokens: tuple[Metric, ...] = ()
    attributes: Mapping[str, Metric] = field(default_factory=dict)

    def read(self, text: bytes) -> Reading | None:
        """None if the page has nothing of this engine's."""
        page = b"\n%b\n" % text
        reading = Reading(
            waiting=_total(self.waiting, page),
            running=_total(self.running, page),
            blocks=_total(self.blocks, page),
        )
        if (usage := _mean(self.kv_usage, page)) is not None:
            reading.kv_usage = min(max(usage, 0.0), 1.0)
        if (size := _mean(self.block_size, page)) is not None:
            reading.block_tokens = max(int(size), 0)
        if self.cache_info and (series := self.cache_info.series(page)):
            caches = [_labels(labels) for labels, _ in series]
            reading.block_tokens = _whole(caches[0], self.block_size_label)
            reading.blocks = sum(_whole(cache, self.blocks_label) for cache in caches)
        if self.lora and (series := self.lora.series(page)):
            # The value is a timestamp, and old series linger.
            newest = _labels(max(series, key=lambda each: each[1])[0])
            reading.adapters = (
                _names(newest, b"running_lora_adapters"),
                _names(newest, b"waiting_lora_adapters"),
                _whole(newest, "max_lora"),
            )
        for key, metric in self.attributes.items():
            if (value := _mean(metric, page)) is not None:
                reading.attributes[key] = value
        if reading == _NOTHING:
            return None
        reading.takes_adapters = bool(
            reading.adapters or (self.lora and self.lora.is_declared(page))
        )
        if counts := [value for metric in self.tokens for value in metric.values(page)]:
            reading.tokens = sum(counts)
        reading.started = _mean(_STARTED, page)
        return reading


def _total(metric: Metric | None, page: bytes) -> int | None:
    values = metric.values(page) if metric else None
    return max(int(sum(values)), 0) if values else None


def _mean(metric: Metric | None, page: bytes) -> float | None:
    values = metric.values(page) if metric else None
    return sum(values) / len(values) if values else None


def _whole(labels: Labels, name: str) -> int:
    digits = labels.get(name.encode(), b"")
    return int(digits) if digits.isdigit() and len(digits) < 10 else 0


def _names(labels: Labels, name: bytes) -> frozenset[str]:
    items = labels.get(name, b"").decode(errors="replace").split(",")
    return frozenset(filter(None, map(str.strip, items)))


_NOTHING = Reading()
_STARTED = Metric("process_start_time_seconds")
_TRITON_REQUESTS = "nv_trt_llm_request_metrics{request_type=%s}"
_TRITON_BLOCKS = "nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type=%s}"
ENGINES: Mapping[str, EngineMetrics] = {
    "vllm": EngineMetrics(
        waiting=Metric("vllm:num_requests_waiting"),
        running=Metric("vllm:num_requests_running"),
        kv_usage=Metric("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
        lora=Metric("vllm:lora_requests_info"),
        cache_info=Metric("vllm:cache_config_info"),
        tokens=(Metric("vllm:prompt_tokens_total"), Metric("vllm:generation_tokens_total")),
    ),
    "sglang": EngineMetrics(
        waiting=Metric("sglang:num_queue_reqs"),
        running=Metric("sglang:num_running_reqs"),
        kv_usage=Metric("sglang:token_usage"),
        cache_info=Metric("sglang:cache_config_info"),
        block_size_label="page_size",
        blocks_label="num_pages",
        block_size=Metric("sglang:page_size"),
        blocks=Metric("sglang:num_pages"),
    ),
    "trtllm-serve": EngineMetrics(
        waiting=Metric("trtllm_num_requests_waiting"),
        running=Metric("trtllm_num_requests_running"),
        kv_usage=Metric("trtllm_kv_cache_utilization"),
        block_size=Metric("trtllm_kv_cache_tokens_per_block"),
        blocks=Metric("trtllm_kv_cache_max_blocks"),
    ),
    "triton-tensorrt-llm": EngineMetrics(
        waiting=Metric(_TRITON_REQUESTS % "waiting"),
        running=Metric(_TRITON_REQUESTS % "scheduled"),
        kv_usage=Metric(_TRITON_BLOCKS % "fraction"),
        block_size=Metric(_TRITON_BLOCKS % "tokens_per"),
        blocks=Metric(_TRITON_BLOCKS % "max"),
    ),
    # The endpoint picker takes nv_inference_exec_count for `running`, but that only ever grows.
    "triton": EngineMetrics(waiting=Metric("nv_inference_pending_request_count")),
    "llama.cpp": EngineMetrics(
        waiting=Metric("llamacpp:requests_deferred"),
        running=Metric("llamacpp:requests_processing"),
        kv_usage=Metric("llamacpp:kv_cache_usage_ratio"),
    ),
}
