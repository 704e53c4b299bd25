"""The GpuPacking plugin."""

import zlib
from collections import Counter
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.framework.args import Strict
from moorage.framework.pod_plugin import Allocation, Reads, Reject
from moorage.framework.registry import OptIn
from moorage.objects.conversion import convert
from moorage.objects.errors import InputError
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.quantity import MAX_REQUEST, Quantity, parse_amount
from moorage.plugins.gpu_packing.cards import MAX_CARDS, Cards, Room, read_cards
from moorage.plugins.gpu_packing.mix import CARD, Demand, Shape, required_models, with_unseen
from moorage.plugins.gpu_packing.prices import Floats
from moorage.plugins.gpu_packing.ranking import Ranking
from moorage.plugins.gpu_packing.strategies import STRATEGIES, Hardware

GPU = "nvidia.com/gpu"
GPU_SHARE = "moorage.dev/gpu-milli"
MODEL_LABEL = "nvidia.com/gpu.product"
CARDS_ANNOTATION = "moorage.dev/gpu-cards"

_MAX_COUNTED_CARDS = 2**20
_FIRST_LESSON_PODS = 8


class TypicalPod(Strict, frozen=True):
    cpu: Quantity = 0
    memory: Quantity = 0
    gpu: Annotated[float, Meta(ge=0, le=_MAX_COUNTED_CARDS)] = 0
    models: tuple[str, ...] = ()
    count: Annotated[int, Meta(gt=0, lt=2**53)] = 1


class Args(Strict, frozen=True):
    strategy: Literal["pack", "fgd", "best-fit", "random", "none"] = "pack"
    mix: tuple[TypicalPod, ...] = ()
    resource: str = GPU
    share_resource: str = GPU_SHARE
    model_label: str = MODEL_LABEL
    annotation: str = CARDS_ANNOTATION


class GpuPacking(OptIn):
    """Keeps each share of a GPU within one card, and packs pods so as to strand few GPUs."""

    weight = 5
    # Filtering is node-local. Scores also follow the mix, but normalised ones are never shared.
    reads = Reads(
        pod=["requests"],
        node=["allocatable", "requested", "pods", "labels"],
        kinds=[Node],
        node_local=True,
    )

    def __init__(self, **args: Any) -> None:
        self._args = convert(args, Args)
        self._cards = Cards()
        self._mix: Counter[Shape] = Counter()
        for index, each in enumerate(self._args.mix):
            self._mix[_shape_of(each, index)] += each.count
        self._learning = not self._mix
        self._pods_until_lesson = _FIRST_LESSON_PODS
        self._ranking: Ranking | None = None
        self._rows: dict[str, int] = {}
        self._changed: set[str] = set()

    def _demand(self, pod: Pod) -> Demand:
        get = pod.requests.get
        cards, share = divmod(get(self._args.share_resource, 0), CARD)
        cards = min(cards + get(self._args.resource, 0), _MAX_COUNTED_CARDS)
        return Demand(get("cpu", 0), get("memory", 0), cards, share)

    def filter(self, pod: Pod, nodes: Nodes) -> Reject | None:
        _, _, cards, share = self._demand(pod)
        if not (cards or share):
            return None
        name = self._args.share_resource
        if name in pod.requests and (cards or not share):
            return Reject(
                True, f"node(s) share one card only: ask for under {CARD} of {name} alone"
            )
        count = nodes.allocatable(self._args.resource)
        free = count - nodes.counts(self._cards.taken)
        if cards:
            return Reject(free < cards, "node(s) had too few whole GPUs free", count >= cards)
        if self._ranking is None and self._args.strategy in STRATEGIES:
            self._rank(nodes.all)  # a lone feasible node is not scored, but its card is chosen
        numbered = (count > 0) & (count <= MAX_CARDS)
        # With more cards taken than there are, one has failed, and we cannot tell which.
        fits = (free > 0) | ((free == 0) & (nodes.counts(self._cards.roomiest) >= share))
        return Reject(~(fits & numbered), "node(s) had no card with room for the share", numbered)

    def score(self, pod: Pod, nodes: Nodes) -> Floats | None:
        if self._args.strategy not in STRATEGIES:
            return None
        everywhere = nodes.all
        ranking = self._ranking or self._rank(everywhere)
        while self._changed:
            self._show(ranking, everywhere[self._rows[self._changed.pop()]])
        return ranking.gains(self._demand(pod), nodes.pick(np.arange(len(everywhere))))

    def normalize_score(self, pod: Pod, scores: Any) -> Any:
        return self._ranking.strategy.scores(scores) if self._ranking else scores

    def allocate(self, pod: Pod, node: NodeInfo) -> Allocation | None:
        demand, count = self._demand(pod), node.allocatable(self._args.resource)
        # Where cards are not shared, the kubelet chooses them, so we record no choice.
        if not (demand.gpu_milli and node.allocatable(self._args.share_resource)):
            return None
        free = self._cards.free(node.name, min(count, MAX_CARDS))
        free = {card: left for card, left in free.items() if left >= (demand.share or CARD)}
        cards = list(free)[: demand.cards or 1]
        if demand.share and len(free) > 1:
            cards = [self._choose_card(pod, demand, node, free)]
        return Allocation({self._args.annotation: ",".join(map(str, cards))})

    def _choose_card(self, pod: Pod, demand: Demand, node: NodeInfo, free: dict[int, int]) -> int:
        if self._args.strategy == "random":
            return list(free)[zlib.crc32(pod.uid.encode()) % len(free)]
        wanted = min(free.values())
        if self._ranking is not None and wanted != max(free.values()):
            if node.name in self._changed:
                self._show(self._ranking, node)
            wanted = self._ranking.card_free(demand, self._rows[node.name])
        return next(card for card, left in free.items() if left == wanted)

    def reserve(self, pod: Pod, node: str) -> None:
        """The mix is learnt anew here, and not in trials, each time it may have grown a quarter."""
        if self._learning and self._demand(pod).gpu_milli:
            self._pods_until_lesson -= 1
            if self._pods_until_lesson <= 0:
                self._ranking = None
                pods = sum(count for shape, count in self._mix.items() if shape.demand.gpu_milli)
                self._pods_until_lesson = max(_FIRST_LESSON_PODS, pods // 4)

    def pod_added(self, pod: Pod, node: str) -> None:
        self._count(pod, node, 1)

    def pod_removed(self, pod: Pod, node: str) -> None:
        self._count(pod, node, -1)

    def _count(self, pod: Pod, node: str, sign: int) -> None:
        demand = self._demand(pod)
        if self._ranking is not None:
            self._changed.add(node)
        if demand.gpu_milli:
            cards = read_cards(pod.annotations.get(self._args.annotation), demand)
            self._cards.change(node, demand, cards, sign)
        if self._learning:
            shape = Shape(demand, required_models(pod, self._args.model_label))
            self._mix[shape] += sign
            if not self._mix[shape]:
                del self._mix[shape]

    def object_changed(self, old: Node | None, new: Node | None) -> None:
        if not (old and new and (old.labels, old.allocatable) == (new.labels, new.allocatable)):
            self._ranking = None

    def _rank(self, nodes: Nodes) -> Ranking:
        models: dict[str | None, int] = {}
        label, counts = self._args.model_label, nodes.allocatable(self._args.resource)
        model = nodes.map_label(label, lambda name: models.setdefault(name, len(models)))
        hardware = Hardware(
            dict(zip(models, np.bincount(model, counts, len(models)), strict=True)),
            int(nodes.allocatable("cpu").max(initial=1)),
            int(counts.max(initial=1)),
        )
        whole = np.clip(counts - nodes.counts(self._cards.taken), 0, _MAX_COUNTED_CARDS)
        shares = np.zeros((len(nodes), 1), np.int64)
        room = Room(model, nodes.free("cpu"), nodes.free("memory"), whole, shares)
        self._rows = {name: row for row, name in enumerate(nodes.names)}
        self._changed = {name for name in self._rows if self._cards.roomiest[name]}
        mix = with_unseen(self._mix, hardware.largest_cards) if self._learning else self._mix
        self._ranking = Ranking(STRATEGIES[self._args.strategy](mix, hardware), room)
        return self._ranking

    def _show(self, ranking: Ranking, node: NodeInfo) -> None:
        name = node.name
        whole = node.allocatable(self._args.resource) - self._cards.taken[name]
        whole, shares = min(max(whole, 0), _MAX_COUNTED_CARDS), self._cards.shares(name)
        ranking.update(self._rows[name], node.free("cpu"), node.free("memory"), whole, shares)


def _shape_of(pod: TypicalPod, index: int) -> Shape:
    cards, share = divmod(round(pod.gpu * CARD), CARD)
    try:
        amounts = parse_amount("cpu", pod.cpu), parse_amount("memory", pod.memory)
        if not 0 <= min(amounts) <= max(amounts) <= MAX_REQUEST:
            raise ValueError("its cpu or memory is out of range")
        if cards and share:
            raise ValueError(f"gpu is {pod.gpu:g}; use a share of one card, or whole cards")
    except ValueError as error:
        raise InputError(f"mix[{index}]: {error}") from None
    return Shape(Demand(*amounts, cards, share), tuple(sorted(set(pod.models))))
