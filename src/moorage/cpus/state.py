"""Who has which CPUs. A state never changes: a decision makes a new one, or raises."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import Struct

from moorage.cpus.cpulist import Cpus, format_cpus, union
from moorage.cpus.qos import QosLevel
from moorage.cpus.request import Kind, Nodes


class Entry(Struct, frozen=True):
    """What one container was given."""

    pod_uid: str
    container: str
    kind: Kind = Kind.APP
    cpu_milli: int = 0
    cpus: Cpus = 0
    """The CPUs that no other pod may use. None, for a container that runs in a pool."""
    namespace: str = ""
    pod_name: str = ""
    qos_level: QosLevel = QosLevel.SHARED
    pool: str = ""
    numa_binding: bool = False
    numa_exclusive: bool = False
    memory_bytes: int = 0
    numa_nodes: Nodes = ()
    """Those that its memory is bound to, and its pool if it runs in one."""
    device_nodes: Nodes = ()
    refused: bool = False
    """It was found running, and could not be given what it asks for. That is tried again."""


def running_milli(entries: Mapping[str, Entry]) -> int:
    """What one pod's containers request once its init containers are done."""
    return sum(entry.cpu_milli for entry in entries.values() if entry.kind is not Kind.INIT)


def running_memory(entries: Mapping[str, Entry]) -> int:
    return sum(entry.memory_bytes for entry in entries.values() if entry.kind is not Kind.INIT)


def bound_nodes(entries: Mapping[str, Entry]) -> Nodes:
    """The NUMA nodes that one pod is bound to."""
    return max((entry.numa_nodes for entry in entries.values()), default=())


@dataclass(frozen=True)
class State:
    pods: Mapping[str, Mapping[str, Entry]] = field(default_factory=dict)
    """By pod UID, then by container name."""

    def __iter__(self) -> Iterator[Entry]:
        return (entry for containers in self.pods.values() for entry in containers.values())

    @cached_property
    def exclusive(self) -> Cpus:
        return union(entry.cpus for entry in self)

    def of_pod(self, uid: str) -> Mapping[str, Entry]:
        return self.pods.get(uid, {})

    def held_by(self, uid: str) -> Cpus:
        return union(entry.cpus for entry in self.of_pod(uid).values())

    def with_entries(self, entries: Iterable[Entry]) -> "State":
        pods = dict(self.pods)
        for entry in entries:
            pods[entry.pod_uid] = {**pods.get(entry.pod_uid, {}), entry.container: entry}
        return State(pods)

    def without_pods(self, uids: Collection[str]) -> "State":
        return State({uid: each for uid, each in self.pods.items() if uid not in uids})

    def without_containers(self, uid: str, names: Collection[str]) -> "State":
        kept = {name: entry for name, entry in self.of_pod(uid).items() if name not in names}
        return State({**self.pods, uid: kept}) if kept else self.without_pods([uid])

    def check(self, online: Cpus) -> None:
        """Raise ValueError unless exclusive CPUs are `online`, each with one pod."""
        seen = 0
        for uid in self.pods:
            held = self.held_by(uid)
            if wrong := held & ~online:
                raise ValueError(f"pod {uid} holds CPUs {format_cpus(wrong)}, which are offline")
            if twice := held & seen:
                raise ValueError(f"two pods hold CPUs {format_cpus(twice)}")
            seen |= held
