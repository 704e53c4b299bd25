"""Deciding on which nodes a pod's ResourceClaims can be served."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.counter import NodeCounter
from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.framework.args import Strict
from moorage.framework.pod_plugin import Allocation, Amend, PodPlugin, Reads, Reject
from moorage.framework.step import PluginError
from moorage.objects.conversion import convert
from moorage.objects.duration import parse_duration
from moorage.objects.errors import InputError, MoorageError
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.resource_claims import DeviceClass, ResourceClaim
from moorage.plugins._claims import controls
from moorage.plugins._scaling import scale
from moorage.plugins.dynamic_resources import extended
from moorage.plugins.dynamic_resources.demand import REASONS, Demand, Solution, Unservable
from moorage.plugins.dynamic_resources.extended_writing import create, remove_leftover, take_back
from moorage.plugins.dynamic_resources.inventory import Grant, Inventory
from moorage.plugins.dynamic_resources.offer import Offer
from moorage.plugins.dynamic_resources.pools import POOL_KINDS
from moorage.plugins.dynamic_resources.selectors import EvaluationError
from moorage.plugins.dynamic_resources.writing import UNALLOCATED, writer_for

_MAX_CONSUMERS = 256
_TOO_FEW, _FITS = 0, len(REASONS)


class Args(Strict, frozen=True):
    filter_timeout: str = "10s"
    binding_timeout: str = "10m"


class DynamicResources(PodPlugin):
    """Allocates devices to a pod's claims, and reserves the claims for it.

    Its timeouts are checked but have no effect: a search is bounded by its steps, and a device with
    binding conditions is never given out.
    """

    weight = 2
    reads = Reads(
        pod=[
            *("claimant", "requests", "spec.resource_claims"),
            *("status.resource_claim_statuses", "status.extended_resource_claim_status"),
        ],
        node=["labels", "allocatable", "requested"],
        kinds=[*POOL_KINDS, ResourceClaim, Node],
    )

    def __init__(self, **args: Any) -> None:
        for name, text in msgspec.to_builtins(convert(args, Args)).items():
            try:
                if parse_duration(text) < 0:
                    raise ValueError("must not be negative")
            except ValueError as error:
                raise InputError(f"{name}: {error}") from None
        self._inventory = Inventory()
        self._from_devices: dict[str, NodeCounter] = {}
        """By extended resource, the nodes on which devices stand for it."""
        self._in_the_way: set[str] = set()
        """The UIDs of claims whose allocation has ruled out a node."""
        self._releases: set[asyncio.Task[None]] = set()

    def applies_to(self, pod: Pod) -> bool:
        return bool(
            pod.spec.resource_claims
            or pod.status.extended_resource_claim_status
            or (self._from_devices and not self._from_devices.keys().isdisjoint(pod.requests))
        )

    def pre_enqueue(self, pod: Pod) -> str | None:
        if pod.spec.resource_claims:
            try:
                self._claims(pod)
            except Unservable as problem:
                return str(problem)
        return None

    def pre_filter(self, pod: Pod) -> Reject | None:
        try:
            self._check(pod)
        except Unservable as problem:
            return Reject(True, str(problem))
        return None

    def filter(self, pod: Pod, nodes: Nodes) -> Reject | list[Reject]:
        try:
            allocated, open_ = self._split(self._claims(pod))
        except Unservable as problem:  # only if a configuration turns PreFilter off
            return Reject(True, str(problem))
        verdicts, rejects = self._judge(pod, open_, nodes)
        elsewhere = np.zeros(len(nodes), bool)
        for grant in allocated:
            selector = grant.allocation.node_selector
            if selector is not None and (outside := ~nodes.matches(selector)).any():
                elsewhere |= outside
                self._in_the_way.add(grant.claim.uid)
        # A node that fails both ways is told the second, as in kube-scheduler.
        elsewhere &= verdicts >= _FITS
        return [Reject(elsewhere, "resourceclaim not available on the node"), *rejects]

    def score(self, pod: Pod, nodes: Nodes) -> Ints | None:
        open_ = self._split(self._claims(pod))[1]
        if not any(each.first_available for claim in open_ for each in claim.spec.devices.requests):
            return None
        return np.maximum(self._judge(pod, open_, nodes)[0] - _FITS, 0)

    def normalize_score(self, pod: Pod, scores: Ints) -> Ints:
        return scale(scores)

    def post_filter(self, pod: Pod) -> str | Amend:
        try:
            claims = self._check(pod)
        except Unservable:
            claims = []
        for claim in claims:
            users = self._consumers(claim) - {pod.uid}
            if claim.uid in self._in_the_way and claim.status.allocation and not users:
                return Amend("deallocation of ResourceClaim completed", claim, UNALLOCATED)
        return "still not schedulable" if claims else "no new claims to deallocate"

    def allocate(self, pod: Pod, node: NodeInfo) -> Allocation:
        grants, open_ = self._split([*self._claims(pod), *self._claim_for_limits(pod, node)])
        if not open_:
            return Allocation(detail=grants)
        demand, inventory = self._demand(open_), self._inventory

        def granted(solution: Solution) -> list[Grant]:
            return [*grants, *map(Grant, open_, demand.allocations(solution, node.name))]

        offers = inventory.supply.at(node)
        solution = demand.solve(offers, inventory.holders)
        if isinstance(solution, str):  # only if a configuration turns Filter off
            raise PluginError(self.name, "reserve", solution)
        others = demand.other_solutions(solution, offers, inventory.holders)
        fallbacks = (Allocation(detail=granted(each)) for each in others)
        return Allocation(detail=granted(solution), fallbacks=fallbacks)

    async def pre_bind(self, pod: Pod, node: str) -> None:
        api, grants, own = self.cluster.api, self._grants(pod), extended.claim_uid(pod)
        assert api is not None
        writer = writer_for(api)
        for grant in grants:
            for device in grant.allocation.exclusive if grant.is_ours else ():
                if self._inventory.holders.get(device, {}).keys() - {grant.claim.uid}:
                    raise MoorageError(f"device {'/'.join(device)} went to another claim")
        for claim in self._inventory.leftovers(pod.uid, grants):
            await writer.in_turn(claim.uid, partial(remove_leftover, api, claim, pod))
        if pod.status.extended_resource_claim_status:  # from an attempt that was cut short
            await writer.in_turn(own, partial(take_back, api, pod))
        for grant in grants:
            if grant.claim.uid == own:
                await writer.in_turn(own, partial(create, api, pod, grant))
            else:
                await writer.reserve(self.cluster, pod, grant)

    def unreserve(self, pod: Pod, node: str) -> None:
        for grant in self._grants(pod):
            if grant.sent and (api := self.cluster.api):
                grant.sent = False
                task = asyncio.create_task(writer_for(api).release(api, pod, grant))
                self._releases.add(task)
                task.add_done_callback(self._releases.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._releases)

    def pod_added(self, pod: Pod, node: str) -> None:
        for grant in self._grants(pod):
            self._inventory.add_grant(pod.uid, grant)
        if _is_bound_with_claims(pod):
            self._inventory.pod_is_on_node(pod.uid, True)

    def pod_removed(self, pod: Pod, node: str) -> None:
        for grant in self._grants(pod):
            self._inventory.remove_grant(pod.uid, grant)
        if _is_bound_with_claims(pod):
            self._inventory.pod_is_on_node(pod.uid, False)

    def object_changed(self, old: Any, new: Any) -> None:
        match new or old:
            case Node():
                self._inventory.supply.node_changed(old, new)
                self._node_changed(old, new)
            case ResourceClaim():
                self._inventory.claim_changed(old, new)
                if old is not None:
                    self._in_the_way.discard(old.uid)
                    if self.cluster.api is not None:
                        writer_for(self.cluster.api).claim_changed(old, new)
            case other:
                self._inventory.pools_changed(other, new is not None)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        for node, change in ((new, 1), (old, -1)):
            if node is None:
                continue
            for resource in extended.from_devices(node):
                counter = self._from_devices.setdefault(resource, NodeCounter())
                counter.add(node.name, change)
                if not counter:
                    del self._from_devices[resource]

    def _classes_for(self, resources: Iterable[str]) -> dict[str, DeviceClass]:
        served = self._inventory.pools.by_resource
        return {name: served[name] for name in sorted(resources) if name in served}

    def _claim_for_limits(self, pod: Pod, node: NodeInfo) -> list[ResourceClaim]:
        classes = self._classes_for(pod.requests.keys() & extended.from_devices(node.node))
        return [extended.claim_for(pod, classes)] if classes else []

    def _judge(
        self, pod: Pod, open_: list[ResourceClaim], nodes: Nodes
    ) -> tuple[Ints, list[Reject]]:
        """Each node's `_verdict`, and the rejections that those come to."""
        verdicts, rejects = np.full(len(nodes), _FITS), list[Reject]()
        for resources, mask in self._by_limits_served(pod, nodes):
            classes = self._classes_for(resources)
            claims = open_ + ([extended.totals_claim(pod, classes)] if classes else [])
            if not claims:
                continue
            try:
                demand = self._demand(claims)
            except Unservable as problem:
                verdicts[mask] = _TOO_FEW
                rejects.append(Reject(mask, str(problem)))
                continue
            judge = partial(self._verdict, demand)
            found = self._inventory.supply.ask(demand.key, nodes, judge, demand.concerns)
            verdicts[mask] = found[mask]
            # Limits can be evicted for, as with a device plugin. Claims cannot.
            rejects += (
                Reject(mask & (found == number), reason, bool(classes) and number == _TOO_FEW)
                for number, reason in enumerate(REASONS)
            )
        return verdicts, rejects

    def _by_limits_served(self, pod: Pod, nodes: Nodes) -> list[tuple[list[str], Mask]]:
        """The nodes, parted by which of the pod's limits their devices stand for."""
        parts: list[tuple[list[str], Mask]] = [([], np.ones(len(nodes), bool))]
        for resource in sorted(self._from_devices.keys() & pod.requests.keys()):
            there = nodes.counts(self._from_devices[resource]) > 0
            split = [(names, mask & ~there) for names, mask in parts]
            split += [([*names, resource], mask & there) for names, mask in parts]
            parts = [(names, mask) for names, mask in split if mask.any()]
        return parts

    def _grants(self, pod: Pod) -> Sequence[Grant]:
        grants: Sequence[Grant] = pod.allocations.get(self.name, ())
        return grants

    def _claims(self, pod: Pod) -> list[ResourceClaim]:
        """Raises Unservable unless all are there to be used."""
        claims = []
        for name, generated in dict(_claim_names(pod)).items():
            claim = self.cluster.get(ResourceClaim, name, pod.namespace)
            if claim is None:
                raise Unservable(f'could not find ResourceClaim "{pod.namespace}/{name}"')
            if claim.metadata.deletion_timestamp is not None:
                raise Unservable(f'resourceclaim "{name}" is being deleted')
            if generated and not controls(pod, claim):
                raise Unservable(
                    f"ResourceClaim {claim.key} was not created for pod {pod.key} "
                    "(pod is not owner)"
                )
            claims.append(claim)
        return claims

    def _check(self, pod: Pod) -> list[ResourceClaim]:
        """The pod's claims. Raises Unservable if no node could serve them."""
        claims = self._claims(pod)
        if any(len(self._consumers(claim) - {pod.uid}) >= _MAX_CONSUMERS for claim in claims):
            raise Unservable("resourceclaim in use")
        self._demand(self._split(claims)[1])
        return claims

    def _consumers(self, claim: ResourceClaim) -> set[str]:
        granted = self._inventory.grants.get(claim.uid, ())
        return {*granted, *(each.uid for each in claim.status.reserved_for)}

    def _split(self, claims: Sequence[ResourceClaim]) -> tuple[list[Grant], list[ResourceClaim]]:
        """The claims that have their devices, and those that do not."""
        api = self.cluster.api
        self._inventory.refresh(writer_for(api).unseen if api else {})
        pairs = [(claim, self._inventory.allocation_of(claim)) for claim in claims]
        allocated = [Grant(claim, allocation) for claim, allocation in pairs if allocation]
        return allocated, [claim for claim, allocation in pairs if allocation is None]

    def _demand(self, claims: Sequence[ResourceClaim]) -> Demand:
        return Demand(claims, partial(self.cluster.get, DeviceClass))

    def _verdict(self, demand: Demand, offers: list[Offer]) -> int:
        """The index of one of REASONS; or if the devices will do, _FITS plus its preference."""
        try:
            solution = demand.solve(offers, self._inventory.holders)
        except EvaluationError as error:
            raise PluginError(self.name, "filter", str(error)) from None
        if isinstance(solution, str):
            return REASONS.index(solution)
        return _FITS + demand.preference(solution)


def _is_bound_with_claims(pod: Pod) -> bool:
    has_claims = pod.spec.resource_claims or pod.status.extended_resource_claim_status
    return bool(has_claims and pod.spec.node_name)


def _claim_names(pod: Pod) -> Iterator[tuple[str, bool]]:
    """Each name, and whether the claim was made for this pod from a template."""
    generated = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    for each in pod.spec.resource_claims:
        if each.resource_claim_name:
            yield each.resource_claim_name, False
        elif each.name not in generated:
            raise Unservable(f'pod "{pod.key}": ResourceClaim not created yet')
        elif generated[each.name]:
            yield generated[each.name], True
