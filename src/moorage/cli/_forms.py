"""The files of the router and the agent, for `validate`. Each goes to the reader that uses it."""

import json
import logging
from collections.abc import Sequence
from logging.handlers import BufferingHandler
from typing import Any

import msgspec

from moorage.objects.errors import InputError
from moorage.offline.validation import Form

_ROUTING_RULES = ("InferenceObjective", "InferenceModelRewrite", "InferenceModel")


def _check_endpoints(document: dict[str, Any], source: str) -> Sequence[str]:
    from moorage.router.discovery_files import log, read_endpoints

    # A running router logs a bad entry and goes on. Here that is an error.
    skipped = BufferingHandler(capacity=2**31)
    skipped.setLevel(logging.WARNING)
    log.addHandler(skipped)
    try:
        read_endpoints(json.dumps(document).encode(), source)
    finally:
        log.removeHandler(skipped)
    if skipped.buffer:
        raise InputError(
            *(each.getMessage().replace("skipping ", "", 1) for each in skipped.buffer)
        )
    return ()


def _check_routing_rule(document: dict[str, Any], source: str) -> Sequence[str]:
    from moorage.router.discovery_files import read_catalog

    read_catalog(json.dumps(document).encode(), source)
    return ()


def _check_kubelet(document: dict[str, Any], source: str) -> Sequence[str]:
    from moorage.agent.kubelet import KubeletConfig

    try:
        config = msgspec.convert(document, KubeletConfig)
        config.reserved_count  # noqa: B018 - raises for a malformed quantity
    except (msgspec.ValidationError, ValueError) as error:
        raise InputError(f"{source}: {error}") from None
    if config.cpu_manager_policy == "static":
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
