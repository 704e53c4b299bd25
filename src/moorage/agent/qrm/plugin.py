"""Answering the kubelet fork's calls from the same policies that serve NRI."""

import math

from moorage.agent.allocator import Allocator
from moorage.agent.protos import Message
from moorage.agent.qrm.messages import INIT, qrm
from moorage.cpus.cpulist import MAX_CPUS, Cpus, format_cpus
from moorage.cpus.request import BORROWED, ContainerRequest, Kind, PodRequest, Refusal
from moorage.cpus.state import Entry

RESOURCE = "cpu"
_ECHOED = (
    *("pod_uid", "pod_namespace", "pod_name", "container_name", "container_type"),
    *("container_index", "pod_role", "pod_type", "labels", "annotations", "native_qos_class"),
)


class QrmPlugin:
    """Each method raises Refusal, or ValueError for a request that makes no sense."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._policy = allocator.policy

    async def options(self, request: Message) -> Message:
        return qrm.Options(with_topology_alignment=True, need_reconcile=True)

    async def hints(self, request: Message) -> Message:
        pod = _pod_request(request)
        response = _echo(qrm.HintsResponse, request)
        listed = response.resource_hints.add(key=RESOURCE)
        managed = self._allocator.manages(pod.annotations)
        hints = self._policy.hints(self._allocator.state, pod) if managed else None
        if hints is not None:
            listed.value.SetInParent()
            for hint in hints:
                listed.value.hints.add(nodes=hint.nodes, preferred=hint.preferred)
        return response

    async def allocate(self, request: Message) -> Message:
        pod = _pod_request(request)
        response = _echo(qrm.AllocateResponse, request)
        if self._allocator.manages(pod.annotations):
            await self._allocator.admit(pod)
            entry = self._allocator.state.of_pod(pod.uid)[request.container_name]
            allocation = self._fill(response.allocation_result, entry, self._allocator.lent())
            if request.hint.nodes:
                allocation.resource_hints.hints.append(request.hint)
        return response

    async def pre_start(self, request: Message) -> Message:
        return qrm.Empty()

    async def remove_pod(self, request: Message) -> Message:
        await self._allocator.decide(lambda state: state.without_pods([request.pod_uid]))
        return qrm.Empty()

    async def all_allocations(self, request: Message) -> Message:
        """kubelet polls this, and that is how a pool's new CPUs reach running containers."""
        response, lent = qrm.AllAllocations(), self._allocator.lent()
        for entry in self._allocator.state:
            containers = response.pod_resources[entry.pod_uid].container_resources
            self._fill(containers[entry.container], entry, lent)
        return response

    async def held(self, request: Message) -> Message:
        entry = self._allocator.state.of_pod(request.pod_uid).get(request.container_name)
        if entry is None:
            message = f"pod {request.pod_uid} has no container {request.container_name}"
            raise Refusal(Refusal.OTHER, message)
        response = qrm.HeldResponse(
            pod_uid=entry.pod_uid, pod_name=entry.pod_name, pod_namespace=entry.namespace
        )
        response.container.container_name = entry.container
        # Readers add up a pod's containers, so CPUs that two of them share are reported once.
        cpus = entry.cpus
        for other in self._allocator.state.of_pod(entry.pod_uid).values():
            if _order(other) < _order(entry):
                cpus &= ~other.cpus
        held = response.container.allocated_resources[RESOURCE]
        held.is_scalar_resource = True
        held.total = held.original_total = cpus.bit_count()
        held.by_node.extend(self._by_node(cpus))
        held.original_by_node.extend(self._by_node(cpus))
        return response

    async def supply(self, request: Message) -> Message:
        allocatable, capacity = self._policy.allocatable, self._policy.topology.cpus
        supply = qrm.Supply(
            is_scalar_resource=True,
            allocatable=allocatable.bit_count(),
            allocatable_by_node=self._by_node(allocatable),
            capacity=capacity.bit_count(),
            capacity_by_node=self._by_node(capacity),
        )
        return qrm.SupplyResponse(resources={RESOURCE: supply})

    def _fill(self, allocations: Message, entry: Entry, lent: Cpus) -> Message:
        cpus = self._policy.cpus_of(self._allocator.state, entry, lent)
        allocation = allocations.resource_allocation[RESOURCE]
        allocation.oci_property_name = "CpusetCpus"
        allocation.is_scalar_resource = True
        allocation.allocated_quantity = cpus.bit_count()
        allocation.allocation_result = format_cpus(cpus)
        return allocation

    def _by_node(self, cpus: Cpus) -> list[Message]:
        counts = self._policy.topology.count_by_node(cpus)
        return [qrm.Quantity(node=node, resource_value=count) for node, count in counts.items()]


def _order(entry: Entry) -> tuple[bool, str]:
    return entry.kind is Kind.INIT, entry.container


def _echo(kind: Message, request: Message) -> Message:
    return kind(resource_name=RESOURCE, **{name: getattr(request, name) for name in _ECHOED})


def _pod_request(request: Message) -> PodRequest:
    if not request.pod_uid or not request.container_name:
        raise ValueError("the request names no pod UID or no container")
    if len(request.resource_requests) != 1:
        raise ValueError(f"the request is for {len(request.resource_requests)} resources, not one")
    ((resource, amount),) = request.resource_requests.items()
    borrows = resource in BORROWED["cpu"]
    cpu_milli = amount if borrows else amount * 1000
    if not 0 <= cpu_milli <= 1000 * MAX_CPUS:
        raise ValueError(f"{amount} is not an amount of {resource[:80]}")
    # In this protocol a sidecar is any app container but the first.
    kind = Kind.INIT if request.container_type == INIT else Kind.APP
    requested = 0 if borrows else math.ceil(round(cpu_milli, 3))
    return PodRequest(
        uid=request.pod_uid,
        containers=(ContainerRequest(request.container_name, requested, kind),),
        guaranteed=request.native_qos_class == "Guaranteed",
        namespace=request.pod_namespace,
        name=request.pod_name,
        annotations=dict(request.annotations),
        labels=dict(request.labels),
        borrows=borrows,
        hinted_nodes=tuple(request.hint.nodes),
    )
