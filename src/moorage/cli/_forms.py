"""The files of the router and the agent, for `validate`. Each goes to the reader that uses it."""

import json
from collections.abc import Sequence
from typing import Any

from moorage.offline.validation import Form

_ROUTING_RULES = ("InferenceObjective", "InferenceModelRewrite", "InferenceModel")


def _check_endpoints(document: dict[str, Any], source: str) -> Sequence[str]:
    from moorage.router.discovery_files import read_endpoints

    read_endpoints(json.dumps(document).encode(), source, strict=True)
    return ()


def _check_routing_rule(document: dict[str, Any], source: str) -> Sequence[str]:
    from moorage.router.discovery_files import read_catalog

    read_catalog(json.dumps(document).encode(), source)
    return ()


def _check_kubelet(document: dict[str, Any], source: str) -> Sequence[str]:
    from moorage.agent.kubelet import convert_config

    if convert_config(document, source).cpu_manager_policy == "static":
        return [f"{source}: cpuManagerPolicy: the agent does not run beside static; set none"]
    return ()


FORMS = (
    Form("endpoints", lambda each: "endpoints" in each and "kind" not in each, _check_endpoints),
    Form("routing rules", lambda each: each.get("kind") in _ROUTING_RULES, _check_routing_rule),
    Form(
        "KubeletConfiguration",
        lambda each: each.get("kind") == "KubeletConfiguration",
        _check_kubelet,
    ),
)
