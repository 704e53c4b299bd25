"""Who has which CPUs. A state never changes: a decision makes a new one, or raises."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import Struct

from moorage.cpus.cpulist import Cpus, format_cpus, union
from moorage.cpus.request import Kind, QosLevel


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
    ramp_up_until: float = 0
    """When it joins its pool, in Unix seconds, or 0 if it has."""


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

    def check(self, assignable: Cpus) -> None:
        """Raise ValueError unless exclusive CPUs are among `assignable`, each with one pod."""
        seen = 0
        for uid in self.pods:
            held = self.held_by(uid)
            if wrong := held & ~assignable:
                raise ValueError(f"pod {uid} holds CPUs {format_cpus(wrong)}, offline or reserved")
            if twice := held & seen:
                raise ValueError(f"two pods hold CPUs {format_cpus(twice)}")
            seen |= held
