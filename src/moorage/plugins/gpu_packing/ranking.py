"""A strategy's opinion of every node, worked out again only for the nodes that change."""

from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Ints
from moorage.plugins.gpu_packing.cards import Room
from moorage.plugins.gpu_packing.mix import Demand
from moorage.plugins.gpu_packing.prices import Floats
from moorage.plugins.gpu_packing.strategies import Strategy

_MAX_DEMANDS = 512


class _Opinion(NamedTuple):
    gains: Floats
    card_free: Ints
    revisions: Ints


class Ranking:
    """Holds for one set of nodes, in one order, which gives each node its row."""

    def __init__(self, strategy: Strategy, room: Room) -> None:
        self.strategy = strategy
        self._room = room
        self._worth = strategy.worth(room)
        self._revisions = np.zeros(len(room.model), np.int64)
        self._unweighed: set[int] = set()
        self._opinions: dict[Demand, _Opinion] = {}

    def update(self, row: int, cpu_milli: int, memory: int, cards: int, shares: list[int]) -> None:
        room = self._room
        if (more := len(shares) - room.shares.shape[1]) > 0:
            room = self._room = room._replace(shares=np.pad(room.shares, ((0, 0), (0, more))))
        room.cpu_milli[row], room.memory[row], room.cards[row] = cpu_milli, memory, cards
        room.shares[row] = shares + [0] * -more
        self._revisions[row] += 1
        self._unweighed.add(row)

    def gains(self, demand: Demand, rows: Ints) -> Floats:
        return self._opinion(demand, rows).gains[rows]

    def card_free(self, demand: Demand, row: int) -> int:
        """How much is free on the card that a share should take."""
        return int(self._opinion(demand, np.array([row])).card_free[row])

    def _opinion(self, demand: Demand, rows: Ints) -> _Opinion:
        opinion = self._opinions.get(demand)
        if opinion is None:
            if len(self._opinions) >= _MAX_DEMANDS:
                del self._opinions[next(iter(self._opinions))]
            never = np.full(len(self._revisions), -1)
            opinion = self._opinions[demand] = _Opinion(np.zeros(len(never)), never.copy(), never)
        stale = rows[opinion.revisions[rows] != self._revisions[rows]]
        if len(stale):
            self._reconsider(opinion, demand, stale)
        return opinion

    def _reconsider(self, opinion: _Opinion, demand: Demand, rows: Ints) -> None:
        opinion.revisions[rows] = self._revisions[rows]
        # One call weighs the outcomes and the changed nodes: on few rows, calls are the cost.
        changed, self._unweighed = np.array(list(self._unweighed), np.int64), set()
        rows, had, after = self._room.outcomes(rows, demand, changed)
        worth = self.strategy.worth(after)
        self._worth[changed] = worth[len(rows) :]
        gains = self.strategy.gains(self._worth[rows], worth[: len(rows)])
        # A node's best outcome is written last, and of equals the one on the fullest card.
        order = np.lexsort((-had, gains)) if demand.share else slice(None)
        opinion.gains[rows[order]], opinion.card_free[rows[order]] = gains[order], had[order]
