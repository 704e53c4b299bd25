"""What we store and publish about CPUs. Every later release must read each version written here.

A version may gain optional fields, which earlier releases skip. Any other change means a new
version, and a reader for the old one. Tests keep samples written by each release.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from moorage.cpus.cpulist import MAX_CPUS, format_cpus, lowest, parse_cpus, union
from moorage.cpus.dynamic import DynamicPolicy
from moorage.cpus.hints import TopologyPolicy, TopologyScope
from moorage.cpus.native import NativePolicy
from moorage.cpus.options import SYSTEM_NAMESPACES, Option
from moorage.cpus.policy import Alignment, Policy
from moorage.cpus.qos import QosLevel
from moorage.cpus.request import Kind, Nodes, NumaCounts, PodRequest
from moorage.cpus.state import Entry, State, bound_nodes
from moorage.cpus.topology import Topology, Units

T = TypeVar("T")
log = logging.getLogger(__name__)

NUMA_HINT = "moorage.dev/numa-hint"
"""On a pod: where the scheduler expects each container's CPUs to be."""
CPU_STATE = "moorage.dev/cpu-state"
"""On a NodeResourceTopology: all that the scheduler needs to run the agent's allocator."""

VERSION = 1
# What the API server allows for all of an object's annotations together.
_MAX_ANNOTATION_LENGTH = 256 * 1024
_MAX_UNITS = 1024


class _Record(Struct, rename="camel", frozen=True, omit_defaults=True):
    pass


class _Versioned(_Record, frozen=True):
    version: int


def decode_versioned(data: bytes | str, record: type[T]) -> T:
    """Raises ValueError if `data` is damaged, or is of a version that this release predates."""
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        if version != VERSION:
            raise ValueError(f"it has version {version}, and this release reads version {VERSION}")
        return msgspec.json.decode(data, type=record)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _decode_annotation(text: str, record: type[T]) -> T:
    if len(text) > _MAX_ANNOTATION_LENGTH:
        raise ValueError(f"it is longer than {_MAX_ANNOTATION_LENGTH} characters")
    return decode_versioned(text, record)


class EntryRecord(_Record, frozen=True):
    pod_uid: str
    container: str
    kind: Kind = Kind.APP
    cpu_milli: Annotated[int, Meta(ge=0)] = 0
    cpus: str = ""
    namespace: str = ""
    pod_name: str = ""
    qos_level: QosLevel = QosLevel.SHARED
    pool: str = ""
    numa_binding: bool = False
    numa_exclusive: bool = False
    memory_bytes: Annotated[int, Meta(ge=0)] = 0
    numa_nodes: Nodes = ()
    device_nodes: Nodes = ()
    refused: bool = False


def _converted(struct: Any, convert_cpus: Callable[[Any], Any]) -> dict[str, Any]:
    return {**msgspec.structs.asdict(struct), "cpus": convert_cpus(struct.cpus)}


def records_of(entries: Iterable[Entry]) -> list[EntryRecord]:
    return [EntryRecord(**_converted(entry, format_cpus)) for entry in entries]


def state_of(records: Iterable[EntryRecord]) -> State:
    return State().with_entries(Entry(**_converted(record, parse_cpus)) for record in records)


class _HintRecord(_Record, frozen=True):
    version: int
    containers: dict[str, dict[int, Annotated[int, Meta(ge=1, le=MAX_CPUS)]]]


def encode_hint(containers: Mapping[str, NumaCounts]) -> str:
    record = _HintRecord(VERSION, {name: dict(counts) for name, counts in containers.items()})
    return msgspec.json.encode(record).decode()


def decode_hint(text: str) -> Mapping[str, NumaCounts]:
    return _decode_annotation(text, _HintRecord).containers


def with_promise(pod: PodRequest) -> PodRequest:
    """`pod` with what its annotation promises. A damaged annotation promises nothing."""
    if NUMA_HINT not in pod.annotations:
        return pod
    try:
        return msgspec.structs.replace(pod, promised=decode_hint(pod.annotations[NUMA_HINT]))
    except ValueError as error:
        log.warning("pod %s/%s: ignoring %s: %s", pod.namespace, pod.name, NUMA_HINT, error)
        return pod


_UnitsRecord = Annotated[dict[int, str], Meta(max_length=_MAX_UNITS)]


class _PolicyRecord(_Record, frozen=True):
    name: Literal["native", "dynamic"]
    sockets: _UnitsRecord
    numa_nodes: _UnitsRecord
    caches: _UnitsRecord
    cores: Annotated[list[str], Meta(max_length=MAX_CPUS)]
    reserved: str
    topology_policy: TopologyPolicy
    topology_scope: TopologyScope
    options: list[Option] = []
    prefer_closest: bool = False
    distances: dict[int, dict[int, int]] = {}
    isolated: str = ""
    shares_reserved: bool = False
    system_namespaces: tuple[str, ...] = SYSTEM_NAMESPACES
    packs_bound_pods: bool = False


class _PublishedRecord(_Record, frozen=True):
    version: int
    policy: msgspec.Raw
    entries: list[EntryRecord]


@dataclass(frozen=True)
class Published:
    policy: Policy
    state: State


def encode_published(policy: Policy, state: State) -> str:
    """Pods that pin nothing are many, so one nameless entry holds the sum of their requests."""

    def units(cpus: Units) -> dict[int, str]:
        return {number: format_cpus(cpus[number]) for number in sorted(cpus)}

    topology, alignment = policy.topology, policy.alignment
    described = _PolicyRecord(
        name="native" if isinstance(policy, NativePolicy) else "dynamic",
        sockets=units(topology.sockets),
        numa_nodes=units(topology.numa_nodes),
        caches=units(topology.caches),
        cores=list(units(topology.cores).values()),
        reserved=format_cpus(policy.reserved),
        topology_policy=alignment.policy,
        topology_scope=alignment.scope,
        options=sorted(policy.options) if isinstance(policy, NativePolicy) else [],
        prefer_closest=alignment.prefer_closest,
        distances={node: dict(row) for node, row in topology.distances.items()},
        isolated=format_cpus(topology.isolated),
    )
    if isinstance(policy, DynamicPolicy):
        described = msgspec.structs.replace(
            described,
            shares_reserved=policy.shares_reserved,
            system_namespaces=policy.system_namespaces,
            packs_bound_pods=policy.packs_bound_pods,
        )
    pinned = {uid for uid, each in state.pods.items() if state.held_by(uid) or bound_nodes(each)}
    entries = [entry for entry in state if entry.pod_uid in pinned]
    if pooled := [policy.claims(each) for uid, each in state.pods.items() if uid not in pinned]:
        entries.append(Entry("", "", cpu_milli=sum(sum(each.values()) for each in pooled)))
    record = _PublishedRecord(
        VERSION, msgspec.Raw(msgspec.json.encode(described)), records_of(entries)
    )
    return msgspec.json.encode(record).decode()


def decode_published(text: str, memory_bytes: Mapping[int, int]) -> Published:
    """Raises ValueError. Nodes of the same make and settings get the same `policy` object.

    The memory of each NUMA node is published beside `text`, in the zones.
    """
    record = _decode_annotation(text, _PublishedRecord)
    policy = _decode_policy(bytes(record.policy), tuple(memory_bytes.items()))
    state = state_of(record.entries)
    state.check(policy.topology.cpus)
    return Published(policy, state)


@lru_cache(maxsize=256)
def _decode_policy(data: bytes, memory_bytes: tuple[tuple[int, int], ...]) -> Policy:
    def units(texts: Mapping[int, str]) -> Units:
        return {number: parse_cpus(text) for number, text in texts.items()}

    try:
        record = msgspec.json.decode(data, type=_PolicyRecord)
    except msgspec.MsgspecError as error:
        raise ValueError(f"policy: {error}") from None
    cores = [parse_cpus(core) for core in record.cores]
    if sum(cores) != union(cores):
        raise ValueError("policy: a CPU is in two cores")
    topology = Topology(
        sockets=units(record.sockets),
        numa_nodes=units(record.numa_nodes),
        caches=units(record.caches),
        cores={lowest(core): core for core in cores},
        distances=record.distances,
        memory_bytes=dict(memory_bytes),
        isolated=parse_cpus(record.isolated) & union(cores),
    )
    reserved = parse_cpus(record.reserved)
    alignment = Alignment(record.topology_policy, record.topology_scope, record.prefer_closest)
    if record.name == DynamicPolicy.NAME:
        return DynamicPolicy(
            topology,
            reserved,
            alignment,
            shares_reserved=record.shares_reserved,
            system_namespaces=record.system_namespaces,
            packs_bound_pods=record.packs_bound_pods,
        )
    return NativePolicy(topology, reserved, alignment, frozenset(record.options))
