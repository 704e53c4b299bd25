"""Measuring CPU pressure, and evicting the pods that the rules in `cpus.pressure` name."""

import asyncio
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from moorage.agent.allocator import Allocator
from moorage.agent.cgroups import Cgroups, count_active
from moorage.agent.pods import Pods
from moorage.cpus.dynamic import in_shared_pool
from moorage.cpus.pools import RECLAIM
from moorage.cpus.pressure import LoadRule, PoolLoad, ReclaimedPod, SuppressionRule
from moorage.cpus.request import RECLAIMED_MILLICPU, QosLevel
from moorage.kube.client import Client
from moorage.kube.errors import KubeError
from moorage.objects.paths import path_of
from moorage.objects.pod import Pod

log = logging.getLogger(__name__)

# As the kernel does for its one-minute load average.
LOAD_SAMPLE_SECONDS = 5.0
_LOAD_WINDOW_SECONDS = 60.0
SUPPRESSION_PERIOD_SECONDS = 5.0
# From here up kubelet calls a pod critical, and never evicts it.
_CRITICAL_PRIORITY = 2_000_000_000


class LoadMeter:
    """A load average for each pod, which Linux does not keep."""

    def __init__(self, cgroups: Cgroups, procfs: Path) -> None:
        self.loads: Mapping[str, float] = {}
        self._cgroups = cgroups
        self._procfs = procfs

    def sample(self, uids: list[str], elapsed_seconds: float) -> None:
        kept = math.exp(-elapsed_seconds / _LOAD_WINDOW_SECONDS)
        active = {
            uid: count_active(self._procfs, self._cgroups.threads_of_pod(uid)) for uid in uids
        }
        self.loads = {
            uid: kept * self.loads.get(uid, 0.0) + (1 - kept) * count
            for uid, count in active.items()
        }


class Evictor:
    def __init__(
        self, allocator: Allocator, pods: Pods, client: Client, meter: LoadMeter, grace_seconds: int
    ) -> None:
        self.overloaded_pools: list[str] = []
        self.evictions = Counter[str]()
        """By rule."""
        self.on_change: list[Callable[[], object]] = []
        self._allocator = allocator
        self._pods = pods
        self._client = client
        self._meter = meter
        self._grace_seconds = grace_seconds

    async def measure(self, elapsed_seconds: float) -> None:
        uids = list({e.pod_uid for e in self._allocator.state if e.qos_level is QosLevel.SHARED})
        # Thousands of threads take long enough to read that the runtime would be kept waiting.
        await asyncio.to_thread(self._meter.sample, uids, elapsed_seconds)

    async def judge_load(self, rule: LoadRule) -> None:
        state = self._allocator.state
        pools = self._allocator.policy.pools(state)
        loads: dict[str, dict[str, float]] = defaultdict(dict)
        for entry in filter(in_shared_pool, state):
            pod = self._pods.by_uid.get(entry.pod_uid)
            if entry.pool in pools and not (pod and pod.terminating):
                loads[entry.pool][entry.pod_uid] = self._meter.loads.get(entry.pod_uid, 0.0)
        samples = {name: PoolLoad(pools[name].bit_count(), each) for name, each in loads.items()}
        verdict = rule.sample(samples, self._evictable(), self._allocator.clock())
        self.overloaded_pools = verdict.overloaded_pools
        for notify in self.on_change:
            notify()
        await self._evict("load", verdict.evictions)

    async def judge_suppression(self, rule: SuppressionRule) -> None:
        state = self._allocator.state
        reclaimed = {entry.pod_uid for entry in state if entry.qos_level is QosLevel.RECLAIMED}
        pods = [
            ReclaimedPod(uid, _reclaimed_milli(pod), pod.priority, pod.annotations)
            for uid, pod in self._evictable().items()
            if uid in reclaimed
        ]
        size = self._allocator.policy.pools(state)[RECLAIM].bit_count()
        await self._evict("suppression", rule.judge(pods, size, self._allocator.clock()))

    def _evictable(self) -> dict[str, Pod]:
        """Evicting a static pod only removes its mirror, and a DaemonSet's pod comes right back."""
        return {
            uid: pod
            for uid, pod in self._pods.by_uid.items()
            if uid == pod.uid
            and not (pod.terminating or pod.finished or pod.priority >= _CRITICAL_PRIORITY)
            and not (pod.controller and pod.controller.kind == "DaemonSet")
        }

    async def _evict(self, rule: str, reasons: Mapping[str, str]) -> None:
        for uid, reason in reasons.items():
            if (pod := self._pods.by_uid.get(uid)) is None:
                continue
            options: dict[str, object] = {"preconditions": {"uid": uid}}
            if self._grace_seconds >= 0:
                options["gracePeriodSeconds"] = self._grace_seconds
            eviction = {
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": {"name": pod.name, "namespace": pod.namespace},
                "deleteOptions": options,
            }
            try:
                path = path_of(Pod, pod.namespace, pod.name, "eviction")
                await self._client.request("POST", path, eviction)
            except KubeError as error:
                log.warning("cannot evict %s: %s", pod.key, error)
            else:
                self.evictions[rule] += 1
                log.warning("evicted %s: %s", pod.key, reason)


def _reclaimed_milli(pod: Pod) -> int:
    return pod.requests.get(RECLAIMED_MILLICPU) or pod.requests.get("cpu", 0)
