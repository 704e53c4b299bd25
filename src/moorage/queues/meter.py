"""One queue's or user's use of resources, which fades by half in each half-life."""

import math
from collections.abc import Mapping

from moorage.objects.resources import Resources, total_of

_PERIODS_IN_A_HALF_LIFE = 200
_LONGEST_PERIOD_SECONDS = 150.0
_LN2 = math.log(2)


class Meter:
    """Its maps are replaced and never changed, so a shallow copy keeps its state."""

    def __init__(self, half_life: float, now: float) -> None:
        self.half_life = half_life
        self.at = now
        self.used: Mapping[str, float] = {}
        """Amounts times seconds, as of `at`."""
        self.rate: Resources = {}
        """What its running pods request."""
        self.known_until = -math.inf
        """What pods used before this is in `used` already, whenever we first see them."""
        self.last_run = -math.inf
        self.members = 0
        """How many applications refer to it."""
        self.rank = -math.inf
        """Lower goes first. It compares with that of any meter of the same half-life."""

    @property
    def _period(self) -> float:
        return min(self.half_life / _PERIODS_IN_A_HALF_LIFE, _LONGEST_PERIOD_SECONDS)

    @property
    def period_end(self) -> float:
        return (self.at // self._period + 1) * self._period

    def used_at(self, time: float) -> dict[str, float]:
        """If nothing starts or ends before then."""
        time = max(time, self.at)
        left = 2 ** ((self.at - time) / self.half_life)
        used = {name: amount * left for name, amount in self.used.items()}
        seconds = self._faded(self.at, time, time)
        for name, amount in self.rate.items():
            used[name] = used.get(name, 0.0) + amount * seconds
        return used

    def _faded(self, start: float, end: float, time: float) -> float:
        """What the seconds from `start` to `end` still count for at `time`."""
        rate = _LN2 / self.half_life
        return -math.expm1((start - end) * rate) / rate * math.exp((end - time) * rate)

    def advance(self, now: float) -> None:
        if now > self.at:
            self.used, self.at = self.used_at(now), now
            if self.rate:
                self.last_run = now

    def change_rate(self, less: Resources, more: Resources) -> None:
        total = total_of([self.rate, more, {name: -amount for name, amount in less.items()}])
        self.rate = {name: amount for name, amount in total.items() if amount}

    def add_run(self, resources: Resources, start: float, end: float) -> None:
        """A run that began before we saw it, and that ends no later than `at`."""
        if resources and (start := max(start, self.known_until)) < end:
            seconds, used = self._faded(start, end, self.at), self.used
            added = {name: used.get(name, 0.0) + n * seconds for name, n in resources.items()}
            self.used, self.last_run = {**used, **added}, max(self.last_run, end)

    def restore(self, used: Mapping[str, float], now: float, known_until: float) -> None:
        """`used` is as of `known_until`."""
        left = 2 ** ((known_until - now) / self.half_life)
        self.used = {name: amount * left for name, amount in used.items()}
        self.at, self.known_until, self.last_run = now, known_until, known_until

    def weigh(self, capacity: Resources) -> None:
        """By the resource of which it has used the largest share of the cluster."""
        horizon = self.period_end + self._period
        used = self.used_at(horizon).items()
        share = max((n / whole for name, n in used if (whole := capacity.get(name))), default=0.0)
        scaled = math.log2(share) + horizon / self.half_life if share > 0 else -math.inf
        self.rank = round(scaled, 7)  # so that rounding errors break no tie
