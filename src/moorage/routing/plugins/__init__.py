"""The built-in request plugins, by the type that an EndpointPickerConfig gives them."""

import inspect
from collections.abc import Mapping

from moorage.routing.plugins import (
    fairness,
    first_token,
    handlers,
    labels,
    load,
    original,
    pickers,
    precise,
    prefix,
    saturation,
    session,
    sources,
)
from moorage.routing.plugins.base import BuiltIn

_MODULES = (
    *(fairness, first_token, handlers, labels, load, original),
    *(pickers, precise, prefix, saturation, session, sources),
)
# A class that has not been given a type of its own is a base for others.
BUILT_IN: Mapping[str, type[BuiltIn]] = {
    kind.name: kind
    for module in _MODULES
    for _, kind in inspect.getmembers(module, inspect.isclass)
    if issubclass(kind, BuiltIn) and kind.name != kind.__name__
} | {
    "kv-cache-scorer": load.KvCacheScorer,
    "by-label-selector": labels.LabelSelectorFilter,
    "prefill-header-handler": handlers.DisaggHeadersHandler,
    "eviction-sheddable-filter": saturation.SheddableEviction,
    "eviction-priority-then-time-ordering": saturation.EvictionOrder,
}

UNSUPPORTED = (
    "agent-identity",
    "burst-prefix-cache-producer",
    "dcgm-data-source",
    "dcgm-extractor",
    "disaggregatedset-rollout-screener",
    "k8s-notification-source",
    "latency-scorer",
    "latency-slo-admitter",
    "local-syncer",
    "mm-embeddings-cache-producer",
    "mm-embeddings-cache-scorer",
    "mock-metrics-source",
    "models-data-extractor",
    "models-data-source",
    "models-extractor",
    "multicluster-*",
    "p2p-source-producer",
    "predicted-latency-producer",
    "request-attribute-reporter",
    "sglanghttp-parser",
    "slo-headroom-tier-filter",
    "topology-affinity-filter",
    "topology-affinity-scorer",
    "topology-extractor",
    "vertexai-parser",
    "vllmgrpc-parser",
)
"""The endpoint picker's types that we lack."""
