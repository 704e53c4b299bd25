"""What we keep of the runtime's pods and containers, and how that is read and written in NRI."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from moorage.agent.devices import Devices
from moorage.agent.nri.messages import nri
from moorage.agent.protos import Message
from moorage.cpus import qos
from moorage.cpus.batch import CPU_PERIOD_MICROS, FEWEST_SHARES, MOST_SHARES, Limits
from moorage.cpus.cpulist import Cpus, format_cpus
from moorage.cpus.formats import NUMA_HINT
from moorage.cpus.request import Nodes
from moorage.objects.quantity import MAX_REQUEST

_READ = (*qos.PREFIXES, NUMA_HINT)


@dataclass(frozen=True)
class Sandbox:
    id: str
    uid: str
    namespace: str
    name: str
    annotations: Mapping[str, str]
    labels: Mapping[str, str]
    cgroup: str

    @property
    def guaranteed(self) -> bool:
        """kubelet puts the other two classes under cgroups named after them."""
        _, kubepods, below = self.cgroup.rpartition("kubepods")
        return bool(kubepods) and "burstable" not in below and not self.best_effort

    @property
    def best_effort(self) -> bool:
        return "besteffort" in self.cgroup.rpartition("kubepods")[2]


class Extras(NamedTuple):
    """What a container is given beside its CPUs."""

    memory_nodes: Cpus = 0
    """A set of NUMA nodes, in the form of a set of CPUs. Empty leaves them as they are."""
    limits: Limits = Limits()


@dataclass
class Container:
    id: str
    sandbox: Sandbox
    name: str
    cpu_milli: int | None
    """None where the runtime's figure does not tell."""
    memory_limit: int
    cgroup: str
    devices: Devices
    device_nodes: Nodes = ()
    limits: Limits = field(default_factory=Limits)
    """Those that it gets if it is reclaimed."""
    judged_with_spec: bool | None = None
    """Whether its pod's spec was known when the policy last saw it. None if that never has."""
    applied: Cpus | None = None
    extras_applied: Extras | None = None
    """These two are what it was last given, unless that is in doubt."""
    written: bool = False
    """Whether we wrote them to its cgroup, so that the runtime has yet to hear of them."""

    def __str__(self) -> str:
        return f"{self.sandbox.namespace}/{self.sandbox.name}/{self.name}"


@dataclass(frozen=True)
class Update:
    container: Container
    cpus: Cpus
    extras: Extras
    lift_quota: bool


def read_sandbox(pod: Message, debug_keys: Collection[str]) -> Sandbox:
    """Keeps only the annotations that we read, and no more of each than can be valid."""
    annotations = {
        key: _text(pod.annotations[key])
        for key in pod.annotations
        if key.startswith(_READ) or key in debug_keys
    }
    labels = {key: _text(pod.labels[key]) for key in [qos.KOORDINATOR_CLASS] if key in pod.labels}
    cgroup = pod.linux.cgroup_parent
    return Sandbox(pod.id, pod.uid, pod.namespace, pod.name, annotations, labels, cgroup)


def _text(value: bytes) -> str:
    return value.decode(errors="replace")[: qos.MAX_ANNOTATION_LENGTH + 1]


def read_container(sandbox: Sandbox, container: Message) -> Container:
    linux = container.linux
    numbers = [(each.major, each.minor) for each in linux.devices if each.type == "c"]
    return Container(
        container.id,
        sandbox,
        container.name,
        read_cpu_milli(linux.resources.cpu),
        max(0, min(linux.resources.memory.limit.value, MAX_REQUEST)),
        linux.cgroups_path,
        Devices.of(numbers, container.env),
    )


def read_cpu_milli(cpu: Message) -> int | None:
    """The request, which kubelet turns into 1024 shares for each CPU, within limits."""
    shares: int = min(cpu.shares.value, MOST_SHARES)
    if shares == MOST_SHARES and cpu.quota.value > 0 and cpu.period.value:
        return int(min(cpu.quota.value * 1000 // cpu.period.value, MAX_REQUEST))
    return -(-shares * 1000 // 1024) if shares > FEWEST_SHARES else None


def write_resources(resources: Message, update: Update) -> None:
    resources.cpu.cpus = format_cpus(update.cpus)
    resources.cpu.mems = format_cpus(update.extras.memory_nodes)
    limits = update.extras.limits
    if update.lift_quota:
        resources.cpu.quota.value = -1
    elif limits.quota_micros:
        resources.cpu.quota.value = limits.quota_micros
        resources.cpu.period.value = CPU_PERIOD_MICROS
    if limits.shares:
        resources.cpu.shares.value = limits.shares
    if limits.memory_bytes:
        resources.memory.limit.value = limits.memory_bytes


def write_updates(updates: Iterable[Update]) -> Message:
    """Fits the answer to Synchronize too. A container may have just exited, so none must fail."""
    message = nri.Updates()
    for update in updates:
        added = message.update.add(container_id=update.container.id, ignore_failure=True)
        write_resources(added.linux.resources, update)
    return message
