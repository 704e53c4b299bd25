"""How much of one resource a group of services may soon use, judged from what it has used."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Caution:
    """The services get their recent peak, and above it the largest of three kinds of room."""

    warm_up_seconds: float
    """Until a pod has been measured for this long, it counts as using its request."""
    peak_half_life_seconds: float
    growth: float
    """Room for all to grow by this fraction of the peak."""
    burst: int
    """Room for any one pod to jump to its request: at most this much, beside `growth`."""
    surprises: float = 2.5
    """Room for this many times the most by which a reading has lately beaten the peak."""
    surprise_half_life_seconds: float = 8 * 3600
    most_for_surprises: float = 0.3
    """As a fraction of the requests, so that one large step does not stop all lending."""


# bench/reclaim.py replays a trace through these. CPU comes back the instant that a service wants
# it. Memory comes back only by eviction, so it is lent more slowly.
CPU_CAUTION = Caution(warm_up_seconds=60, peak_half_life_seconds=120, growth=0.15, burst=4000)
MEMORY_CAUTION = Caution(
    warm_up_seconds=300,
    peak_half_life_seconds=3600,
    growth=0.1,
    burst=0,
    surprises=1.5,
    surprise_half_life_seconds=2 * 3600,
    most_for_surprises=0.2,
)
# An expectation falls no sooner than this, or batch would be moved at every reading.
_HOLD_SECONDS = 30


class _Reading(NamedTuple):
    amount: int
    at: float
    since: float
    """When this run of readings began."""


class Usage:
    """Amounts are millicores or bytes, and pods are known by UID."""

    def __init__(self, caution: Caution, stale_seconds: float) -> None:
        self._caution = caution
        self._stale_seconds = stale_seconds
        self._readings: dict[str, _Reading] = {}
        self._warmed_up: set[str] = set()
        self._peak = self._surprise = 0.0
        self._at = 0.0
        self._expected: list[tuple[float, int]] = []

    def observe(self, members: Mapping[str, int], readings: Mapping[str, int], now: float) -> None:
        """`members` gives requests. One that has no reading keeps its last, until that is stale."""
        caution, elapsed, self._at = self._caution, max(0.0, now - self._at), now
        self._peak = self._peak_of(members)
        self._readings = {uid: each for uid, each in self._readings.items() if uid in members}
        self._warmed_up.intersection_update(members)
        starting = 0
        for uid in members:
            if uid in readings:
                last = self._readings.get(uid)
                since = last.since if last and self._is_fresh(last, now) else now
                self._readings[uid] = _Reading(readings[uid], now, since)
                if now - since >= caution.warm_up_seconds:
                    self._warmed_up.add(uid)
                else:
                    starting += max(0, readings[uid] - (last.amount if last else 0))
        total = sum(reading.amount for reading in self._readings.values())
        self._surprise *= 0.5 ** (elapsed / caution.surprise_half_life_seconds)
        self._surprise = max(self._surprise, total - starting - self._peak)
        self._peak = max(total, self._peak * 0.5 ** (elapsed / caution.peak_half_life_seconds))
        recent = (each for each in self._expected if 0 <= now - each[0] < _HOLD_SECONDS)
        self._expected = [*recent, (now, self._expected_now(members, now))]

    def expected(self, requests: Mapping[str, int], now: float) -> int:
        """With new pods, and those whose readings are stale, counted at their requests."""
        return max([self._expected_now(requests, now), *(amount for _, amount in self._expected)])

    def _expected_now(self, requests: Mapping[str, int], now: float) -> int:
        doubtful = {
            uid
            for uid in requests
            if (last := self._readings.get(uid)) is None
            or not self._is_fresh(last, now)
            or last.at - last.since < self._caution.warm_up_seconds
        }
        return self._with_requests_of(doubtful, requests)

    def known(self, requests: Mapping[str, int], old: Collection[str]) -> int:
        """Like `expected`, but a lack of readings adds nothing for `old` or once-measured pods."""
        new = {uid for uid in requests if uid not in self._warmed_up and uid not in old}
        return self._with_requests_of(new, requests)

    def _with_requests_of(self, doubtful: set[str], requests: Mapping[str, int]) -> int:
        caution, peak = self._caution, self._peak_of(requests)
        promised = measured = largest = 0
        for uid, request in requests.items():
            last = self._readings.get(uid)
            unused = max(0, request - (last.amount if last else 0))
            if uid in doubtful:
                promised += unused
            elif last:
                measured += request
                largest = max(largest, unused)
        growth = caution.growth * peak
        surprise = min(caution.surprises * self._surprise, caution.most_for_surprises * measured)
        return round(peak + promised + max(growth, min(largest, caution.burst + growth), surprise))

    def _peak_of(self, members: Collection[str]) -> float:
        """What pods used that have left is no longer part of it."""
        left = sum(each.amount for uid, each in self._readings.items() if uid not in members)
        return max(0.0, self._peak - left)

    def _is_fresh(self, reading: _Reading, now: float) -> bool:
        return 0 <= now - reading.at <= self._stale_seconds
