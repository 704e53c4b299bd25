"""The whole order of turns, for showing. Deciding only ever asks whose turn is next."""

from collections.abc import Sequence

from moorage.queues.accounts import charge, uncharge
from moorage.queues.model import Ask, Queue
from moorage.queues.ordering import application_rank, first_in_turn, set_pending
from moorage.queues.ranking import Rank

Asks = tuple[Ask, ...]


def in_turn(jobs: Sequence[Asks]) -> list[Asks]:
    """As they would go if each started in its turn, and none ended. This changes nothing."""
    lines: dict[Queue, list[Asks]] = {}
    for asks in jobs:
        lines.setdefault(asks[0].application.queue, []).append(asks)
    for line in lines.values():
        line.sort(key=_rank, reverse=True)
    order: list[Asks] = []
    supposed: list[Ask] = []
    try:
        while len(lines) > 1:
            heads = [line[-1][0] for line in lines.values()]
            leaf = first_in_turn(heads, next(iter(lines)).lineage[-1])[0].application.queue
            order.append(lines[leaf].pop())
            if not lines[leaf]:
                del lines[leaf]
            for ask in order[-1]:
                if ask.pending and not ask.charged:
                    supposed.append(ask)
                    charge(ask)
                    set_pending(ask, False)
    finally:
        for ask in supposed:
            uncharge(ask)
            set_pending(ask, True)
    return order + [asks for line in lines.values() for asks in reversed(line)]


def _rank(asks: Asks) -> Rank:
    return application_rank(asks[0].application), asks[0].rank
