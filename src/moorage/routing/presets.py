"""Policies that have a name, so that they need no file."""

from moorage.objects.errors import InputError
from moorage.routing.config import Config, read_config

_PRESETS = {
    "default": """
        plugins: [{type: time-to-first-token-scorer}]
    """,
    # What llm-d's guides recommend, as their optimized baseline.
    "llm-d": """
        plugins: [{type: prefix-cache-affinity-filter}, {type: token-load-scorer}]
    """,
    # What the endpoint picker does when it is given no configuration.
    "upstream": """
        plugins:
        - {type: queue-scorer}
        - {type: kv-cache-utilization-scorer}
        - {type: prefix-cache-scorer}
        schedulingProfiles:
        - name: default
          plugins:
          - {pluginRef: queue-scorer, weight: 2}
          - {pluginRef: kv-cache-utilization-scorer, weight: 2}
          - {pluginRef: prefix-cache-scorer, weight: 3}
    """,
    # The endpoint picker of April 2025.
    "original": """
        plugins:
        - {type: sheddable-capacity-filter, name: capacity}
        - {type: low-queue-filter, name: low}
        - {type: lora-affinity-filter, name: lora}
        - {type: least-queue-filter, name: queue}
        - {type: least-kv-cache-filter, name: kv}
        - {type: random-picker}
        - type: decision-tree-filter
          parameters:
            current: {pluginRef: low}
            nextOnSuccess:
              decisionTree:
                current: {pluginRef: lora}
                nextOnSuccessOrFailure:
                  decisionTree:
                    current: {pluginRef: queue}
                    nextOnSuccessOrFailure: {pluginRef: kv}
            nextOnFailure:
              decisionTree:
                current: {pluginRef: queue}
                nextOnSuccessOrFailure:
                  decisionTree:
                    current: {pluginRef: lora}
                    nextOnSuccessOrFailure: {pluginRef: kv}
        schedulingProfiles:
        - name: default
          plugins: [{pluginRef: capacity}, {pluginRef: decision-tree-filter}]
    """,
    "least-load": """
        plugins: [{type: active-request-scorer}]
    """,
    "random": """
        plugins: [{type: random-picker}]
    """,
}
PRESETS = tuple(_PRESETS)


def preset(name: str) -> Config:
    if name not in _PRESETS:
        raise InputError(f"{name!r} is not a routing policy; use one of {', '.join(PRESETS)}")
    return read_config(_PRESETS[name], name)
