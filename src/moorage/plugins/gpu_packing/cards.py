"""Who has which card."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Ints
from moorage.cluster.counter import NodeCounter
from moorage.plugins.gpu_packing.mix import CARD, Demand

MAX_CARDS = 256
"""Cards are numbered on nodes that have at most this many."""


class Room(NamedTuple):
    """What is free on some nodes, real or imagined: one entry, or row, for each."""

    model: Ints
    cpu_milli: Ints
    memory: Ints
    cards: Ints
    """How many cards nobody has any part of."""
    shares: Ints
    """What is left of each card that is partly taken, largest first, then at least one 0."""

    @property
    def gpu_milli(self) -> Ints:
        return self.cards * CARD + self.shares.sum(axis=1)  # type: ignore[no-any-return]

    def outcomes(self, rows: Ints, demand: Demand, also: Ints) -> tuple[Ints, Ints, "Room"]:
        """Each different way to place a pod on `rows`: its row, and what its card had free.

        Last comes the room that each way would leave, followed by the rows `also` as they are.
        """
        if demand.share:
            whole = CARD * (self.cards[rows, None] > 0)
            free = np.concatenate((self.shares[rows], whole), axis=1)
            possible = free >= demand.share
            possible[:, 1:] &= free[:, 1:] != free[:, :-1]
            index, slots = np.nonzero(possible)
            rows, had = rows[index], free[index, slots]
        else:
            had = np.full(len(rows), CARD)
        count, both = len(rows), np.concatenate((rows, also))
        after = Room(*[each[both] for each in self])
        after.cpu_milli[:count] -= demand.cpu_milli
        after.memory[:count] -= demand.memory
        if demand.share:
            after.cards[:count] -= had == CARD
            after.shares[np.arange(count), np.minimum(slots, self.shares.shape[1] - 1)] = (
                had - demand.share
            )
        else:
            after.cards[:count] = np.maximum(after.cards[:count] - demand.cards, 0)
        return rows, had, after


class Cards:
    """The use of every node's cards. `change` with opposite signs is an exact inverse."""

    def __init__(self) -> None:
        self.taken = NodeCounter()
        """How many cards somebody has all or part of."""
        self.roomiest = NodeCounter()
        """The most that is left of any card that is partly taken."""
        self._used: dict[str, dict[int, int]] = {}

    def change(self, node: str, demand: Demand, cards: Sequence[int], sign: int) -> None:
        """Add or remove a pod. If its `cards` are unknown, even a share takes up a whole one."""
        if not cards:
            self.taken.add(node, sign * (demand.cards + bool(demand.share)))
            return
        used = self._used.setdefault(node, {})
        before = len(used)
        for card in cards:
            used[card] = used.get(card, 0) + sign * (demand.share or CARD)
            if not used[card]:
                del used[card]
        self.taken.add(node, len(used) - before)
        if difference := self.shares(node)[0] - self.roomiest[node]:
            self.roomiest.add(node, difference)
        if not used:
            del self._used[node]

    def shares(self, node: str) -> list[int]:
        """As a row of `Room.shares`."""
        used = self._used[node].values() if node in self._used else ()
        return [*sorted([CARD - each for each in used if each < CARD], reverse=True), 0]

    def free(self, node: str, count: int) -> dict[int, int]:
        """What is left of each card that has room, on a node with `count` cards."""
        used = self._used.get(node, {})
        whole = [card for card in range(count) if card not in used]
        free = dict.fromkeys(whole[: max(count - self.taken[node], 0)], CARD)
        return free | {card: CARD - n for card, n in sorted(used.items()) if n < CARD}


def read_cards(text: str | None, demand: Demand) -> list[int]:
    """The cards in an annotation such as `0,3`, or none unless they suit the demand."""
    words = (text or "").split(",")
    if not all(word.isascii() and word.isdigit() and len(word) < 4 for word in words):
        return []
    cards = sorted({int(word) for word in words})
    return cards if len(cards) == (demand.cards or 1) and cards[-1] < MAX_CARDS else []
