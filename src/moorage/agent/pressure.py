"""Applying the rules in `cpus.pressure` to this node."""

import asyncio
from collections.abc import Callable, Mapping

from moorage.agent.allocator import Allocator
from moorage.agent.eviction import Evictor
from moorage.agent.meters import LoadMeter
from moorage.agent.pods import Pods
from moorage.cpus.batch import Eviction
from moorage.cpus.pools import RECLAIM
from moorage.cpus.pressure import LoadRule, PoolLoad, ReclaimedPod, SuppressionRule
from moorage.cpus.qos import QosLevel

# As the kernel does for its one-minute load average.
LOAD_SAMPLE_SECONDS = 5.0
SUPPRESSION_PERIOD_SECONDS = 5.0


class CpuPressure:
    def __init__(
        self,
        allocator: Allocator,
        pods: Pods,
        evictor: Evictor,
        meter: LoadMeter,
        pod_cgroups: Callable[[], Mapping[str, str]],
        grace_seconds: int,
    ) -> None:
        self.overloaded_pools: list[str] = []
        self.on_change: list[Callable[[], object]] = []
        self._allocator = allocator
        self._pods = pods
        self._evictor = evictor
        self._meter = meter
        self._pod_cgroups = pod_cgroups
        self._grace_seconds = grace_seconds

    async def measure(self, elapsed_seconds: float) -> None:
        shared = {e.pod_uid for e in self._allocator.state if e.qos_level is QosLevel.SHARED}
        pods = {uid: cgroup for uid, cgroup in self._pod_cgroups().items() if uid in shared}
        await asyncio.to_thread(self._meter.sample, pods, elapsed_seconds)

    async def judge_load(self, rule: LoadRule) -> None:
        allocator, loads = self._allocator, self._meter.loads
        sizes = {name: cpus.bit_count() for name, cpus in allocator.pools().items()}
        leaving = {uid for uid, pod in self._pods.by_uid.items() if self._evictor.is_leaving(pod)}
        samples = {
            str(pool): PoolLoad(size, {u: loads.get(u, 0.0) for u in members if u not in leaving})
            for pool, members in allocator.policy.requests_by_pool(allocator.state).items()
            if (size := sizes.get(str(pool))) and pool.name not in rule.settings.skipped_pools
        }
        evictable = set(filter(self._evictor.may_evict, loads))
        verdict = rule.sample(samples, evictable, allocator.clock())
        self.overloaded_pools = verdict.overloaded_pools
        for notify in self.on_change:
            notify()
        await self._evict("load", verdict.evictions)

    async def judge_suppression(self, rule: SuppressionRule) -> None:
        pods = [
            ReclaimedPod(
                uid,
                known.borrowed["cpu"] or known.requested["cpu"],
                known.pod.priority,
                known.qos.suppression_tolerance,
            )
            for uid, known in self._pods.known.items()
            if known.reclaimed
            and uid in self._allocator.state.pods
            and self._evictor.may_evict(uid)
        ]
        size = self._allocator.pools()[RECLAIM].bit_count()
        await self._evict("suppression", rule.judge(pods, size, self._allocator.clock()))

    async def _evict(self, rule: str, reasons: Mapping[str, str]) -> None:
        for uid, reason in reasons.items():
            await self._evictor.evict_one(Eviction(rule, reason, [uid]), self._grace_seconds)
