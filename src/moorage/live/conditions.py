"""Writing the status of pods that are still pending."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from moorage.engine.actions import SetCondition
from moorage.kube.client import Client, Patch
from moorage.kube.errors import Conflict, KubeError, NotFound, may_pass
from moorage.kube.lease import NotLeader
from moorage.kube.pacing import Backoff
from moorage.kube.times import second_time
from moorage.lifetime import Lifetime
from moorage.live.faults import Faults
from moorage.objects.errors import sendable
from moorage.objects.paths import path_of
from moorage.objects.pod import Pod

log = logging.getLogger(__name__)

WRITERS = 4
_CONFLICT_TRIES = 5


def unscheduled(pod: Pod, reason: str, message: str) -> dict[str, Any]:
    """A false PodScheduled condition, to be merged into the one that `pod` has."""
    condition: dict[str, Any] = {
        "type": "PodScheduled",
        "status": "False",
        "reason": reason,
        "message": sendable(message),
        "observedGeneration": pod.metadata.generation,
    }
    if (old := pod.condition("PodScheduled")) is None or old.status != "False":
        condition["lastTransitionTime"] = second_time(time.time())
    return condition


async def patch_status(client: Client, pod: Pod, status: dict[str, Any], **guards: str) -> None:
    """`guards` are fields of the metadata that must have these values."""
    path = path_of(Pod, pod.namespace, pod.name, "status")
    patch = {"metadata": guards, "status": status}
    await client.request("PATCH", path, patch, content_type=Patch.STRATEGIC.value)


async def patch_pending(
    client: Client, pod: Pod, status_for: Callable[[Pod], dict[str, Any]]
) -> None:
    """Patch the status unless the pod is gone or bound: the server would not object to that."""
    uid = pod.uid
    for tries_left in range(_CONFLICT_TRIES - 1, -1, -1):
        try:
            version = pod.metadata.resource_version
            await patch_status(client, pod, status_for(pod), resourceVersion=version)
            return
        except NotFound:
            return
        except Conflict:
            if not tries_left:
                raise
        try:
            pod = await client.get(Pod, pod.name, pod.namespace)
        except NotFound:
            return
        if pod.uid != uid or pod.spec.node_name:
            return


class ConditionWriter:
    """Writes each pod's latest condition, one write at a time for a pod, until it gets through."""

    def __init__(self, client: Client, faults: Faults) -> None:
        self._faults = faults
        self._client = client
        self._wanted: dict[str, SetCondition | None] = {}
        """By UID, for the pods that are queued or being written."""
        self._queue: asyncio.Queue[str] = asyncio.Queue()

    def __len__(self) -> int:
        return len(self._wanted)

    def start(self, lifetime: Lifetime) -> None:
        for _ in range(WRITERS):
            lifetime.spawn("condition writer", self._write_all())

    def set(self, action: SetCondition) -> None:
        uid = action.pod.uid
        if uid not in self._wanted:
            self._queue.put_nowait(uid)
        self._wanted[uid] = action

    def withdraw(self, uid: str) -> None:
        if uid in self._wanted:
            self._wanted[uid] = None

    async def _write_all(self) -> None:
        backoff = Backoff(0.2, 10.0)
        while True:
            uid = await self._queue.get()
            action = self._wanted[uid]
            done = action is None or await self._write(action)
            if done:
                backoff.reset()
            else:
                await backoff.sleep()
            if done and self._wanted[uid] is action:
                del self._wanted[uid]
            else:
                self._queue.put_nowait(uid)

    async def _write(self, action: SetCondition) -> bool:
        def status_for(pod: Pod) -> dict[str, Any]:
            return {
                "conditions": [unscheduled(pod, action.reason, action.message)],
                "nominatedNodeName": action.nominated_node or None,
            }

        try:
            await patch_pending(self._client, action.pod, status_for)
        except KubeError as error:
            if may_pass(error) or isinstance(error, Conflict):
                return False
            log.warning("cannot set the condition of pod %s: %s", action.pod.key, error)
        except NotLeader:
            raise
        except Exception as error:
            self._faults.failed(action.pod, error)
        return True
