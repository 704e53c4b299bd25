"""Pickers."""

import math
from collections.abc import Sequence

from moorage.routing.config import Positive, Section
from moorage.routing.endpoint import Endpoint
from moorage.routing.plugins.base import BuiltIn
from moorage.routing.request import Request


class _Picks(Section, frozen=True):
    max_num_of_endpoints: Positive = 1


class _Picker(BuiltIn):
    parameters: _Picks

    def _highest(
        self, endpoints: Sequence[Endpoint], keys: list[tuple[float, float]]
    ) -> list[Endpoint]:
        order = sorted(range(len(keys)), key=keys.__getitem__, reverse=True)
        return [endpoints[i] for i in order[: self.parameters.max_num_of_endpoints]]


class MaxScorePicker(_Picker):
    name = "max-score-picker"

    def pick(
        self, request: Request, endpoints: Sequence[Endpoint], scores: Sequence[float]
    ) -> Sequence[Endpoint]:
        if self.parameters.max_num_of_endpoints == 1 and scores.count(best := max(scores)) == 1:
            return [endpoints[scores.index(best)]]
        draw = request.random.random
        return self._highest(endpoints, [(score, draw()) for score in scores])


class RandomPicker(_Picker):
    name = "random-picker"

    def pick(
        self, request: Request, endpoints: Sequence[Endpoint], scores: Sequence[float]
    ) -> Sequence[Endpoint]:
        count = min(self.parameters.max_num_of_endpoints, len(endpoints))
        return request.random.sample(endpoints, count)


class WeightedRandomPicker(_Picker):
    """Draws in proportion to the scores: the largest of U ** (1 / score), in logarithms."""

    name = "weighted-random-picker"

    def pick(
        self, request: Request, endpoints: Sequence[Endpoint], scores: Sequence[float]
    ) -> Sequence[Endpoint]:
        draw = request.random.random
        keys = [math.log(1 - draw()) / score if score > 0 else -math.inf for score in scores]
        return self._highest(endpoints, [(key, draw()) for key in keys])
