"""Flow control: requests wait here, by priority and tenant, while the pool is saturated."""

import itertools
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

from moorage.routing.plugins.fairness import Waiter
from moorage.routing.policy import BandRules, RoutingPolicy
from moorage.routing.request import Request

T = TypeVar("T")


class Band:
    """The waiters of one priority, in order, both all together and by tenant."""

    def __init__(self, rules: BandRules) -> None:
        self.rules = rules
        self.bytes = 0
        self.waiters: list[Waiter] = []
        self.flows: OrderedDict[str, list[Waiter]] = OrderedDict()
        self.arrivals: OrderedDict[int, Waiter] = OrderedDict()

    def add(self, waiter: Waiter) -> None:
        self.arrivals[waiter.serial] = waiter
        insort(self.waiters, waiter)
        insort(self.flows.setdefault(waiter.flow, []), waiter)

    def remove(self, waiter: Waiter) -> None:
        del self.arrivals[waiter.serial]
        for waiters in (self.waiters, self.flows[waiter.flow]):
            del waiters[bisect_left(waiters, waiter)]
        if not self.flows[waiter.flow]:
            del self.flows[waiter.flow]

    def take_turn(self, now: float) -> Waiter:
        waiter = self.rules.fairness.choose(self.waiters[0], self.flows, now)
        self.flows.move_to_end(waiter.flow)
        return waiter


class FlowQueue(Generic[T]):
    """Holds items, each of which stands for a request."""

    def __init__(self, policy: RoutingPolicy) -> None:
        self._policy = policy
        self._limits = policy.config.flow_control
        self.bands = {priority: Band(rules) for priority, rules in policy.bands.items()}
        self.bands.setdefault(0, Band(policy.band(0)))
        self._priorities = sorted(self.bands, reverse=True)
        self._bytes = 0
        self._empty_until = -math.inf
        self._serials = itertools.count()
        self._items: dict[int, T] = {}
        self._places: OrderedDict[T, tuple[Waiter, Band, int]] = OrderedDict()  # oldest first

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[T]:
        return iter(self._places)

    def __contains__(self, item: T) -> bool:
        return item in self._places

    def has_room(self, request: Request) -> bool:
        band, size, limits = self._band(request.priority), len(request.body), self._limits
        return (
            len(band.waiters) < band.rules.max_requests
            and band.bytes + size <= band.rules.max_bytes
            and not 0 < limits.max_requests <= len(self)
            and not 0 < limits.max_bytes < self._bytes + size
        )

    def add(self, item: T, request: Request, since: float) -> None:
        band, size = self._band(request.priority), len(request.body)
        deadline = band.rules.ordering.deadline(request, since)
        waiter = Waiter(deadline, next(self._serials), request.fairness_id, since)
        band.add(waiter)
        band.bytes += size
        self._bytes += size
        self._items[waiter.serial] = item
        self._places[item] = waiter, band, size

    def remove(self, item: T) -> None:
        waiter, band, size = self._places.pop(item)
        del self._items[waiter.serial]
        band.remove(waiter)
        band.bytes -= size
        self._bytes -= size

    def overdue(self, now: float, *, pool_is_empty: bool) -> T | None:
        """The oldest item of some band, if it has waited for too long."""
        start, limits = self._empty_until, self._limits
        if pool_is_empty and limits.no_endpoint_ttl is not None:
            # The other time to live will start afresh when an endpoint appears.
            start, self._empty_until = -math.inf, now
        ttl_if_empty = limits.ttl if limits.no_endpoint_ttl is None else limits.no_endpoint_ttl
        for band in self.bands.values():
            ttl = ttl_if_empty if pool_is_empty else band.rules.ttl
            oldest = next(iter(band.arrivals.values()), None)
            if oldest is not None and 0 < ttl <= now - max(oldest.since, start):
                return self._items[oldest.serial]
        return None

    @property
    def highest_priority(self) -> int:
        """Of those waiting, of whom there is at least one."""
        return next(priority for priority in self._priorities if self.bands[priority].waiters)

    def next(self, saturation: float, now: float) -> T | None:
        """Whose turn it is, if the highest band with anyone in it is under its ceiling."""
        priority, priorities = self.highest_priority, self._priorities
        if not self._policy.usage_limit.is_open(priorities.index(priority), priorities, saturation):
            return None
        return self._items[self.bands[priority].take_turn(now).serial]

    def _band(self, priority: int) -> Band:
        if priority not in self.bands:
            self.bands[priority] = Band(self._policy.band(priority))
            self._priorities = sorted(self.bands, reverse=True)
        return self.bands[priority]
