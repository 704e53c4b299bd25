"""Binding a pod, with an outcome that is certain.

Every Binding names the pod's UID and resourceVersion. A request that timed out can therefore still
land only while the pod is unchanged: seeing another version, or making one, settles the doubt.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

from moorage.kube.client import Client, Patch
from moorage.kube.errors import (
    Conflict,
    KubeError,
    NotFound,
    Unreadable,
    may_have_applied,
    may_pass,
)
from moorage.kube.pacing import Backoff
from moorage.kube.times import second_time
from moorage.live.conditions import unscheduled
from moorage.objects.errors import MoorageError
from moorage.objects.pod import Pod

log = logging.getLogger(__name__)

# Enough for 3,000 pods/s at 10 ms each. Every further one costs both ends a TLS handshake.
CONCURRENT_BINDS = 32
_TRIES = 4


class NotBound(MoorageError):
    """The pod is not on that node, and no request of ours can still put it there."""


class Binder:
    def __init__(self, client: Client) -> None:
        self.doubts = 0
        """How many requests have ended without a clear outcome."""
        self._client = client
        self._turn = asyncio.Semaphore(CONCURRENT_BINDS)
        self._unsettled: dict[str, Pod] = {}

    async def bind(
        self, pod: Pod, node: str, annotations: Mapping[str, str], check: Callable[[], None]
    ) -> None:
        """Return once the pod is on `node`, or raise `NotBound`. Lasts as long as any doubt.

        `check` is called before each request leaves, and raises `NotSent` to call the bind off.
        """
        backoff = Backoff(0.2, 10.0)
        tries = 0
        while True:
            tries += 1
            try:
                return await self._post(pod, node, annotations, check)
            except KubeError as error:
                failure = error
            give_up = tries >= _TRIES or not (isinstance(failure, Conflict) or may_pass(failure))
            if give_up and pod.uid not in self._unsettled:
                raise NotBound(str(failure))
            if tries > 1:
                await backoff.sleep()
            now = await self._settle(pod, str(failure) if give_up else "")
            if now is not None and now.spec.node_name == node:
                return None
            if now is None or give_up or not _may_be_bound(now, judged_as=pod):
                raise NotBound(str(failure))
            pod = now

    async def node_of(self, pod: Pod) -> str:
        now = await self._settle(pod, "")
        return now.spec.node_name if now is not None else ""

    async def void_unsettled(self) -> None:
        """After `bind` calls were cancelled, make sure that none of their requests lands later."""
        why = "the scheduler stopped before the binding was confirmed"
        voids = [self._settle(pod, why) for pod in self._unsettled.values()]
        await asyncio.gather(*voids, return_exceptions=True)

    @property
    def settled(self) -> bool:
        return not self._unsettled

    async def _post(
        self, pod: Pod, node: str, annotations: Mapping[str, str], check: Callable[[], None]
    ) -> None:
        meta = pod.metadata
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {
                "name": meta.name,
                "namespace": meta.namespace,
                "uid": meta.uid,
                "resourceVersion": meta.resource_version,
                "annotations": dict(annotations),
            },
            "target": {"kind": "Node", "name": node},
        }
        path = f"/api/v1/namespaces/{meta.namespace}/pods/{meta.name}/binding"
        async with self._turn:
            in_doubt = meta.uid in self._unsettled
            self._unsettled[meta.uid] = pod
            try:
                await self._client.request("POST", path, binding, check=check)
            except KubeError as error:
                if may_have_applied(error):
                    self.doubts += 1
                # Storage faults give a 409 too, so only reading the pod explains one.
                elif not in_doubt and not isinstance(error, Conflict):
                    self._unsettled.pop(meta.uid, None)
                raise
            self._unsettled.pop(meta.uid, None)

    async def _settle(self, pod: Pod, void_because: str) -> Pod | None:
        """The pod as it is now. Given a reason, first change it if a request could still land."""
        backoff = Backoff(0.2, 10.0)
        while True:
            try:
                now = await self._read(pod)
                if now is None or now.metadata.resource_version != pod.metadata.resource_version:
                    self._unsettled.pop(pod.uid, None)
                if not void_because or pod.uid not in self._unsettled:
                    return now
                await self._touch(pod, void_because)
            except KubeError as error:
                log.warning("cannot tell yet whether pod %s is bound: %s", pod.key, error)
                await backoff.sleep()

    async def _read(self, pod: Pod) -> Pod | None:
        try:
            async with self._turn:
                now = await self._client.get(Pod, pod.name, pod.namespace)
        except NotFound:
            return None
        except Unreadable as error:
            now = error.remains
            if not now.spec.node_name:  # it has changed, so no request of ours can land
                return None
        return now if now.uid == pod.uid else None

    async def _touch(self, pod: Pod, message: str) -> None:
        condition = unscheduled(pod, "SchedulerError", message)
        condition["lastProbeTime"] = second_time(time.time())  # or the patch might change nothing
        patch = {
            "metadata": {"resourceVersion": pod.metadata.resource_version},
            "status": {"conditions": [condition]},
        }
        try:
            async with self._turn:
                after = await self._client.patch(
                    Pod, pod.name, pod.namespace, patch, subresource="status", how=Patch.STRATEGIC
                )
        except (Conflict, NotFound):
            return
        if after["metadata"]["resourceVersion"] == pod.metadata.resource_version:
            await asyncio.sleep(1)


def _may_be_bound(pod: Pod, *, judged_as: Pod) -> bool:
    waiting = not (pod.spec.node_name or pod.terminating or pod.spec.scheduling_gates)
    return waiting and pod.requests == judged_as.requests
