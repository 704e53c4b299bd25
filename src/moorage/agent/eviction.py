"""Evicting a pod through the Eviction API, so that disruption budgets hold."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Collection

from moorage.agent.events import Events
from moorage.agent.pods import Pods
from moorage.cpus.batch import Eviction
from moorage.kube.client import Client
from moorage.kube.errors import KubeError, NotFound
from moorage.objects.paths import path_of
from moorage.objects.pod import Pod

# From here up kubelet calls a pod critical, and never evicts it.
_CRITICAL_PRIORITY = 2_000_000_000
# The client would obey Retry-After for minutes, while another candidate could go.
ANSWER_SECONDS = 2.5
_PASS_OVER_SECONDS = 300.0


class Evictor:
    def __init__(
        self,
        pods: Pods,
        client: Client,
        events: Events,
        clock: Callable[[], float],
        dry_run_rules: Collection[str],
    ) -> None:
        self.evictions = Counter[str]()
        """By rule."""
        self._pods = pods
        self._client = client
        self._events = events
        self._clock = clock
        self._dry_run_rules = dry_run_rules
        self._evicted: set[str] = set()
        self._refused_at: dict[str, float] = {}

    def may_evict(self, uid: str) -> bool:
        """Evicting a static pod only removes its mirror, and a DaemonSet's pod comes right back."""
        pod = self._pods.by_uid.get(uid)
        return (
            pod is not None
            and uid == pod.uid
            and not (self.is_leaving(pod) or pod.finished or pod.priority >= _CRITICAL_PRIORITY)
            and not (pod.controller and pod.controller.kind == "DaemonSet")
        )

    def is_leaving(self, pod: Pod) -> bool:
        """Also before the watch has shown it."""
        return pod.terminating or pod.uid in self._evicted

    async def evict_one(self, eviction: Eviction, grace_seconds: int) -> None:
        """Asks for one candidate. A workload that was refused goes last for a while.

        A negative `grace_seconds` leaves the pod's own, which is never lengthened.
        """
        now, by_uid = self._clock(), self._pods.by_uid
        self._evicted.intersection_update(by_uid)
        self._refused_at = {
            k: t for k, t in self._refused_at.items() if now - t < _PASS_OVER_SECONDS
        }
        pods = [by_uid[uid] for uid in eviction.candidates if self.may_evict(uid)]
        pod = min(pods, key=lambda p: self._refused_at.get(_workload(p), -math.inf), default=None)
        if pod is None:
            return
        if eviction.rule in self._dry_run_rules:
            self._events.warn(pod, "WouldEvict", f"would be evicted: {eviction.reason}")
            return
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._request(pod, grace_seconds)
        except NotFound:
            self._evicted.add(pod.uid)
        except (KubeError, TimeoutError) as error:
            self._refused_at[_workload(pod)] = now
            why = str(error) or "not accepted in time"
            self._events.warn(pod, "EvictionRefused", f"not evicted ({why}): {eviction.reason}")
        else:
            self._evicted.add(pod.uid)
            self.evictions[eviction.rule] += 1
            self._events.warn(pod, "Evicted", f"evicted: {eviction.reason}")

    async def _request(self, pod: Pod, grace_seconds: int) -> None:
        options: dict[str, object] = {"preconditions": {"uid": pod.uid}}
        if 0 <= grace_seconds < pod.spec.termination_grace_period_seconds:
            options["gracePeriodSeconds"] = grace_seconds
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": options,
        }
        path = path_of(Pod, pod.namespace, pod.name, "eviction")
        await self._client.request("POST", path, eviction)


def _workload(pod: Pod) -> str:
    """Pods of one controller usually share a budget."""
    return f"{pod.namespace}/{pod.controller.uid}" if pod.controller else pod.uid
