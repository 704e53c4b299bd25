"""The devices that exist, and which claims have them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from moorage.objects.resource_claims import AllocationResult, DeviceId, ResourceClaim, ResourceSlice
from moorage.plugins._claims import tally
from moorage.plugins._supply import Supply
from moorage.plugins.dynamic_resources.offer import Offer

_Pool = tuple[str, str]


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
    """A device is taken by a claim's status, by a placed pod's grant, or by an unseen write."""

    def __init__(self) -> None:
        self.supply: Supply[Offer] = Supply()
        self.holders: dict[DeviceId, Counter[str]] = {}
        """For each device that is taken, the UIDs of the claims that have it."""
        self.grants: dict[str, dict[str, Grant]] = {}
        """By the UID of the claim, then of the pod."""
        self._unseen: dict[str, AllocationResult] = {}
        self._slices: dict[_Pool, dict[str, ResourceSlice]] = {}
        self._offered: dict[_Pool, list[DeviceId]] = {}
        self._changed_pools: dict[_Pool, None] = {}

    def slice_changed(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        if old is not None:
            del self._slices_beside(old)[old.name]
        if new is not None:
            self._slices_beside(new)[new.name] = new
        if len(self._changed_pools) > 2 * len(self._offered) + 64:
            self._offer_changed_pools()  # or a cluster without claims would never drop dead pools

    def _slices_beside(self, slice_: ResourceSlice) -> dict[str, ResourceSlice]:
        pool = slice_.spec.driver, slice_.spec.pool.name
        self._changed_pools[pool] = None
        return self._slices.setdefault(pool, {})

    def claim_changed(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        for claim, change in ((new, 1), (old, -1)):
            if claim is not None and claim.status.allocation is not None:
                self._hold(claim.uid, claim.status.allocation, change)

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
        if self._changed_pools:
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

    def _hold(self, claim_uid: str, allocation: AllocationResult, change: int) -> None:
        for device in allocation.exclusive:
            holders = self.holders.setdefault(device, Counter())
            if tally(holders, claim_uid, change):
                self.supply.touch(device)
            if not holders:
                del self.holders[device]

    def _offer_changed_pools(self) -> None:
        for pool in self._changed_pools:
            for device in self._offered.pop(pool, ()):
                self.supply.drop(device)
            specs = [slice_.spec for _, slice_ in sorted(self._slices[pool].items())]
            if not specs:
                del self._slices[pool]
                continue
            newest = max(each.pool.generation for each in specs)
            specs = [each for each in specs if each.pool.generation == newest]
            complete = len(specs) == specs[0].pool.resource_slice_count
            offers = [Offer(device, each, complete) for each in specs for device in each.devices]
            self._offered[pool] = [offer.id for offer in offers]
            for offer in offers:
                self.supply.put(offer.id, offer, offer.reach)
        self._changed_pools.clear()
