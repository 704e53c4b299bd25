"""Durations as Go programs write them, such as `1m30s`."""

import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h)"
_DURATION = re.compile(rf"[+-]?(?:0|(?:{_PART})+)")
_DAYS = re.compile(r"([0-9]{1,5}(?:\.[0-9]{1,9})?)d(.*)")
_MAX_SECONDS = 2**63 / 1e9


def parse_duration(text: str) -> float:
    """Return the seconds in `text`, or raise ValueError."""
    if len(text) > 100 or not _DURATION.fullmatch(text):
        raise ValueError(f"{text[:100]!r} is not a duration; write one like 500ms, 15s or 1m30s")
    seconds = sum((float(n) * _SECONDS[unit] for n, unit in re.findall(_PART, text)), 0.0)
    if seconds > _MAX_SECONDS:
        raise ValueError(f"{text!r} is longer than the longest duration, 292 years")
    return -seconds if text.startswith("-") else seconds


def parse_long_duration(text: str) -> float:
    """It may begin with days, as in `7d` or `1d12h`, which Go does not allow."""
    days, rest = match.groups() if (match := _DAYS.fullmatch(text)) else ("0", text)
    try:
        seconds = parse_duration(rest or "0" * bool(match))
    except ValueError:
        raise ValueError(f"{text[:100]!r} is not a duration; write one like 90m or 7d") from None
    if seconds < 0:
        raise ValueError(f"{text!r} is negative")
    return float(days) * 86400 + seconds


def parse_positive_duration(text: str) -> float:
    if (seconds := parse_duration(text)) <= 0:
        raise ValueError(f"{text!r} is not above zero")
    return seconds


def format_duration(seconds: float) -> str:
    """Write `seconds` as Go would: `1h0m0s`, `1m30s`, `500ms`."""
    nanos = round(abs(seconds) * 1e9)
    if nanos == 0:
        return "0s"
    sign = "-" if seconds < 0 else ""
    for unit, size in (("ns", 1), ("µs", 10**3), ("ms", 10**6)):
        if nanos < 1000 * size:
            return f"{sign}{_decimal(nanos, size)}{unit}"
    minutes, nanos = divmod(nanos, 60 * 10**9)
    hours, minutes = divmod(minutes, 60)
    head = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return f"{sign}{head}{_decimal(nanos, 10**9)}s"


def _decimal(amount: int, size: int) -> str:
    whole, rest = divmod(amount, size)
    return f"{whole}.{rest:0{len(str(size)) - 1}d}".rstrip("0").rstrip(".")
