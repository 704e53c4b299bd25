"""A rough price for every node and domain at once, so that only the best are looked at closely."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Floats, Ints, Mask
from moorage.engine.making_room.victims.rules import Order
from moorage.engine.placing.demand import Demand, Kind
from moorage.engine.state import running as pods
from moorage.engine.state.lacks import slots_in
from moorage.engine.state.running import Running
from moorage.engine.state.tasks import Want
from moorage.objects.size import accelerators

_OPTED_OUT, _BEYOND_BUDGET = 2.0**33, 2.0**34
_MAX_KINDS = 4


class Ground(NamedTuple):
    """One domain that has enough slots once victims are gone."""

    nodes: Mask
    rows: list[int]
    """Those of its nodes on which victims would help, the cheapest first."""


class Survey:
    """`free` is the room before any victim goes. `allowed` is by disruption budget."""

    def __init__(
        self,
        running: Running,
        demand: Demand,
        order: Order,
        eligible: Mask,
        free: Floats,
        allowed: Ints,
    ) -> None:
        self._running, self._demand, self._order, self.free = running, demand, order, free
        self._size = len(eligible)
        chosen = np.flatnonzero(eligible)
        facts, units = running.facts, running.numbers[pods.UNIT, chosen]
        levels = np.zeros(len(chosen))
        if order is Order.SOONEST:
            levels = facts[pods.ENDS, chosen]
        elif order is Order.LEAST_WORK:
            levels = np.where(
                facts[pods.OPTED_OUT, chosen] > 0, _OPTED_OUT, facts[pods.PRIORITY, chosen]
            )
            levels[allowed[running.numbers[pods.BUDGET, chosen]] <= 0] = _BEYOND_BUDGET
            highest = np.full(self._size, -np.inf)
            np.maximum.at(highest, units, levels)
            levels = highest[units]
        amounts = facts[pods.AMOUNT, chosen]
        useful = (running.rows[chosen] >= 0) & demand.nodes()[running.rows[chosen]]
        self._unit_amounts = np.bincount(units, amounts)[units][useful]
        self._pods, self._levels, self._amounts = chosen[useful], levels[useful], amounts[useful]
        self._rows = running.rows[self._pods]
        self._requests = running.requests(demand.names, self._pods)
        self.levels: list[float] = np.unique(self._levels).tolist() or [np.inf]
        """A pod of one level costs more than any number of the levels below."""

    def upto(self, level: float) -> Mask:
        """Over `Running`."""
        mask = np.zeros(self._size, bool)
        mask[self._pods[self._levels <= level]] = True
        return mask

    def scattered(self, level: float, rows: Sequence[int]) -> bool:
        """Whether a job that spans several nodes shares one of these with another."""
        there = (self._levels <= level) & np.isin(self._rows, rows)
        own = np.bincount(self._rows[there], self._amounts[there])[self._rows[there]]
        units, amounts = self._unit_amounts[there], self._amounts[there]
        return bool(((units > amounts) & (own > amounts) & (own != units)).any())

    def unit_costs(self, level: float) -> Floats:
        """Over `Running`, roughly what the unit of each number costs."""
        below = bisect_left(self.levels, level) - np.searchsorted(self.levels, self._levels)
        costs = np.zeros(self._size)
        jobs = 1e-2 * min(self._amounts.max(initial=0), 1)
        units = self._running.numbers[pods.UNIT, self._pods]
        costs[units] = 1e-3 ** below.clip(0, 2) * (self._unit_amounts + jobs)
        return costs

    def room(self, level: float) -> Floats:
        """With all pods up to this level gone."""
        gone, count = self._levels <= level, self.free.shape[1]
        sums = [np.bincount(self._rows, each * gone, count) for each in self._requests]
        return np.asarray(self.free + np.reshape(sums, self.free.shape))

    def lowest(self, want: Want, within: Mask | None) -> float:
        """The lowest level at which there are slots enough, or else the highest."""

        def enough(level: float) -> bool:
            return bool(self._demand.hosts(want, self.room(level), within).any())

        return self.levels[bisect_left(self.levels, True, hi=len(self.levels) - 1, key=enough)]

    def grounds(
        self, want: Want, within: Mask | None, level: float, key: str = ""
    ) -> Iterator[Ground]:
        """The cheapest first. `key` stands for the required topology."""
        domains = self._demand.hosts(want, self.room(level), within, key)
        if not domains.any():
            return
        costs, ranks = np.zeros(domains.max() + 1), np.full(len(domains), np.inf)
        counts = self._demand.counts(want.cheapest())
        for kind, count in list(counts.items())[:_MAX_KINDS]:
            base = kind.slots(self.free) * (domains > 0)
            rows, prices, gains = self._prices(kind, count, base, domains > 0, level)
            order = np.lexsort((prices, domains[rows]))
            rows, prices, gains, own = (
                rows[order],
                prices[order],
                gains[order],
                domains[rows[order]],
            )
            before = _running_sum(gains, own) - gains
            taken = np.clip((count - np.bincount(domains, base))[own] - before, 0, gains)
            costs += np.bincount(own, prices * taken, len(costs))
            ranks[rows] = np.minimum(ranks[rows], before / count)
        if len(counts) > 1:  # a node that gains no slot for any one kind may do for a mix of them
            rows = np.unique(self._rows[self._levels <= level])
            ranks[rows] = np.minimum(ranks[rows], 2.0**40)
        numbers = np.flatnonzero(np.bincount(domains)[1:]) + 1
        for number in numbers[np.argsort(costs[numbers], kind="stable")].tolist():
            rows = np.flatnonzero((nodes := domains == number) & (ranks < np.inf))
            yield Ground(nodes, rows[np.argsort(ranks[rows], kind="stable")].tolist())

    def _prices(
        self, kind: Kind, count: int, base: Floats, nodes: Mask, level: float
    ) -> tuple[Ints, Floats, Floats]:
        """The nodes that can gain slots, the least that one costs there, and how many they can."""
        chosen = np.flatnonzero((self._levels <= level) & (nodes & kind.nodes())[self._rows])
        if not len(chosen):
            return chosen, np.zeros(0), np.zeros(0)
        weights = self._weights(chosen, kind, count, level)
        order = np.lexsort((weights, self._rows[chosen]))
        chosen, weights = chosen[order], weights[order]
        rows = self._rows[chosen]
        room = self.free[:, rows] + _running_sum(self._requests[:, chosen], rows)
        gains = np.minimum(slots_in(room, kind.vector) - base[rows], count)
        prices = np.where(gains > 0, _running_sum(weights, rows) / np.maximum(gains, 1), np.inf)
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        prices, gains = np.minimum.reduceat(prices, firsts), np.maximum.reduceat(gains, firsts)
        return rows[firsts][gains > 0], prices[gains > 0], gains[gains > 0]

    def _weights(self, chosen: Ints, kind: Kind, count: int, level: float) -> Floats:
        """Roughly what each pod costs. A wide gang's cost is spread over as much as is of use."""
        amounts, units = self._amounts[chosen], self._unit_amounts[chosen]
        needed = count * (accelerators(kind.needs) or kind.needs.get("cpu", 1) * pods.CPU_AMOUNT)
        share = amounts / np.maximum(np.minimum(units, needed), amounts)
        serials = self._running.numbers[pods.SERIAL, self._pods[chosen]]
        newest = 1 - 1e-4 * serials / (serials.max() + 1)
        if self._order is Order.FEWEST:
            return np.asarray((1 + 1e-3 * amounts) * newest)
        if self._order is Order.SOONEST:
            return np.asarray((share + 1e-2 * amounts) * newest)
        below = bisect_left(self.levels, level) - np.searchsorted(self.levels, self._levels[chosen])
        jobs = 1e-2 * min(amounts.max(), 1)
        return np.asarray(1e-3 ** np.minimum(below, 2) * share * (units + jobs) * newest)


def _running_sum(values: Floats, groups: Ints) -> Floats:
    """Along the last axis, starting afresh with each run of equal `groups`."""
    sums = np.cumsum(values, axis=-1)
    firsts = np.maximum.accumulate(np.arange(len(groups)) * (np.diff(groups, prepend=-1) != 0))
    return np.asarray(sums - (sums - values)[..., firsts])
