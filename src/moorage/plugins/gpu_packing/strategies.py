"""Ways of choosing a node and a card. Each says what the free room on a node is worth."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from moorage.plugins.gpu_packing.cards import Room
from moorage.plugins.gpu_packing.mix import CARD, Demand, Mix, Shape, simplified
from moorage.plugins.gpu_packing.prices import Floats, remainder_worth

_HALF_SCORE_LOSS = 10.0


class Hardware(NamedTuple):
    cards: Mapping[str | None, int]
    """How many there are of each model. `Room.model` is an index into this."""
    largest_cpu_milli: int
    largest_cards: int


class Strategy(ABC):
    @abstractmethod
    def __init__(self, mix: Mix, hardware: Hardware) -> None: ...

    @abstractmethod
    def worth(self, room: Room) -> Floats:
        """Of each row."""

    def gains(self, before: Floats, after: Floats) -> Floats:
        """How good a placement is, given its node's worth before and after. Higher is better."""
        return after - before

    def scores(self, gains: Floats) -> Any:
        """100 for the best nodes alone, so that the rounding of scores cannot blur the choice."""
        return 100 * _HALF_SCORE_LOSS / (_HALF_SCORE_LOSS + (gains.max() - gains))


class BestFit(Strategy):
    """The node left with the least cpu and GPU, each against the largest node's."""

    def __init__(self, mix: Mix, hardware: Hardware) -> None:
        _, self._cpu_milli, self._cards = hardware

    def worth(self, room: Room) -> Floats:
        return room.cpu_milli * (CARD / self._cpu_milli) + room.gpu_milli / self._cards

    def gains(self, before: Floats, after: Floats) -> Floats:
        return -after


class Fits:
    """Some sizes of pod, and how the cards of many nodes would suit each."""

    def __init__(self, demands: Sequence[Demand]) -> None:
        self.demands = demands
        self.cpu_milli, self.memory = np.array([d[:2] for d in demands], float).reshape(-1, 2).T
        # Sizes share few GPU requests, so the tables have a column for each of those.
        requests = sorted({each[2:] for each in demands})
        columns = np.array([requests.index(each[2:]) for each in demands], np.int64)
        self._columns = np.concatenate((columns, columns + len(requests)))
        cards, share = np.array(requests, np.int64).reshape(-1, 2).T
        amounts = np.arange(CARD + 1)[:, None]
        of_card = amounts // np.where(share, share, CARD)
        self._of_share = np.hstack((of_card, amounts * (of_card > 0))).astype(np.float32)
        of_cards = amounts // np.maximum(cards, 1) * of_card[CARD]
        self._of_cards = np.hstack((of_cards, CARD * amounts * (of_cards > 0))).astype(np.float32)

    def on(self, room: Room) -> tuple[Any, Any]:
        """By node and size: how many pods the cards could take, and the GPU open to such a pod."""
        table = self._of_share.take(room.shares.T, axis=0).sum(axis=0)
        table += self._of_cards.take(room.cards, axis=0, mode="clip")
        table = table.take(self._columns, axis=1)
        return table[:, : len(self.demands)], table[:, len(self.demands) :]


def weigh(weights: Mapping[Shape, float], models: Sequence[str | None]) -> tuple[Fits, Any]:
    """The sizes of these shapes, and for each model the weight of each size that accepts it."""
    columns = {demand: n for n, demand in enumerate(sorted({each.demand for each in weights}))}
    table = np.zeros((len(models), len(columns)))
    for shape, weight in sorted(weights.items()):
        table[[shape.accepts(model) for model in models], columns[shape.demand]] += weight
    return Fits(list(columns)), table.astype(np.float32)


class Fgd(Strategy):
    """Fragmentation gradient descent (Weng et al., USENIX ATC 2023), as its authors ran it.

    It overlooks memory and the rarest twentieth of the pods, and compares nodes by a rounded
    sigmoid. Its result depends on giving the many ties to the same node each time.
    """

    def __init__(self, mix: Mix, hardware: Hardware) -> None:
        counts: Counter[Shape] = Counter()
        for (demand, models), count in sorted(mix.items()):
            counts[Shape(demand._replace(memory=0), models)] += count
        typical, total, wanted = {}, 0, 0.95 * counts.total()
        for shape, count in counts.most_common():
            if total < wanted:
                typical[shape], total = count, total + count
        weights = {shape: count / total for shape, count in simplified(typical).items()}
        self._fits, self._weights = weigh(weights, list(hardware.cards))

    def worth(self, room: Room) -> Floats:
        usable = self._fits.on(room)[1] * (room.cpu_milli[:, None] >= self._fits.cpu_milli)
        return _weighted_sum(usable, self._weights[room.model]) - room.gpu_milli

    def gains(self, before: Floats, after: Floats) -> Floats:
        sigmoid: Floats = 50.0001 + 50 * np.tanh((after - before) / (2 * CARD))
        return np.floor(sigmoid)

    def scores(self, gains: Floats) -> Any:
        scores = np.clip(gains, 0, 99)
        scores[gains.argmax()] = 100
        return scores


class Pack(Strategy):
    """Keeps the most worth in what stays free. Worth has these parts, in thousandths of a card.

    - The cards, with each remainder at its price in the best packing of the mix.
    - The GPU that the next pod could use, as in FGD, but with memory.
    - The GPU that a run of equal pods could use before cpu or memory ran out. This sees a node
      heading for stranded cards many pods before it gets there.
    - A surcharge on the models that pods insist on, as far as these are scarce.

    Small pods weigh more than large ones, since they are what fills a cluster's last gaps. Pods
    of several cards also weigh by their part of the demand, or no node would be left whole.
    """

    # Found by search on half a dozen mixes. Results are flat near these values.
    _NEXT_POD = 0.06
    _RUN_OF_PODS = 0.1
    _SCARCITY = 0.02
    _SEVERAL_CARDS = 0.09

    def __init__(self, mix: Mix, hardware: Hardware) -> None:
        mix, models = simplified(mix), list(hardware.cards)
        cards = np.array(list(hardware.cards.values()), float)
        asked = sum(count * shape.demand.gpu_milli for shape, count in mix.items())
        weights = {shape: count / shape.demand.gpu_milli for shape, count in sorted(mix.items())}
        total = sum(weights.values())
        for shape in weights:
            weights[shape] /= total
            if shape.demand.cards > 1:
                weights[shape] += self._SEVERAL_CARDS * mix[shape] * shape.demand.gpu_milli / asked
        self._remainders = remainder_worth(mix)
        self._fits, self._weights = weigh(weights, models)
        # A little over, so that rounding cannot make an exact fit look too small.
        self._per_cpu = (1.00001 / np.maximum(self._fits.cpu_milli, 1e-3)).astype(np.float32)
        self._per_memory = (1.00001 / np.maximum(self._fits.memory, 1e-3)).astype(np.float32)
        self._surcharge = np.zeros(len(models))
        for shape, count in sorted(mix.items()):
            accepted = np.array([shape.accepts(model) for model in models], bool)
            if shape.models and (supply := cards[accepted].sum() / max(cards.sum(), 1)):
                demand = count * shape.demand.gpu_milli / asked
                self._surcharge[accepted] += self._SCARCITY * demand / supply

    def worth(self, room: Room) -> Floats:
        copies, usable = self._fits.on(room)
        hosted = np.minimum(
            room.cpu_milli.astype(np.float32)[:, None] * self._per_cpu,
            room.memory.astype(np.float32)[:, None] * self._per_memory,
        )
        reached = np.minimum(hosted / np.maximum(copies, 1), 1)
        usable = usable * (hosted >= 1) * (self._NEXT_POD + self._RUN_OF_PODS * reached)
        worth: Floats = CARD * room.cards + self._remainders[room.shares].sum(axis=1)
        worth += _weighted_sum(usable, self._weights[room.model])
        return worth + self._surcharge[room.model] * room.gpu_milli


def _weighted_sum(values: Any, weights: Any) -> Floats:
    return np.einsum("ij,ij->i", values, weights, dtype=float)  # type: ignore[no-any-return]


STRATEGIES: dict[str, type[Strategy]] = {"pack": Pack, "fgd": Fgd, "best-fit": BestFit}
