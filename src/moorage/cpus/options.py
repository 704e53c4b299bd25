"""The policies' options. `moorage --help` loads this, so it imports little."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import StrEnum

PREFER_CLOSEST = "prefer-closest-numa-nodes"
SYSTEM_NAMESPACES = ("kube-system", "katalyst-system", "koordinator-system")


class Option(StrEnum):
    WHOLE_CORES = "full-pcpus-only"
    ACROSS_NUMA = "distribute-cpus-across-numa"
    STRICT_RESERVATION = "strict-cpu-reservation"
    BY_CACHE = "prefer-align-cpus-by-uncorecache"
    BY_SOCKET = "align-by-socket"
    ACROSS_CORES = "distribute-cpus-across-cores"


_CONFLICTS = (
    (Option.ACROSS_CORES, Option.WHOLE_CORES),
    (Option.ACROSS_CORES, Option.ACROSS_NUMA),
    (Option.ACROSS_CORES, Option.BY_CACHE),
    (Option.BY_CACHE, Option.ACROSS_NUMA),
)
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def parse_boolean(name: str, text: str) -> bool:
    """As Go programs read flags."""
    if (value := _BOOLEANS.get(text.strip().lower())) is None:
        raise ValueError(f"{name} is {text[:40]!r}; write true or false")
    return value


def parse_options(texts: Iterable[str]) -> frozenset[Option]:
    """Read `name` or `name=true`, alone or joined by commas. The last mention wins."""
    values = {}
    for item in (item for text in texts for item in text.split(",") if item.strip()):
        name, has_value, value = item.strip().partition("=")
        if name not in list(Option):
            close = get_close_matches(name[:80], list(Option), n=1)
            advice = f"did you mean {close[0]}?" if close else f"use {', '.join(Option)}"
            raise ValueError(f"there is no option {name[:80]!r}; {advice}")
        values[Option(name)] = parse_boolean(name, value) if has_value else True
    return frozenset(option for option, on in values.items() if on)


def check_options(options: frozenset[Option]) -> None:
    for one, other in _CONFLICTS:
        if one in options and other in options:
            raise ValueError(f"the options {one} and {other} cannot be used together")
