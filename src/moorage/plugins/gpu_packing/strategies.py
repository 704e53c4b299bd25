"""Ways of choosing a node and a card. Each says what the free room on a node is worth."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from moorage.cluster.columns import Ints
from moorage.plugins.gpu_packing.cards import Room
from moorage.plugins.gpu_packing.mix import CARD, Demand, Mix, Shape, simplified
from moorage.plugins.gpu_packing.prices import Floats, remainder_worth

_NOWHERE = -1e12


class Hardware(NamedTuple):
    cards: Mapping[str | None, int]
    """How many there are of each model. `Room.model` is an index into this."""
    largest_cpu_milli: int
    largest_cards: int


class Strategy:
    def __init__(self, mix: Mix, hardware: Hardware) -> None:
        self._hardware = hardware

    def gains(self, before: Room, rows: Ints, after: Room) -> Floats:
        """How good each of `Room.outcomes` is. Higher is better."""
        raise NotImplementedError

    def best(self, room: Room, demand: Demand) -> tuple[Floats, Ints]:
        """For each node, its best gain, and what the card that gives it has free."""
        rows, had, after = room.outcomes(demand)
        gains = self.gains(room, rows, after)
        if not demand.share:
            return gains, had
        best, free = np.full(len(room.cards), _NOWHERE), np.zeros(len(room.cards), np.int64)
        order = np.lexsort((-had, gains))  # the best is written last, and of equals the tightest
        best[rows[order]], free[rows[order]] = gains[order], had[order]
        return best, free

    def scores(self, gains: Floats) -> Any:
        """100 for the best nodes alone, so that the rounding of scores cannot blur the choice."""
        return 100 / (1 + (gains.max() - gains) / 20)


class BestFit(Strategy):
    """The node left with the least cpu and GPU, each against the largest node's."""

    def gains(self, before: Room, rows: Ints, after: Room) -> Floats:
        _, cpu, cards = self._hardware
        return -(after.cpu_milli * (CARD / cpu) + after.gpu_milli / cards)


class Fits:
    """Some sizes of pod, for asking how each would fit on many nodes. Results are node by size."""

    def __init__(self, demands: Sequence[Demand]) -> None:
        self.demands = demands
        self.cpu_milli, self.memory = np.array([d[:2] for d in demands], float).reshape(-1, 2).T
        # Sizes share few GPU requests, so cards are counted once for each of those.
        requests = sorted({each[2:] for each in demands})
        self._request = np.array([requests.index(each[2:]) for each in demands], np.int64)
        cards, share = np.array(requests, np.int64).reshape(-1, 2).T
        remainders = np.arange(CARD + 1)[:, None]
        self._cards = np.maximum(cards, 1)
        self._copies = (remainders // np.where(share, share, CARD)).astype(np.float32)
        self._usable = (remainders * (self._copies > 0)).astype(np.float32)

    def copies(self, room: Room) -> Any:
        """How many such pods the cards could take."""
        whole = (room.cards[:, None] // self._cards).astype(np.float32) * self._copies[CARD]
        return (self._copies[room.shares.T].sum(axis=0) + whole)[:, self._request]

    def usable(self, room: Room) -> Any:
        """The free GPU on the cards that one such pod could be given."""
        whole = (room.cards[:, None] * CARD).astype(np.float32)
        whole = whole * (room.cards[:, None] >= self._cards)
        return (self._usable[room.shares.T].sum(axis=0) + whole)[:, self._request]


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

    def _fragments(self, room: Room) -> Floats:
        usable = self._fits.usable(room) * (room.cpu_milli[:, None] >= self._fits.cpu_milli)
        return room.gpu_milli - _weighted_sum(usable, self._weights[room.model])

    def gains(self, before: Room, rows: Ints, after: Room) -> Floats:
        descent = (self._fragments(before)[rows] - self._fragments(after)) / CARD
        return np.floor(50 + 50 * np.tanh(descent / 2) + 1e-4)  # type: ignore[no-any-return]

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
    - A bonus for having the free GPU on few nodes, which keeps nodes empty for large pods.
    - A surcharge on the models that pods insist on, as far as these are scarce.
    """

    # Found by search on half a dozen mixes, and flat near these values.
    _NEXT_POD = 0.3
    _RUN_OF_PODS = 0.1
    _TOGETHER = 0.01
    _SCARCITY = 0.05

    def __init__(self, mix: Mix, hardware: Hardware) -> None:
        mix, models = simplified(mix), list(hardware.cards)
        cards = np.array(list(hardware.cards.values()), float)
        pods = sum(mix.values())
        asked = sum(count * shape.demand.gpu_milli for shape, count in mix.items())
        self._remainders = remainder_worth(mix)
        self._fits, self._weights = weigh({s: n / pods for s, n in mix.items()}, models)
        self._gpu_milli = np.array([each.gpu_milli for each in self._fits.demands], np.float32)
        self._per_cpu = (1.00001 / np.maximum(self._fits.cpu_milli, 1e-3)).astype(np.float32)
        self._per_memory = (1.00001 / np.maximum(self._fits.memory, 1e-3)).astype(np.float32)
        self._scarcity = np.zeros(len(models))
        for shape, count in sorted(mix.items()):
            accepted = np.array([shape.accepts(model) for model in models], bool)
            if shape.models and (supply := cards[accepted].sum()):
                share_of_demand = count * shape.demand.gpu_milli / asked
                self._scarcity[accepted] += share_of_demand * cards.sum() / supply

    def _worth(self, room: Room) -> Floats:
        hosted = np.minimum(
            room.cpu_milli.astype(np.float32)[:, None] * self._per_cpu,
            room.memory.astype(np.float32)[:, None] * self._per_memory,
        )
        run = np.minimum(hosted, self._fits.copies(room)) * (self._RUN_OF_PODS * self._gpu_milli)
        usable = (self._NEXT_POD * self._fits.usable(room) + run) * (hosted >= 1)
        free = room.gpu_milli
        return (  # type: ignore[no-any-return]
            CARD * room.cards
            + self._remainders[room.shares].sum(axis=1)
            + _weighted_sum(usable, self._weights[room.model])
            - self._TOGETHER * np.sqrt(CARD * free)
            + self._SCARCITY * self._scarcity[room.model] * free
        )

    def gains(self, before: Room, rows: Ints, after: Room) -> Floats:
        return self._worth(after) - self._worth(before)[rows]


def _weighted_sum(values: Any, weights: Any) -> Floats:
    return np.einsum("ij,ij->i", values, weights, dtype=float)  # type: ignore[no-any-return]


STRATEGIES: dict[str, type[Strategy]] = {"pack": Pack, "fgd": Fgd, "best-fit": BestFit}
