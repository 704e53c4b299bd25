"""Lending what services do not use, and taking it back."""

import asyncio
from collections.abc import Callable, Mapping

from moorage.agent.allocator import Allocator
from moorage.agent.cgroups import Cgroups
from moorage.agent.eviction import Evictor
from moorage.agent.meters import UsageMeter
from moorage.agent.pods import Pods
from moorage.agent.settings import LendingSettings
from moorage.cpus.batch import Borrower, Eviction, OfferRule, relieve_memory
from moorage.cpus.cpulist import Cpus
from moorage.cpus.dynamic import DynamicPolicy
from moorage.cpus.reclaim import Lender
from moorage.cpus.request import BORROWED

# When memory is short, the kernel may kill a service before a longer wait is over.
_URGENT_GRACE_SECONDS = 1


class Lending:
    def __init__(
        self,
        settings: LendingSettings,
        policy: DynamicPolicy,
        allocator: Allocator,
        pods: Pods,
        cgroups: Cgroups,
        meter: UsageMeter,
        pod_cgroups: Callable[[], Mapping[str, str]],
    ) -> None:
        self.on_change: list[Callable[[], object]] = []
        self.problem: str | None = None
        """Why requests stand in for readings, if they do."""
        self._settings = settings
        self._policy = policy
        self._allocator = allocator
        self._pods = pods
        self._cgroups = cgroups
        self._meter = meter
        self._pod_cgroups = pod_cgroups
        self._lender = Lender(policy, settings.reclaim)
        self._rule = OfferRule(settings.offer)
        self._announced: object = None

    def cpus(self) -> Cpus:
        return self._lender.cpus(self._allocator.state, self._allocator.clock())

    def offer(self, *, known: bool = False) -> dict[str, int]:
        """Millicores of `cpu` and bytes of `memory`."""
        state, now = self._allocator.state, self._allocator.clock()
        return self._lender.offer(state, self._memory_requests(), now, known=known)

    def advertised(self) -> dict[str, int]:
        """The offer under both projects' names, each less what is taken under the other."""
        amounts, pods = (
            {},
            [each.pod for each in self._pods.known.values() if not each.pod.finished],
        )
        for resource, offered in self.offer().items():
            for name, other in (BORROWED[resource], BORROWED[resource][::-1]):
                amounts[name] = max(0, offered - sum(pod.requests.get(other, 0) for pod in pods))
        return amounts

    async def measure(self) -> None:
        allocator, pods = self._allocator, self._pod_cgroups()
        pools = self._policy.layout(allocator.state).requests.values()
        requests = {uid: milli for members in pools for uid, milli in members.items()}
        now = allocator.clock()
        readings = await asyncio.to_thread(self._meter.read, pods, requests, now)
        unread = pods and not readings.memory_bytes
        self.problem = "no pod's cgroup can be read; check --cgroup-root" if unread else None
        memory = dict(readings.memory_bytes)
        for uid, known in self._pods.known.items():
            if known.reclaimed and uid in memory:  # the rest of what it uses is borrowed
                memory[uid] = min(memory[uid], known.requested["memory"])
        readings = readings._replace(memory_bytes=memory)
        self._lender.observe(allocator.state, self._memory_requests(), readings, now)
        if (latest := (self.cpus(), self.offer())) != self._announced:
            self._announced = latest
            for notify in self.on_change:
                notify()

    async def protect(self, evictor: Evictor) -> None:
        """Evict one reclaimed pod, if memory is short or more is borrowed than is on offer."""
        borrowers = [
            Borrower(
                *(uid, known.borrowed, known.pod.priority, known.pod.created),
                leaving=evictor.is_leaving(known.pod),
                evictable=evictor.may_evict(uid),
            )
            for uid, known in self._pods.known.items()
            if known.reclaimed and not known.pod.finished
        ]
        over = self._rule.judge(borrowers, self.offer(known=True), self._allocator.clock())
        if not borrowers:
            return
        if short := await asyncio.to_thread(self._short, borrowers, self._pod_cgroups()):
            await evictor.evict_one(short, _URGENT_GRACE_SECONDS)
        elif over:
            await evictor.evict_one(over, self._settings.grace_seconds)

    def _short(self, borrowers: list[Borrower], pods: Mapping[str, str]) -> Eviction | None:
        cgroups, running = self._cgroups, [each.uid for each in borrowers if each.uid in pods]
        for node, memory in self._meter.memories(self._policy.topology.numa_nodes).items():
            if memory.missing_bytes:
                if node is None:
                    held = {uid: cgroups.working_set_bytes(pods[uid]) or 0 for uid in running}
                else:
                    held = {uid: cgroups.bytes_on_node(pods[uid], node) for uid in running}
                if eviction := relieve_memory(node, memory, borrowers, held):
                    return eviction
        return None

    def _memory_requests(self) -> dict[str, int]:
        """A pod counts from when it is bound, so that room is made while its images are pulled."""
        requests = dict.fromkeys(self._allocator.state.pods, 0)
        for uid, known in self._pods.known.items():
            if not known.pod.finished:
                requests[uid] = known.requested["memory"]
        return requests
