"""Who used what: the requests of pods, times the hours for which they held a node."""

import math
from collections import defaultdict
from datetime import datetime

import msgspec
import numpy as np

from moorage.cluster.columns import Floats
from moorage.history.records import By, Selection, Source, decode_requests, moment, unit_of
from moorage.objects.errors import InputError
from moorage.objects.size import accelerators

MOST_BUCKETS = 1000
_MOST_CELLS = 200_000
"""Names times buckets."""


class Use(msgspec.Struct, omit_defaults=True):
    name: str
    hours: dict[str, float]
    """By resource. CPU is in cores, and memory in GiB."""
    series: dict[str, list[float]] | None = None
    """The same, for each bucket."""


class UsageReport(msgspec.Struct):
    usage: list[Use]
    """The most accelerators first, then the most CPU."""
    buckets: list[datetime]
    """When each begins. Empty if no step was asked for."""
    complete_since: datetime | None
    """Set by a scheduler that has no database, and so knows only the recent past."""


def usage_report(source: Source, selection: Selection, by: By, step: float | None) -> UsageReport:
    """Buckets begin at multiples of `step`, so a day's begins at midnight UTC."""
    origin = selection.since // step * step if step else selection.since
    width = step or max(selection.until - origin, 1.0)
    count = max(math.ceil((selection.until - origin) / width), 1)
    if count > MOST_BUCKETS:
        raise InputError(f"--step: that makes {count:,} buckets; the limit is {MOST_BUCKETS:,}")
    amounts: dict[str, dict[str, Floats]] = defaultdict(dict)
    for name, requests, first, last, runs, starts, ends in source.stretches(
        selection, by, origin, width
    ):
        seconds = np.zeros(count + 1)  # a run that goes on to `until` may end in one more
        seconds[first:last] = runs * width
        seconds[first] -= starts - runs * first * width
        seconds[last] += ends - runs * last * width
        own = amounts[name]
        for resource, amount in decode_requests(requests).items():
            hours = seconds[:count] * (amount / unit_of(resource) / 3600)
            own[resource] = own[resource] + hours if resource in own else hours
        if step and len(amounts) * count > _MOST_CELLS:
            raise InputError(f"--step: {count:,} buckets are too many for so many {by}s")
    uses = [_use(name, dict(sorted(own.items())), bool(step)) for name, own in amounts.items()]
    uses.sort(key=lambda use: (-accelerators(use.hours), -use.hours.get("cpu", 0), use.name))
    buckets = [moment(origin + index * step) for index in range(count)] if step else []
    since = source.complete_since
    return UsageReport(uses, buckets, None if since is None else moment(since))


def _use(name: str, hours: dict[str, Floats], with_series: bool) -> Use:
    totals = {resource: round(float(own.sum()), 6) for resource, own in hours.items()}
    series = {resource: own.clip(0).round(6).tolist() for resource, own in hours.items()}
    return Use(name, totals, series if with_series else None)
