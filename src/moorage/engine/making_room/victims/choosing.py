"""Choosing victims for a group of pods, in numbers alone: survey, greedy, exact, give back."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Mask
from moorage.engine.making_room.victims.exact import exactly
from moorage.engine.making_room.victims.greedy import arranged, greedily, paid, trimmed
from moorage.engine.making_room.victims.losses import Losses, Toll
from moorage.engine.making_room.victims.sampling import sampled
from moorage.engine.making_room.victims.site import Choice, Site, spread
from moorage.engine.making_room.victims.survey import Ground, Survey
from moorage.engine.placing.arranging import MAX_CHOICES
from moorage.engine.placing.demand import Demand, Kind
from moorage.engine.state.running import Running
from moorage.engine.state.tasks import Task, Want

SMALL = 16
"""A cluster of up to so many nodes is searched whole, and widely."""
_WIDE, _NARROW = 200, 8
_EXACT_NODES, _EXACT_PODS = 24, 16
_GOOD_DOMAINS, _SAMPLED_DOMAINS, _MAX_DOMAINS = 3, 8, 12
_LARGE_GANG = 64


class Layout(NamedTuple):
    want: Want
    """With no pod to spare."""
    nodes: Mask
    choice: Choice


class Chooser:
    """`toll` has the victims taken so far, and `payers` the pods that could pay the debts."""

    def __init__(
        self,
        running: Running,
        names: Sequence[str],
        demand: Demand,
        losses: Losses,
        survey: Survey,
        toll: Toll,
        payers: Sequence[Task],
    ) -> None:
        self._running, self._names, self._demand = running, names, demand
        self._losses, self._survey, self._toll, self._payers = losses, survey, toll, payers
        self._thorough = losses.evicts
        self._small = losses.evicts and int(demand.nodes().sum()) <= SMALL

    def layouts(self, want: Want, within: Mask | None) -> list[Layout]:
        """The cheapest first. A preferred topology only breaks ties."""
        choices = islice(
            want.choices(self._demand.kind_of.__getitem__), MAX_CHOICES if self._small else 2
        )
        found = [each for choice in choices for each in self._at_any_level(choice, within, "")]
        found.sort(key=self._price)
        if found and want.preferred:
            best, work = found[0], self._losses.work
            closer = self._at_any_level(best.want, best.nodes, want.preferred)
            found[:0] = [
                each for each in closer[:1] if work(each.choice.toll) <= work(best.choice.toll)
            ]
        return found

    def _price(self, layout: Layout) -> int:
        return self._losses.price(layout.choice.toll)

    def _at_any_level(self, want: Want, within: Mask | None, key: str) -> list[Layout]:
        highest = self._survey.levels[-1]
        level = highest if self._small else self._survey.lowest(want, within)
        found = self._at_level(want, within, key, level)
        # Slots know nothing of guarantees, nor of how much a budget has left.
        if level < highest and (not found or self._losses.beyond_budgets(found[0].choice.toll)):
            found = sorted(found + self._at_level(want, within, key, highest), key=self._price)
        return found

    def _at_level(self, want: Want, within: Mask | None, key: str, level: float) -> list[Layout]:
        survey, counts = self._survey, self._demand.counts(want.tasks)
        site = Site(
            self._running, self._names, self._demand, self._losses, survey.upto(level), survey.free
        )
        enough = (
            SMALL
            if self._small
            else _GOOD_DOMAINS
            if self._thorough and want.count < _LARGE_GANG
            else 1
        )
        found: list[tuple[Ground, Choice]] = []
        grounds = survey.grounds(want, within, level, key)
        seen: list[Ground] = []
        for ground in islice(grounds, max(enough, _MAX_DOMAINS)):
            seen.append(ground)
            choice = self._finished(site, ground, self._first(site, ground, counts))
            if self._small or (choice is None and len(counts) > 1):
                choice = self._improved(site, ground, counts, choice)
            found += [(ground, choice)] if choice else []
            if len(found) == enough:
                break
        found.sort(key=lambda each: self._losses.price(each[1].toll))
        if found and self._thorough and not self._small:
            seen += islice(grounds, max(0, _SAMPLED_DOMAINS - len(seen)))
            found += self._sampled(site, seen, counts, level) if found[0][1].picks else []
            found.sort(key=lambda each: self._losses.price(each[1].toll))
            ground, choice = found[0]
            found[0] = ground, self._improved(site, ground, counts, choice) or choice
        return [Layout(want, ground.nodes, choice) for ground, choice in found]

    def _sampled(
        self, site: Site, grounds: list[Ground], counts: Mapping[Kind, int], level: float
    ) -> list[tuple[Ground, Choice]]:
        (kind, count), *others = counts.items()
        rows = [row for ground in grounds for row in ground.rows[:SMALL]]
        if others or count < 2 or not self._survey.scattered(level, rows):
            return []
        found = sampled(site, grounds, kind, count, self._toll, self._survey.unit_costs(level))
        finished = (
            (g, self._finished(site, g, choice)) for g, choice in islice(found, _GOOD_DOMAINS)
        )
        return [(ground, choice) for ground, choice in finished if choice]

    def _first(self, site: Site, ground: Ground, counts: Mapping[Kind, int]) -> Choice | None:
        if rows := arranged(counts, site.free, ground.nodes):
            return Choice(self._toll, [], rows)
        return greedily(site, ground, counts, self._toll)

    def _finished(self, site: Site, ground: Ground, choice: Choice | None) -> Choice | None:
        choice = choice and (paid(self._losses, choice, self._payers) if self._payers else choice)
        return choice and (
            trimmed(site, ground.nodes, choice, self._toll) if choice.picks else choice
        )

    def _improved(
        self, site: Site, ground: Ground, counts: Mapping[Kind, int], best: Choice | None
    ) -> Choice | None:
        """Search exactly among the nodes of the best choice so far, and the next cheapest."""
        if best is not None and not best.picks:
            return best
        losses = self._losses
        for choice in self._exactly(site, ground, counts, best):
            if best is None or losses.price(choice.toll) < losses.price(best.toll):
                finished = self._finished(site, ground, choice)
                if finished and (
                    best is None or losses.price(finished.toll) < losses.price(best.toll)
                ):
                    best = finished
        return best

    def _exactly(
        self, site: Site, ground: Ground, counts: Mapping[Kind, int], best: Choice | None
    ) -> Iterator[Choice]:
        used = sorted({row for own in best.rows.values() for row in own}) if best else []
        rows = np.flatnonzero(ground.nodes & self._demand.nodes()).tolist()
        others: list[int] = []
        if len(counts) > 1:
            rows = rows if len(rows) <= SMALL else [*dict.fromkeys(used + ground.rows[:SMALL])]
        else:  # the slots of the other nodes are free for the taking
            ((kind, count),) = counts.items()
            cleared = (
                [row for row in used if row in set(ground.rows)]
                if count <= _LARGE_GANG * 2
                else used
            )
            rows = [
                *dict.fromkeys(cleared + ground.rows[: SMALL if self._small else len(cleared) + 6])
            ]
            outside = ground.nodes.copy()
            outside[rows] = False
            given = min(int((kind.slots(site.free) * outside).sum()), count - 1)
            others = spread(kind, given, site.free.copy(), outside) or []
            counts = {kind: count - given}
        if len(rows) > _EXACT_NODES or (sum(counts.values()) > _EXACT_PODS and not self._small):
            return
        bound = best and self._losses.price(best.toll)
        for choice in exactly(
            site, sorted(rows), counts, self._toll, bound, _WIDE if self._small else _NARROW
        ):
            yield choice._replace(rows={kind: own + others for kind, own in choice.rows.items()})
