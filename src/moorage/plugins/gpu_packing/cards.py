"""Who has which card."""

from collections import Counter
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
    """What is left of each card that is partly taken, largest first, then zeros."""

    @property
    def gpu_milli(self) -> Ints:
        return self.cards * CARD + self.shares.sum(axis=1)  # type: ignore[no-any-return]

    def outcomes(self, demand: Demand) -> tuple[Ints, Ints, "Room"]:
        """Each different way of placing a pod: the row, what its card had free, and the result."""
        share = demand.share
        cpu, memory = self.cpu_milli - demand.cpu_milli, self.memory - demand.memory
        if not share:
            rows, cards = np.arange(len(cpu)), np.maximum(self.cards - demand.cards, 0)
            return rows, np.full(len(rows), CARD), Room(self.model, cpu, memory, cards, self.shares)
        free = np.concatenate((self.shares, CARD * (self.cards[:, None] > 0)), axis=1)
        possible = free >= share
        possible[:, 1:] &= free[:, 1:] != free[:, :-1]
        rows, slots = np.nonzero(possible)
        had, shares = free[rows, slots], free[rows]
        shares[:, -1] = 0
        shares[np.arange(len(rows)), slots] = had - share
        cards = self.cards[rows] - (had == CARD)
        return rows, had, Room(self.model[rows], cpu[rows], memory[rows], cards, shares)


class Cards:
    """The use of every node's cards. `change` with opposite signs is an exact inverse."""

    def __init__(self) -> None:
        self.taken = NodeCounter()
        """How many cards somebody has all or part of."""
        self.shares = [NodeCounter()]
        """As the columns of `Room.shares`."""
        self._used: dict[str, Counter[int]] = {}

    def change(self, node: str, demand: Demand, cards: Sequence[int], sign: int) -> None:
        """Add or remove a pod. If its `cards` are unknown, even a share takes up a whole one."""
        if not cards:
            self.taken.add(node, sign * (demand.cards + bool(demand.share)))
            return
        used = self._used.setdefault(node, Counter())
        before = len(used)
        for card in cards:
            used[card] += sign * (demand.share or CARD)
            if not used[card]:
                del used[card]
        self.taken.add(node, len(used) - before)
        left = sorted((CARD - each for each in used.values() if each < CARD), reverse=True)
        self.shares += [NodeCounter() for _ in left[len(self.shares) :]]
        for slot, counter in enumerate(self.shares):
            if difference := (left[slot] if slot < len(left) else 0) - counter[node]:
                counter.add(node, difference)
        if not used:
            del self._used[node]

    def free(self, node: str, count: int) -> dict[int, int]:
        """What is left of each card that has room, on a node with `count` cards."""
        used = self._used.get(node, Counter())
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
