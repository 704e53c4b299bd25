"""What each remainder of a card is worth, given the shares that pods ask for.

Covering the shares with the fewest cards is the cutting-stock problem. The dual of its linear
relaxation prices each size of share, and a remainder is worth the dearest shares that fit in it.
So a remainder that few pods could use is worth nothing, since there will be more than enough.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.gpu_packing.mix import CARD, Mix

Floats = NDArray[np.float64]

_MAX_SIZES = 32
_MAX_PIVOTS = 200
_TOLERANCE = 1e-9


def remainder_worth(mix: Mix) -> Floats:
    """For each remainder from 0 to a whole card, its worth in thousandths of a card."""
    counts = _share_counts(mix)
    if not counts:
        return np.where(np.arange(CARD + 1) == CARD, float(CARD), 0.0)
    sizes = sorted(counts)
    wanted = np.array([counts[size] for size in sizes], float)
    # The revised simplex method. Each column is a way of filling a card, made when it is needed.
    basis = np.diag([float(CARD // size) for size in sizes])
    for _ in range(_MAX_PIVOTS):
        inverse = np.linalg.inv(basis)
        worth, filling = _best_fillings(sizes, inverse.sum(axis=0))
        if worth[CARD] < 1 + _TOLERANCE:
            break
        direction = inverse @ filling
        steps = inverse @ wanted / np.maximum(direction, _TOLERANCE)
        basis[:, np.where(direction > _TOLERANCE, steps, np.inf).argmin()] = filling
    return worth * (CARD / worth[CARD])  # type: ignore[no-any-return]


def _share_counts(mix: Mix) -> Counter[int]:
    for step in (1, 10, 20, 50):
        counts: Counter[int] = Counter()
        for shape, count in mix.items():
            if shape.demand.share:
                counts[-(-shape.demand.share // step) * step] += count
        if len(counts) <= _MAX_SIZES:
            break
    return counts


def _best_fillings(sizes: Sequence[int], prices: Floats) -> tuple[Floats, Floats]:
    """The most that each remainder can hold, and how many of each size do so for a whole card."""
    worth, last = np.zeros(CARD + 1), np.full(CARD + 1, -1)
    for index, size in enumerate(sizes):
        for start in range(size, CARD + 1, size):
            here = slice(start, min(start + size, CARD + 1))
            offered = worth[start - size : here.stop - size] + prices[index]
            better = offered > worth[here] + _TOLERANCE / 100
            worth[here][better], last[here][better] = offered[better], index
    filling, left = np.zeros(len(sizes)), CARD
    while last[left] >= 0:
        filling[last[left]] += 1
        left -= sizes[last[left]]
    return worth, filling
