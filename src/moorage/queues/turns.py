"""The whole order of turns, for showing. Deciding only ever asks whose turn is next."""

from collections.abc import Hashable, Sequence

from moorage.queues.accounts import charge, uncharge
from moorage.queues.model import Ask
from moorage.queues.ordering import first_in_turn, set_pending, turn_of
from moorage.queues.tree import QueueTree

Asks = tuple[Ask, ...]


def in_turn(tree: QueueTree, jobs: Sequence[Asks]) -> list[Asks]:
    """As they would go if each started in its turn, and none ended. This changes nothing."""
    tree.weigh_shares()
    ranks = {asks[0]: asks[0].rank for asks in jobs}
    order: list[Asks] = []
    supposed: list[Ask] = []
    try:
        for ask in ranks:
            ask.rank = tree.present_rank(ask)
        lines: dict[Hashable, list[Asks]] = {}
        for asks in sorted(jobs, key=lambda asks: (turn_of(asks[0]), asks[0].rank), reverse=True):
            lines.setdefault(_line(asks[0]), []).append(asks)
        with tree.usage.supposing() as count_as_started:
            while len(lines) > 1:
                line = _line(first_in_turn([line[-1][0] for line in lines.values()], tree.root)[0])
                order.append(lines[line].pop())
                if not lines[line]:
                    del lines[line]
                for ask in order[-1]:
                    if ask.pending and not ask.charged:
                        supposed.append(ask)
                        charge(ask)
                        set_pending(ask, False)
                        count_as_started(ask)
    finally:
        for ask, rank in ranks.items():
            ask.rank = rank
        for ask in supposed:
            uncharge(ask)
            set_pending(ask, True)
    return order + [asks for line in lines.values() for asks in reversed(line)]


def _line(ask: Ask) -> Hashable:
    """The jobs of one line keep their order, whichever others start."""
    return ask.application.queue, ask.application.share
