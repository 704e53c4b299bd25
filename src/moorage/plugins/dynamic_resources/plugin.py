"""Deciding on which nodes a pod's ResourceClaims can be served."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.framework.args import Strict
from moorage.framework.pod_plugin import Allocation, Amend, PodPlugin, Reads, Reject
from moorage.framework.step import PluginError
from moorage.objects.conversion import convert
from moorage.objects.duration import parse_duration
from moorage.objects.errors import InputError, MoorageError
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.resource_claims import DeviceClass, ResourceClaim, ResourceSlice
from moorage.plugins._claims import controls
from moorage.plugins.dynamic_resources.demand import REASONS, Demand, Solution, Unservable
from moorage.plugins.dynamic_resources.inventory import Grant, Inventory
from moorage.plugins.dynamic_resources.offer import Offer
from moorage.plugins.dynamic_resources.selectors import EvaluationError
from moorage.plugins.dynamic_resources.writing import UNALLOCATED, writer_for

_MAX_CONSUMERS = 256


class Args(Strict, frozen=True):
    filter_timeout: str = "10s"


class DynamicResources(PodPlugin):
    """Allocates devices to a pod's claims, and reserves the claims for it.

    `filterTimeout` is checked but has no effect, since a search is bounded by its steps.
    """

    reads = Reads(
        pod=["namespace", "uid", "spec.resource_claims", "status.resource_claim_statuses"],
        node=["labels", "allocatable", "requested"],
        kinds=[DeviceClass, ResourceSlice, ResourceClaim, Node],
    )

    def __init__(self, **args: Any) -> None:
        try:
            if parse_duration(convert(args, Args).filter_timeout) < 0:
                raise ValueError("must not be negative")
        except ValueError as error:
            raise InputError(f"filterTimeout: {error}") from None
        self._inventory = Inventory()
        self._in_the_way: set[str] = set()
        """The UIDs of claims whose allocation has ruled out a node."""
        self._releases: set[asyncio.Task[None]] = set()

    def applies_to(self, pod: Pod) -> bool:
        return bool(pod.spec.resource_claims)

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
            demand = self._demand(open_)
        except Unservable as problem:  # only if a configuration turns PreFilter off
            return Reject(True, str(problem))
        elsewhere = np.zeros(len(nodes), bool)
        for grant in allocated:
            selector = grant.allocation.node_selector
            if selector is not None and (outside := ~nodes.matches(selector)).any():
                elsewhere |= outside
                self._in_the_way.add(grant.claim.uid)
        verdicts = np.zeros(len(nodes), np.int64)
        if open_:
            judge = partial(self._verdict, demand)
            verdicts = self._inventory.supply.ask(demand.key, nodes, judge, demand.concerns)
        # A node that fails both ways is told the second, as in kube-scheduler.
        return [
            Reject(elsewhere & (verdicts == 0), "resourceclaim not available on the node"),
            *(Reject(verdicts == number, reason) for number, reason in enumerate(REASONS, 1)),
        ]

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
        grants, open_ = self._split(self._claims(pod))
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
        assert self.cluster.api is not None
        for grant in self._grants(pod):
            for device in grant.allocation.exclusive if grant.is_ours else ():
                if self._inventory.holders.get(device, {}).keys() - {grant.claim.uid}:
                    raise MoorageError(f"device {'/'.join(device)} went to another claim")
            await writer_for(self.cluster.api).reserve(self.cluster, pod, grant)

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
        if pod.spec.resource_claims:
            for grant in self._grants(pod):
                self._inventory.add_grant(pod.uid, grant)

    def pod_removed(self, pod: Pod, node: str) -> None:
        if pod.spec.resource_claims:
            for grant in self._grants(pod):
                self._inventory.remove_grant(pod.uid, grant)

    def object_changed(self, old: Any, new: Any) -> None:
        match new or old:
            case ResourceSlice():
                self._inventory.slice_changed(old, new)
            case Node():
                self._inventory.supply.node_changed(old, new)
            case ResourceClaim():
                self._inventory.claim_changed(old, new)
                if old is not None:
                    self._in_the_way.discard(old.uid)
                    if self.cluster.api is not None:
                        writer_for(self.cluster.api).claim_changed(old, new)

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
        """0 if the devices will do, or else the number of a reason, from 1."""
        try:
            solution = demand.solve(offers, self._inventory.holders)
        except EvaluationError as error:
            raise PluginError(self.name, "filter", str(error)) from None
        return REASONS.index(solution) + 1 if isinstance(solution, str) else 0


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
