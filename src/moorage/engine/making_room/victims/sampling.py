"""Choosing victims where jobs lie scattered, so that evicting one helps to clear several nodes.

Taking the cheapest slot next misses such overlaps. Here many greedy searches run side by side in
arrays, each spreading a wide job's cost over its nodes in another way. Between rounds each spares
some victims at random and fills the gap again, and the worst are replaced by the best.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.cluster.columns import Floats
from moorage.engine.making_room.victims.losses import Pick, Toll
from moorage.engine.making_room.victims.site import Choice, Site, plus, slots, spread
from moorage.engine.making_room.victims.survey import Ground
from moorage.engine.placing.demand import Kind

_SEARCHES, _ROUNDS, _NOISE, _SPARED = 16, 8, 1.5, 0.8
_MAX_NODES, _MAX_SLOTS, _COVERS = 160, 8, 2
_MAX_MISSING = 64


class _Option(NamedTuple):
    """Victims that make so many more slots on one node."""

    ground: int
    row: int
    slots: int
    picks: list[Pick]


def sampled(
    site: Site, grounds: Sequence[Ground], kind: Kind, count: int, toll: Toll, costs: Floats
) -> Iterator[tuple[Ground, Choice]]:
    """The cheapest first, by `costs`, which are rough and by unit."""
    missing = count - np.array([kind.slots(site.free)[each.nodes].sum() for each in grounds])
    if not 0 < missing.min() <= _MAX_MISSING:
        return
    options = [
        option
        for number, ground in enumerate(grounds)
        for row in ground.rows[: _MAX_NODES // len(grounds)]
        for option in _options(site, number, row, kind, int(missing[number]), toll.dead)
    ]
    if not options:
        return
    pairs = [(site.unit(pick)[0], n) for n, each in enumerate(options) for pick in each.picks]
    units, numbers = np.unique([unit for unit, _ in pairs], return_inverse=True)
    takes = np.zeros((len(units), len(options)), np.float32)
    takes[numbers, [number for _, number in pairs]] = 1
    for chosen in dict.fromkeys(_search(takes, costs[units], options, missing)):
        picks = [*dict.fromkeys(pick for number in chosen for pick in options[number].picks)]
        if added := site.losses.add(toll, [task for pick in picks for task in pick]):
            ground, room = grounds[options[chosen[0]].ground], site.free.copy()
            for row, vector in site.freed(added[1]).items():
                room[:, row] += vector
            if rows := spread(kind, count, room, ground.nodes):
                yield ground, Choice(added[0], picks, {kind: rows})


def _options(
    site: Site, ground: int, row: int, kind: Kind, missing: int, dead: int
) -> Iterator[_Option]:
    free, needs = site.free[:, row].tolist(), kind.vector.tolist()
    most = reduce(plus, (vector for _, vector in site.picks(row)), free)
    have = slots(free, needs)
    for more in range(1, min(slots(most, needs) - have, missing, _MAX_SLOTS) + 1):
        deficit = [
            (have + more) * n - room if n else 0 for n, room in zip(needs, free, strict=True)
        ]
        for picks in site.covers(row, deficit, dead, _COVERS):
            yield _Option(ground, row, more, picks)


def _search(
    takes: NDArray[np.float32], costs: Floats, options: Sequence[_Option], missing: Floats
) -> list[tuple[int, ...]]:
    """Each search's options, the cheapest first. `takes` is by unit and option."""
    rng, each = np.random.default_rng(0), np.arange(_SEARCHES)
    grounds, rows, slots = np.array([option[:3] for option in options]).T
    nodes = np.unique(rows, return_inverse=True)[1]
    by_node = np.zeros((len(rows), nodes.max() + 1), np.float32)
    by_node[np.arange(len(rows)), nodes] = 1
    widths = (takes @ by_node > 0).sum(axis=1)
    own = each % len(missing)
    best, lowest = np.zeros((_SEARCHES, len(rows)), bool), np.full(_SEARCHES, np.inf)
    for _ in range(_ROUNDS):
        spared = rng.random((_SEARCHES, len(costs))) < _SPARED * rng.random((_SEARCHES, 1))
        chosen = best & ~(spared @ takes > 0)
        shares = costs / np.minimum(widths, missing[own, None]) ** rng.random((_SEARCHES, 1))
        shares *= 1 + _NOISE * rng.random(shares.shape)
        dead, have = chosen @ takes.T > 0, np.zeros((_SEARCHES, by_node.shape[1]))
        searches, taken = np.nonzero(chosen)
        np.maximum.at(have, (searches, nodes[taken]), slots[taken])
        while True:
            left = (missing[own] - have.sum(axis=1))[:, None]
            gains = np.minimum(slots - have[:, nodes], left) * (grounds == own[:, None])
            if not (going := np.flatnonzero(gains.max(axis=1) > 0)).size:
                break
            # The nearer the end, the fewer of a wide job's nodes can still be of use.
            prices = (np.maximum(shares, costs / np.maximum(left, 1)) * ~dead).astype(np.float32)
            taken = np.where(gains > 0, prices @ takes / np.maximum(gains, 1), np.inf).argmin(
                axis=1
            )[going]
            chosen[going, taken], have[going, nodes[taken]] = True, slots[taken]
            dead[going] |= takes.T[taken] > 0
        total = np.where(left[:, 0] > 0, np.inf, dead @ costs)
        best[total <= lowest], lowest = chosen[total <= lowest], np.minimum(total, lowest)
        order = np.argsort(lowest, kind="stable")
        kept = np.concatenate([order[: _SEARCHES * 3 // 4], order[: _SEARCHES // 4]])
        best, lowest, own = best[kept], lowest[kept], own[kept]
    order = np.argsort(lowest, kind="stable")
    return [tuple(np.flatnonzero(best[n]).tolist()) for n in order if lowest[n] < np.inf]
