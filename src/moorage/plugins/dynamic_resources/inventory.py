"""The devices that exist, and which claims have them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moorage.objects.meta import Object
from moorage.objects.resource_claims import AllocationResult, DeviceId, ResourceClaim
from moorage.plugins._claims import tally
from moorage.plugins._supply import Supply
from moorage.plugins.dynamic_resources.offer import Offer, Pool
from moorage.plugins.dynamic_resources.pools import PoolId, Pools


@dataclass(eq=False)
class Grant:
    """A claim as one pod was given it."""

    claim: ResourceClaim
    allocation: AllocationResult
    sent: bool = False
    """Whether the API server may have heard of it."""

    @property
    def is_ours(self) -> bool:
        """Whether we chose the devices, rather than found the claim with them."""
        return self.claim.status.allocation is None


class Inventory:
    """A device is taken by a claim's status, by a placed pod's grant, or by an unseen write.

    A claim that was made for a pod's extended resources goes with that pod. So it takes devices
    only while its pod is on a node, and a trial without the pod sees them free.
    """

    def __init__(self) -> None:
        self.supply: Supply[Offer] = Supply()
        self.holders: dict[DeviceId, Counter[str]] = {}
        """For each device that is taken, the UIDs of the claims that have it."""
        self.grants: dict[str, dict[str, Grant]] = {}
        """By the UID of the claim, then of the pod."""
        self._unseen: dict[str, AllocationResult] = {}
        self.pools = Pools()
        self._offered: dict[PoolId, Pool] = {}
        self._partitions: dict[PoolId, list[DeviceId]] = {}
        """For a pool with counters, one of its partitions for each set of nodes that has any."""
        self._extended: dict[str | PoolId, dict[str, ResourceClaim]] = {}
        """Claims for extended resources, under their pod's UID and under each of their pools."""
        self._on_nodes: set[str] = set()

    def pools_changed(self, obj: Object, present: bool) -> None:
        self.pools.update(obj, present)
        if len(self.pools.changed) > 2 * len(self._offered) + 64:
            self._offer_changed_pools()  # or a cluster without claims would never drop dead pools

    def claim_changed(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        for claim, change in ((old, -1), (new, 1)):
            if claim is not None and claim.made_for:
                self._file(claim, change > 0)
        for claim, change in ((new, 1), (old, -1)):
            if claim is not None and (not claim.made_for or claim.made_for in self._on_nodes):
                self._hold(claim.uid, claim.status.allocation, change)

    def _file(self, claim: ResourceClaim, present: bool) -> None:
        keys: set[str | PoolId] = {claim.made_for, *(device[:2] for device in _devices(claim))}
        for key in keys:
            filed = self._extended.setdefault(key, {})
            filed[claim.uid] = claim
            if not present:
                del filed[claim.uid]
            if not filed:
                del self._extended[key]

    def pod_is_on_node(self, uid: str, there: bool) -> None:
        if there != (uid in self._on_nodes):
            self._on_nodes ^= {uid}
            for claim in self._extended.get(uid, {}).values():
                self._hold(claim.uid, claim.status.allocation, 1 if there else -1)

    def leftovers(self, pod_uid: str, grants: Sequence[Grant]) -> list[ResourceClaim]:
        """The claims for extended resources that must go before these grants are written."""
        found = dict(self._extended.get(pod_uid, {}))
        granted = {d for grant in grants if grant.is_ours for d in grant.allocation.exclusive}
        for pool in {device[:2] for device in granted}:
            for claim in self._extended.get(pool, {}).values():
                idle = pool in self._partitions and not all(
                    device in self.holders for device in _devices(claim)
                )
                if idle or not granted.isdisjoint(_devices(claim)):
                    found[claim.uid] = claim
        return list(found.values())

    def add_grant(self, pod_uid: str, grant: Grant) -> None:
        self.grants.setdefault(grant.claim.uid, {})[pod_uid] = grant
        self._hold(grant.claim.uid, grant.allocation, 1)

    def remove_grant(self, pod_uid: str, grant: Grant) -> None:
        del self.grants[grant.claim.uid][pod_uid]
        if not self.grants[grant.claim.uid]:
            del self.grants[grant.claim.uid]
        self._hold(grant.claim.uid, grant.allocation, -1)

    def refresh(self, unseen: Mapping[str, AllocationResult]) -> None:
        """Call before reading. `unseen` has our writes that the watch has not shown, by claim."""
        if self.pools.changed:
            self._offer_changed_pools()
        if unseen != self._unseen:
            for these, others, change in ((unseen, self._unseen, 1), (self._unseen, unseen, -1)):
                for uid, allocation in these.items():
                    if others.get(uid) != allocation:
                        self._hold(uid, allocation, change)
            self._unseen = dict(unseen)

    def allocation_of(self, claim: ResourceClaim) -> AllocationResult | None:
        granted = next(iter(self.grants.get(claim.uid, {}).values()), None)
        ours = self._unseen.get(claim.uid) or (granted.allocation if granted else None)
        return claim.status.allocation or ours

    def _hold(self, claim_uid: str, allocation: AllocationResult | None, change: int) -> None:
        for device in allocation.exclusive if allocation else ():
            holders = self.holders.setdefault(device, Counter())
            if tally(holders, claim_uid, change):
                for each in (device, *self._partitions.get(device[:2], ())):
                    self.supply.touch(each)
            if not holders:
                del self.holders[device]

    def _offer_changed_pools(self) -> None:
        for name, pool in self.pools.rebuilt():
            for offer in self._offered.pop(name).offers if name in self._offered else ():
                self.supply.drop(offer.id)
            self._partitions.pop(name, None)
            if pool.offers:
                self._offered[name] = pool
            if partitions := {offer.reach: offer.id for offer in pool.offers if offer.draws}:
                self._partitions[name] = list(partitions.values())
            for offer in pool.offers:
                self.supply.put(offer.id, offer, offer.reach)


def _devices(claim: ResourceClaim) -> list[DeviceId]:
    return claim.status.allocation.exclusive if claim.status.allocation else []
