"""A queue's `properties`: YuniKorn's, and our optional ones."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from moorage.objects.duration import parse_duration, parse_long_duration, parse_positive_duration
from moorage.objects.quantity import parse_integer
from moorage.queues.flavors import MODEL_LABEL
from moorage.queues.lending import LENDING_LIMIT

_BOOLEANS = {
    **dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True),
    **dict.fromkeys(("0", "f", "F", "false", "False", "FALSE"), False),
}
_NOT_INHERITED = ("priority.policy", "priority.offset", "moorage.dev/weight", LENDING_LIMIT)
# YuniKorn pauses an application to save work. We do not retry a pod until something changes.
_WITHOUT_EFFECT = ("application.unschedasks.backoff", "application.unschedasks.backoff.delay")
REFUSED_IF_BAD = ("moorage.dev/usage-half-life", "moorage.dev/order")
"""No file written for YuniKorn has these, so a bad value need not be put up with."""
_READ_ELSEWHERE = LENDING_LIMIT, MODEL_LABEL


@dataclass(frozen=True, slots=True)
class Properties:
    """Times are in seconds."""

    fair: bool = False
    sort_by_priority: bool = True
    priority_fence: bool = False
    priority_offset: int = 0
    preemption_policy: str = "default"
    preemption_delay: float = 30.0
    quota_preemption_delay: float = 0.0
    weight: float = 1.0
    strict_fifo: bool = False
    min_run_time: float = 0.0
    priority_preemption: bool = False
    interruptible: bool = False
    # Other projects' queue objects set these five.
    reclaimable: bool = True
    """Whether other queues may evict its pods. Unlike `disabled`, it leaves its own alone."""
    reclaims_up_to: float = 0.0
    """How far above the asker's priority that of a pod in another queue may be."""
    outranks_all: bool = False
    """Its pods evict those of lower priority in any queue, as kube-scheduler's would."""
    flavors_in_order: bool = False
    """A pod borrows an earlier flavour before it takes a later one that it is guaranteed."""
    one_flavor: bool = False
    """A gang's equal pods are never split between flavours."""
    default_time_limit: float = math.inf
    usage_half_life: float = 0.0
    shortest_first: bool = False


def parse_bool(text: str) -> bool:
    if text not in _BOOLEANS:
        raise ValueError(f"{text[:40]!r} is neither true nor false")
    return _BOOLEANS[text]


def _one_of(**choices: Any) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if text.lower() not in choices:
            raise ValueError(f"{text[:40]!r} is not one of {', '.join(choices)}")
        return choices[text.lower()]

    return parse


def _duration(text: str) -> float:
    seconds = parse_duration(text)
    if seconds < 0:
        raise ValueError(f"{text!r} is negative")
    return seconds


def _half_life(text: str) -> float:
    if 0 < (seconds := parse_long_duration(text)) < 1:
        raise ValueError(f"{text!r} is under a second")
    return seconds


def _weight(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", text) or not float(text):
        raise ValueError(f"{text[:40]!r} is not a number above zero")
    return float(text)


_KNOWN: dict[str, tuple[str, Callable[[str], Any]]] = {
    "application.sort.policy": ("fair", _one_of(fifo=False, fair=True, stateaware=False)),
    "application.sort.priority": ("sort_by_priority", _one_of(enabled=True, disabled=False)),
    "priority.policy": ("priority_fence", _one_of(default=False, fence=True)),
    "priority.offset": ("priority_offset", lambda text: parse_integer(text, bits=32)),
    "preemption.policy": (
        "preemption_policy",
        _one_of(default="default", fence="fence", disabled="disabled"),
    ),
    "preemption.delay": ("preemption_delay", parse_positive_duration),
    "quota.preemption.delay": ("quota_preemption_delay", _duration),
    "moorage.dev/weight": ("weight", _weight),
    "moorage.dev/usage-half-life": ("usage_half_life", _half_life),
    "moorage.dev/order": ("shortest_first", _one_of(**{"default": False, "shortest-first": True})),
    "moorage.dev/strict-fifo": ("strict_fifo", parse_bool),
    "moorage.dev/min-run-time": ("min_run_time", _duration),
    "moorage.dev/priority-preemption": ("priority_preemption", parse_bool),
    "moorage.dev/interruptible": ("interruptible", parse_bool),
    "moorage.dev/default-time-limit": ("default_time_limit", parse_positive_duration),
}


def parse_properties(written: Mapping[str, str]) -> Properties:
    """A bad value gives way to the default, as in YuniKorn. `trap_in` tells people about it."""
    values = {}
    for key, (field, parse) in _KNOWN.items():
        try:
            values[field] = parse(written[key])
        except (KeyError, ValueError):
            continue
    if values.get("strict_fifo"):
        values.pop("shortest_first", None)
    return Properties(**values)


@lru_cache(maxsize=1024)
def trap_in(key: str, text: str) -> str | None:
    """Why this property will not do what its author meant, if we can tell."""
    if (key, text.lower()) == ("application.sort.policy", "stateaware"):
        return "stateaware is taken for fifo, so any number of applications may start at once"
    if key in _KNOWN:
        try:
            _KNOWN[key][1](text)
        except ValueError as error:
            return str(error) if key in REFUSED_IF_BAD else f"{error}, so the default applies"
        return None
    return _misspelt(key)


@lru_cache(maxsize=1024)
def _misspelt(key: str) -> str | None:
    if key in (*_WITHOUT_EFFECT, *_READ_ELSEWHERE) or len(key) > 60:
        return None
    cutoff = 0.5 if key.startswith("moorage.dev/") else 0.85
    close = difflib.get_close_matches(key, [*_KNOWN, *_READ_ELSEWHERE], n=1, cutoff=cutoff)
    return f"has no effect; did you mean {close[0]}?" if close else None


def inherit(parent: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """The properties of a managed queue, given its parent's."""
    passed = {key: value for key, value in parent.items() if key not in _NOT_INHERITED}
    if passed.get("preemption.policy", "").lower() != "disabled":
        passed.pop("preemption.policy", None)
    return {**passed, **own}
