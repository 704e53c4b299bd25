"""The router's metrics, under llm-d's names and the older ones that dashboards still use."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from itertools import accumulate, chain
from statistics import fmean, pstdev
from time import monotonic

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from moorage.routing.dispatcher import Dispatcher
from moorage.routing.tally import Histogram
from moorage.web.metric_lines import metric_family

_PREFIX = "llm_d_epp_"
_REQUEST = "model_name", "target_model_name", "fairness_id", "priority"
# Clients choose these, or they name what is one tenant's, such as its adapter.
_TENANTS_LABELS = frozenset((*_REQUEST[:3], "target_model", "model_rewrite_name"))
# The attribute of a RequestTally, its metric, and the metric's older name.
_REQUEST_HISTOGRAMS = (
    ("duration", "request_duration_seconds", "request_duration_seconds"),
    ("request_size", "request_size_bytes", "request_sizes"),
    ("response_size", "response_size_bytes", "response_sizes"),
    ("input_tokens", "request_input_tokens", "input_tokens"),
    ("output_tokens", "request_output_tokens", "output_tokens"),
    ("cached_tokens", "request_cached_tokens", ""),
    ("ttft", "request_ttft_seconds", ""),
    ("ntpot", "request_ntpot_seconds", "normalized_time_per_output_token_seconds"),
    ("tpot", "request_streaming_tpot_seconds", ""),
    ("itl", "request_streaming_itl_seconds", ""),
)
_LOADS = (
    ("kv_usage", "kv_cache_utilization"),
    ("waiting", "queue_size"),
    ("running", "running_requests"),
)

Rows = Iterable[tuple[Sequence[str], float]]


class RouterCollector(Collector):
    """Runs on a thread, so it copies each table, which is atomic, before going through it."""

    def __init__(self, dispatcher: Dispatcher, pool_name: str, *, in_full: bool) -> None:
        self._in_full = in_full
        self._dispatcher = dispatcher
        self._pool = pool_name
        self._version = version("moorage")

    def collect(self) -> Iterator[Metric]:
        families = chain(
            self._requests(), self._endpoints(), self._scheduler(), self._flow_control()
        )
        return families if self._in_full else map(_without_tenants, families)

    def _requests(self) -> Iterator[Metric]:
        def names(name: str, older: str) -> list[str]:
            return [_PREFIX + name, *([f"inference_objective_{older}"] if older else [])]

        tallies = list(self._dispatcher.tally.requests.values())
        rows: Rows = [(each.labels, each.total) for each in tallies]
        yield from _numbers(names("request_total", "request_total"), _REQUEST, rows)
        rows = [((*t.labels, code), n) for t in tallies for code, n in list(t.errors.items())]
        both = names("request_error_total", "request_error_total")
        yield from _numbers(both, (*_REQUEST, "error_code"), rows)
        rows = [(each.labels, each.running) for each in tallies]
        yield from _numbers(names("request_running", "running_requests"), _REQUEST, rows)
        for attribute, name, older in _REQUEST_HISTOGRAMS:
            series = [(each.labels, getattr(each, attribute)) for each in tallies]
            yield from _histograms(names(name, older), _REQUEST, series)

    def _endpoints(self) -> Iterator[Metric]:
        servers, pool = self._dispatcher.pool.servers, (self._pool,)
        for attribute, name in _LOADS:
            values = [getattr(each, attribute) for each in servers] or [0]
            both = f"{_PREFIX}average_{name}", f"inference_pool_average_{name}"
            yield from _numbers(both, ["name"], [(pool, fmean(values))])
            yield from _numbers([f"{_PREFIX}std_dev_{name}"], ["name"], [(pool, pstdev(values))])
        ready = sum(each.health.ejected_until <= monotonic() for each in servers)
        both = f"{_PREFIX}ready_endpoints", "inference_pool_ready_pods"
        yield from _numbers(both, ["name"], [(pool, ready)])
        rows = [((self._pool, each.name), each.waiting) for each in servers]
        name = f"{_PREFIX}per_endpoint_queue_size"
        yield from _numbers([name], ["name", "model_server_endpoint"], rows)
        yield from _numbers(
            ["inference_pool_per_pod_queue_size"], ["name", "model_server_pod"], rows
        )
        for attribute, name in (("in_flight", "requests"), ("in_flight_tokens", "tokens")):
            rows = [((each.name, each.namespace), getattr(each, attribute)) for each in servers]
            yield from _numbers([f"{_PREFIX}inflight_{name}"], ["endpoint_name", "namespace"], rows)

    def _scheduler(self) -> Iterator[Metric]:
        tally, prefixes = self._dispatcher.tally, self._dispatcher.policy.prefixes
        for name, histogram in (
            ("scheduler_e2e_duration_seconds", tally.scheduling),
            ("prefix_indexer_hit_ratio", tally.hit_ratio),
            ("prefix_indexer_hit_bytes", tally.hit_bytes),
        ):
            yield from _histograms(_extension(name), (), [((), histogram)])
        labels = ["extension_point", "plugin_type", "plugin_name"]
        yield from _histograms(
            _extension("plugin_duration_seconds"), labels, list(tally.hooks.items())
        )
        labels = ["status", "target_model_name", "endpoint_name", "namespace", "port"]
        yield from _numbers(
            _extension("scheduler_attempts_total"), labels, list(tally.attempts.items())
        )
        labels = ["model_rewrite_name", "model_name", "target_model"]
        rows: Rows = list(tally.rewrites.items())
        yield from _numbers(_extension("model_rewrite_decisions_total"), labels, rows)
        labels, rows = ["model_name", "decision_type"], list(tally.stages.items())
        yield from _numbers([f"{_PREFIX}disagg_decision_total"], labels, rows)
        size = sum(map(prefixes.size, self._dispatcher.pool.servers))
        yield from _numbers(_extension("prefix_indexer_size"), (), [((), size)])
        yield from _numbers(
            _extension("datalayer_poll_errors_total"), (), [((), tally.poll_errors)]
        )
        yield from _numbers(_extension("info"), ["build_ref"], [([self._version], 1)])
        yield from _numbers(["moorage_route_retries_total"], (), [((), tally.retries)])
        rows = [([result], tally.reloads[result]) for result in ("applied", "refused")]
        yield from _numbers(["moorage_route_reloads_total"], ["result"], rows)

    def _flow_control(self) -> Iterator[Metric]:
        dispatcher, pool = self._dispatcher, (self._pool,)
        bands = [([str(priority)], band) for priority, band in list(dispatcher.queue.bands.items())]
        rows: Rows = [(labels, len(band.waiters)) for labels, band in bands]
        yield from _numbers(_extension("flow_control_queue_size"), ["priority"], rows)
        rows = [(labels, band.bytes) for labels, band in bands]
        yield from _numbers(_extension("flow_control_queue_bytes"), ["priority"], rows)
        rows = [(pool, dispatcher.saturation(monotonic()))]
        yield from _numbers(_extension("flow_control_pool_saturation"), ["inference_pool"], rows)
        rows = [(pool, sum(each.stale for each in dispatcher.pool.servers))]
        yield from _numbers(_extension("flow_control_stale_endpoints"), ["inference_pool"], rows)
        labels = *_REQUEST, "outcome"
        waits = [
            ((*tally.labels, outcome), histogram)
            for tally in list(dispatcher.tally.requests.values())
            for outcome, histogram in list(tally.queue_outcomes.items())
        ]
        yield from _histograms(
            _extension("flow_control_request_queue_duration_seconds"), labels, waits
        )
        rows = [(values, sum(histogram.counts)) for values, histogram in waits]
        yield from _numbers(_extension("flow_control_requests_total"), labels, rows)


def _without_tenants(family: Metric) -> Metric:
    """Adds up the series that differ only in such labels."""
    sums: defaultdict[tuple[str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
    for sample in family.samples:
        labels = tuple(pair for pair in sample.labels.items() if pair[0] not in _TENANTS_LABELS)
        sums[sample.name, labels] += sample.value
    family.samples = [Sample(name, dict(labels), value) for (name, labels), value in sums.items()]
    return family


def _extension(name: str) -> tuple[str, str]:
    return _PREFIX + name, f"inference_extension_{name}"


def _help(names: Sequence[str]) -> str:
    return names[0].removeprefix(_PREFIX).replace("_", " ").capitalize()


def _numbers(names: Sequence[str], labels: Sequence[str], rows: Rows) -> Iterator[Metric]:
    values = {tuple(key): number for key, number in rows}
    return (metric_family(name, _help(names), " ".join(labels), values) for name in names)


def _histograms(
    names: Sequence[str], labels: Sequence[str], rows: Sequence[tuple[Sequence[str], Histogram]]
) -> Iterator[Metric]:
    for name in names:
        family = HistogramMetricFamily(name, _help(names), labels=labels)
        for values, histogram in rows:
            if any(histogram.counts):
                bounds = *map(str, map(float, histogram.bounds)), "+Inf"
                buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
                family.add_metric(values, buckets, histogram.sum)
        yield family
