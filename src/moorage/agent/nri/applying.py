"""Making containers as the state says, and checking that they are.

The runtime is told only in answers to its own calls, and between them we write the cgroups. NRI has
a call for that, UpdateContainers, but it can deadlock containerd (1.7 to 2.3.4) if any container
starts or stops meanwhile: https://github.com/containerd/containerd/issues/13733.
"""

import asyncio
import logging
from collections.abc import Callable

from moorage.agent.allocator import Allocator
from moorage.agent.cgroups import PAGE_BYTES, Cgroups
from moorage.agent.events import Events
from moorage.agent.nri.containers import Containers, entry_of
from moorage.agent.nri.records import Container, Extras, Update
from moorage.agent.pods import Pods
from moorage.cpus.batch import Limits, shares_of
from moorage.cpus.cpulist import format_cpus, union
from moorage.cpus.native import NativePolicy
from moorage.cpus.qos import QosLevel
from moorage.cpus.state import Entry

log = logging.getLogger(__name__)

_NO_EXTRAS = Extras()
_LEAST_DEFAULT_MEMORY_BYTES = 256 << 20


class Applier:
    def __init__(
        self,
        allocator: Allocator,
        containers: Containers,
        pods: Pods,
        cgroups: Cgroups,
        events: Events,
    ) -> None:
        self.drifts = 0
        self.offered_memory: Callable[[], int] | None = None
        self._allocator = allocator
        self._containers = containers
        self._pods = pods
        self._cgroups = cgroups
        self._events = events

    def limit_by_default(self, container: Container) -> None:
        """A new reclaimed container that names no memory may have what is on offer now."""
        entry = entry_of(self._allocator.state, container)
        unlimited = not (container.memory_limit or container.limits.memory_bytes)
        if self.offered_memory and unlimited and _is_reclaimed(entry):
            memory = max(self.offered_memory(), _LEAST_DEFAULT_MEMORY_BYTES)
            container.limits = container.limits._replace(memory_bytes=memory)

    def take_updates(self) -> list[Update]:
        """For an answer: what the runtime has yet to be told. From now on it counts as told."""
        for container in self._containers.live.values():
            # Left with an old record, the runtime or systemd would put the old values back.
            if container.written:
                container.applied, container.extras_applied, container.written = None, None, False
        return self._take_changes()

    async def write_changes(self) -> None:
        while updates := self._take_changes():
            # A lower memory limit, or other NUMA nodes, block until the kernel has moved pages.
            await asyncio.to_thread(self._write, updates)
            for update in updates:
                update.container.written = True
                # An answer of ours may have overtaken the write, which then undid it.
                if update.container.applied != update.cpus:
                    update.container.applied = None

    def _write(self, updates: list[Update]) -> None:
        for update in updates:
            cgroup = update.container.cgroup
            self._cgroups.set_cpuset(cgroup, update.cpus)
            self._cgroups.set_cpuset(cgroup, update.extras.memory_nodes, "mems")
            self._cgroups.set_limits(cgroup, update.extras.limits)
            if update.lift_quota:
                self._cgroups.lift_quota(cgroup)

    def _take_changes(self) -> list[Update]:
        state, policy, lent = self._allocator.state, self._allocator.policy, self._allocator.lent()
        updates = []
        for container in self._containers.live.values():
            try:
                entry = entry_of(state, container)
                cpus, extras = policy.cpus_of(state, entry, lent), _extras(container, entry)
            except Exception as error:
                self._events.failed(container.sandbox, error)
                continue
            # Extras go only when they change: a limit that the kernel refuses must not keep
            # every later cpuset from the container.
            changed = extras != (container.extras_applied or _NO_EXTRAS)
            if changed or cpus != container.applied:
                container.applied, container.extras_applied = cpus, extras
                sent = extras if changed else _NO_EXTRAS
                updates.append(Update(container, cpus, sent, self._unthrottled(entry)))
        return updates

    def read_back(self) -> None:
        """Compare with the real cgroups, so that the next updates repair any that differ."""
        for container in self._containers.live.values():
            with self._events.guard(container.sandbox):
                self._compare(container)
                self._set_on_pod(container)

    def _compare(self, container: Container) -> None:
        real = self._cgroups.cpuset(container.cgroup)
        if real and container.applied and real != container.applied:
            wanted = format_cpus(container.applied)
            log.warning("%s is on CPUs %s, not %s", container, format_cpus(real), wanted)
            self.drifts += 1
            container.applied = None
        elif problem := self._wrong_extra(container):
            self._events.warn(container.sandbox, "NotApplied", f"{container.name}: {problem}")
            self.drifts += 1
            container.extras_applied = None

    def _wrong_extra(self, container: Container) -> str | None:
        nodes, limits = container.extras_applied or _NO_EXTRAS
        if nodes and (real := self._cgroups.cpuset(container.cgroup, "mems")) and real != nodes:
            return f"its memory may be on NUMA nodes {format_cpus(real)}, not {format_cpus(nodes)}"
        if limits.quota_micros or limits.memory_bytes:
            quota, memory = self._cgroups.limits(container.cgroup)
            if limits.quota_micros and quota not in (None, limits.quota_micros):
                return f"its CPU quota is {quota or 'none'}, not {limits.quota_micros}"
            if limits.memory_bytes and memory is not None:
                rounded = abs(memory - limits.memory_bytes) < PAGE_BYTES
                return None if rounded else f"its memory limit is not {limits.memory_bytes}"
        return None

    def _set_on_pod(self, container: Container) -> None:
        """NRI cannot reach the pod's own cgroup."""
        entry, sandbox = entry_of(self._allocator.state, container), container.sandbox
        known = self._pods.known.get(sandbox.uid)
        if self._unthrottled(entry):
            self._cgroups.lift_quota(sandbox.cgroup)
        # Anywhere else, the pod's weight would count against services and not only other batch.
        elif _is_reclaimed(entry) and sandbox.best_effort and known:
            self._cgroups.set_shares(sandbox.cgroup, shares_of(known.borrowed["cpu"]))

    def _unthrottled(self, entry: Entry | None) -> bool:
        """As under kubelet's static policy, a quota could only stall CPUs that nobody else uses."""
        return bool(entry and entry.cpus) and isinstance(self._allocator.policy, NativePolicy)


def _is_reclaimed(entry: Entry | None) -> bool:
    return entry is not None and entry.qos_level is QosLevel.RECLAIMED


def _extras(container: Container, entry: Entry | None) -> Extras:
    if _is_reclaimed(entry):
        return Extras(0, container.limits)
    if entry and entry.numa_nodes:
        return Extras(union(1 << node for node in entry.numa_nodes), Limits())
    return _NO_EXTRAS
