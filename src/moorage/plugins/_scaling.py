from itertools import pairwise
from typing import Annotated

import numpy as np
from msgspec import Meta

from moorage.cluster.columns import Ints
from moorage.framework.args import Strict
from moorage.objects.errors import InputError


def scale(raw: Ints) -> Ints:
    """Stretch scores so that the largest becomes 100."""
    largest = raw.max()
    return raw * 100 // largest if largest > 0 else np.zeros_like(raw)


class Point(Strict, frozen=True):
    utilization: Annotated[int, Meta(ge=0, le=100)] = 0
    score: Annotated[int, Meta(ge=0, le=10)] = 0


def curve_of(shape: tuple[Point, ...], field: str) -> Ints:
    """The score at each whole percentage of use."""
    if not shape or any(a.utilization >= b.utilization for a, b in pairwise(shape)):
        raise InputError(f"{field}: needs points of rising utilization")
    curve = np.full(101, shape[0].score * 10)
    for a, b in pairwise(shape):
        rise, run = (b.score - a.score) * 10, b.utilization - a.utilization
        for step in range(run + 1):
            curve[a.utilization + step] = a.score * 10 + int(rise * step / run)
    curve[shape[-1].utilization :] = shape[-1].score * 10
    return curve
