"""The volumes and storage capacity on offer, less what placed pods have been promised."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.objects.node import Node
from moorage.objects.quantity import parse_amount
from moorage.objects.selectors import NodeSelector, NodeSelectorTerm
from moorage.objects.storage import CSIStorageCapacity, PersistentVolume, PersistentVolumeClaim
from moorage.plugins._claims import tally
from moorage.plugins._supply import Supply


class Choice(NamedTuple):
    """How an unbound claim gets its volume: by taking `volume`, or else a new one for `node`."""

    claim: PersistentVolumeClaim
    volume: PersistentVolume | None
    node: str


def _needs(claim: PersistentVolumeClaim) -> Hashable:
    return claim.class_name, repr(claim.spec)


class Stock:
    def __init__(self) -> None:
        self._available: Supply[PersistentVolume] = Supply()
        self._capacities: Supply[CSIStorageCapacity] = Supply()
        self._kept: dict[tuple[str, str], dict[str, PersistentVolume]] = {}
        """By the namespace and name in their claimRef."""
        self._promised: Counter[tuple[str, str]] = Counter()
        """The names and UIDs of volumes."""
        self._choices: dict[tuple[str, str], dict[str, Choice]] = {}
        """By the claim's key and UID, then by the UID of each pod that relies on the choice."""

    def volume_changed(self, old: PersistentVolume | None, new: PersistentVolume | None) -> None:
        if old is not None:
            self._available.drop(old.name)
            if ref := old.spec.claim_ref:
                del self._kept[ref.namespace, ref.name][old.name]
                if not self._kept[ref.namespace, ref.name]:
                    del self._kept[ref.namespace, ref.name]
        if new is not None:
            if new.available:
                self._available.put(new.name, new, new.node_selector)
            if ref := new.spec.claim_ref:
                self._kept.setdefault((ref.namespace, ref.name), {})[new.name] = new

    def capacity_changed(
        self, old: CSIStorageCapacity | None, new: CSIStorageCapacity | None
    ) -> None:
        if old is not None:
            self._capacities.drop(old.key)
        if new is not None and new.node_topology is not None:
            rules = new.node_topology.requirements
            selector = NodeSelector((NodeSelectorTerm(rules),)) if rules else None
            self._capacities.put(new.key, new, selector)

    def node_changed(self, old: Node | None, new: Node | None) -> None:
        self._available.node_changed(old, new)
        self._capacities.node_changed(old, new)

    def promise(self, pod_uid: str, choice: Choice) -> None:
        self._choices.setdefault((choice.claim.key, choice.claim.uid), {})[pod_uid] = choice
        self._count(choice.volume, 1)

    def release(self, pod_uid: str, choice: Choice) -> None:
        key = choice.claim.key, choice.claim.uid
        del self._choices[key][pod_uid]
        if not self._choices[key]:
            del self._choices[key]
        self._count(choice.volume, -1)

    def _count(self, volume: PersistentVolume | None, change: int) -> None:
        if volume is not None and tally(self._promised, (volume.name, volume.uid), change):
            self._available.touch(volume.name)

    def choice_for(self, claim: PersistentVolumeClaim) -> Choice | None:
        """What was chosen for another pod with this claim."""
        return next(iter(self._choices.get((claim.key, claim.uid), {}).values()), None)

    def kept_for(self, claim: PersistentVolumeClaim) -> PersistentVolume | None:
        named = self._kept.get((claim.namespace, claim.name), {}).values()
        return next(
            (each for each in named if each.is_kept_for(claim) and each.can_hold(claim)), None
        )

    def match_on(
        self, claims: Sequence[PersistentVolumeClaim], node: NodeInfo
    ) -> list[PersistentVolume | None]:
        return self._match(claims, self._available.at(node))

    def matched(self, claims: Sequence[PersistentVolumeClaim], nodes: Nodes) -> list[Mask]:
        """For each claim, the nodes on which `match_on` finds it a volume."""
        outcomes = {}
        for name in {claim.class_name for claim in claims}:
            rivals = [claim for claim in claims if claim.class_name == name]
            # One bit for each claim, so 62 claims to a question.
            for start in range(0, len(rivals), 62):
                bits = self._ask(rivals[: start + 62], start, nodes)
                for index, claim in enumerate(rivals[start : start + 62]):
                    outcomes[claim.name] = bits & (1 << index) > 0
        return [outcomes[claim.name] for claim in claims]

    def _ask(self, claims: Sequence[PersistentVolumeClaim], start: int, nodes: Nodes) -> Ints:
        def answer(volumes: list[PersistentVolume]) -> int:
            found = self._match(claims, volumes)[start:]
            return sum(1 << index for index, volume in enumerate(found) if volume)

        return self._available.ask(
            tuple(map(_needs, claims)), nodes, answer, lambda volume: any(map(volume.suits, claims))
        )

    def _match(
        self, claims: Sequence[PersistentVolumeClaim], volumes: list[PersistentVolume]
    ) -> list[PersistentVolume | None]:
        """Each claim in turn takes the smallest volume that suits it."""
        free = [each for each in volumes if (each.name, each.uid) not in self._promised]
        free.sort(key=lambda each: (each.capacity_bytes, each.name))
        found = []
        for claim in claims:
            index = next((n for n, each in enumerate(free) if each.suits(claim)), None)
            found.append(None if index is None else free.pop(index))
        return found

    def has_capacity(self, claim: PersistentVolumeClaim, nodes: Nodes) -> Mask:
        def enough(capacity: CSIStorageCapacity) -> bool:
            return capacity.has_room_for(claim)

        question = claim.class_name, claim.requested_bytes
        return (
            self._capacities.ask(question, nodes, lambda all_: any(map(enough, all_)), enough) > 0
        )

    def use_of_volumes(self, claims: Sequence[PersistentVolumeClaim], nodes: Nodes) -> Ints:
        """What percentage of the volumes that they find the claims ask for; -1 for no volumes."""

        def answer(volumes: list[PersistentVolume]) -> int:
            pairs = zip(claims, self._match(claims, volumes), strict=True)
            sizes = [(claim.requested_bytes, v.capacity_bytes) for claim, v in pairs if v]
            return 1 + _percent(*map(sum, zip(*sizes, strict=True))) if sizes else 0

        question = "use", *map(_needs, claims)
        return self._available.ask(question, nodes, answer, lambda v: any(map(v.suits, claims))) - 1

    def use_of_capacity(self, claim: PersistentVolumeClaim, amount: int, nodes: Nodes) -> Ints:
        """What percentage `amount` is of the storage that has room for the claim; -1 for none."""

        def enough(capacity: CSIStorageCapacity) -> bool:
            return capacity.has_room_for(claim)

        def answer(reports: list[CSIStorageCapacity]) -> int:
            found = next(filter(enough, reports), None)
            return 1 + _percent(amount, parse_amount("", found.capacity or 0)) if found else 0

        question = claim.class_name, claim.requested_bytes, amount
        return self._capacities.ask(question, nodes, answer, enough) - 1


def _percent(requested: int, capacity: int) -> int:
    return min(100, requested * 100 // capacity) if capacity > 0 else 100
