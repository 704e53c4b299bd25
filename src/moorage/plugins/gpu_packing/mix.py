"""The mix of pods that a cluster should expect."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from moorage.objects.pod import Pod

CARD = 1000
"""A card, in the thousandths in which shares are counted."""

_MAX_SIZES = 192
_SEEN_PER_UNSEEN = 100


class Demand(NamedTuple):
    """What a pod asks for. It has whole `cards` or a `share` of one, not both."""

    cpu_milli: int
    memory: int
    cards: int
    share: int

    @property
    def gpu_milli(self) -> int:
        return self.cards * CARD + self.share


class Shape(NamedTuple):
    demand: Demand
    models: tuple[str, ...] = ()
    """The GPU models that will do, sorted. Empty means any."""

    def accepts(self, model: str | None) -> bool:
        return not self.models or model in self.models


Mix = Mapping[Shape, int]
"""How many pods there are of each shape."""


def required_models(pod: Pod, label: str) -> tuple[str, ...]:
    """The values of the label that the pod's selector, or each term of its affinity, lists."""
    if (selected := pod.spec.node_selector.get(label)) is not None:
        return (selected,)
    affinity = pod.node_affinity
    if affinity is None or affinity.required is None:
        return ()
    models: set[str] = set()
    for term in affinity.required.node_selector_terms:
        lists = [e.values for e in term.match_expressions if (e.key, e.operator) == (label, "In")]
        if not lists:
            return ()
        models.update(set(lists[0]).intersection(*lists))
    return tuple(sorted(models))


def with_unseen(mix: Mix, largest_cards: int) -> Mix:
    """With a few pods of 2, 4, 8... cards. Those that found no room are in no cluster's mix."""
    seen = sum(count for shape, count in mix.items() if shape.demand.gpu_milli)
    sizes = [cards for cards in (2, 4, 8, 16) if cards <= largest_cards]
    unseen = {Shape(Demand(0, 0, cards, 0)): 1 + seen // _SEEN_PER_UNSEEN for cards in sizes}
    return Counter(mix) + Counter(unseen)


def simplified(mix: Mix) -> Mix:
    """Its GPU pods, with sizes rounded up until there are few enough to weigh for every pod."""
    kept = {shape: count for shape, count in mix.items() if shape.demand.gpu_milli}
    for bits, step in ((64, 1), (5, 10), (4, 20), (3, 50), (2, 50), (1, 100)):
        rounded: Counter[Shape] = Counter()
        for ((cpu, memory, cards, share), models), count in kept.items():
            share = min(-(-share // step) * step, CARD - 1)
            demand = Demand(_round_up(cpu, bits), _round_up(memory, bits), cards, share)
            rounded[Shape(demand, models)] += count
        if len({shape.demand for shape in rounded}) <= _MAX_SIZES:
            return rounded
    return dict(rounded.most_common(_MAX_SIZES))


def _round_up(amount: int, bits: int) -> int:
    dropped = max(amount.bit_length() - bits, 0)
    return -(-amount >> dropped) << dropped
