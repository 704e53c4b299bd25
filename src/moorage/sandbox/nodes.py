"""Pretend nodes, and the part of a kubelet's work that a scheduler can see."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from datetime import UTC, datetime

from moorage.kube.client import Client, Manifest, Patch
from moorage.kube.errors import Conflict, Invalid, KubeError, NotFound
from moorage.kube.informer import Informer
from moorage.lifetime import Lifetime
from moorage.objects.node import HOSTNAME
from moorage.objects.pod import Pod

log = logging.getLogger("moorage.sandbox")

GPU = "nvidia.com/gpu"
RACK = "moorage.dev/rack"
NODES_PER_RACK = 4
RUN_SECONDS = "moorage.dev/sandbox-run-seconds"
STOP_SECONDS = "moorage.dev/sandbox-stop-seconds"
_WRITERS = 8
_RETRY_SECONDS = 1.0


def pretend_node(
    name: str, allocatable: Mapping[str, str], labels: Mapping[str, str] = {}
) -> Manifest:
    resources = {"pods": "110", **allocatable}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {HOSTNAME: name, **labels}},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{"type": "Ready", "status": "True", "reason": "Pretend"}],
        },
    }


class PretendKubelet:
    """Moves every bound pod along: to Running at once, and later to its end. Nothing is run."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._pods = Informer(client, Pod, self._changed, self._forget, fields="spec.nodeName!=")
        self._due: asyncio.Queue[str] = asyncio.Queue()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        # The server's times are whole seconds, which is too coarse for short runs.
        self._running_since: dict[str, float] = {}
        self._stopping_since: dict[str, float] = {}

    async def start(self, lifetime: Lifetime) -> None:
        lifetime.defer("pretend kubelet's timers", self._cancel_timers)
        for _ in range(_WRITERS):
            lifetime.spawn("pretend kubelet", self._work())
        await self._pods.start(lifetime).synced.wait()

    def _changed(self, pod: Pod) -> None:
        self._look_again(pod, self._next_change(pod) - time.monotonic())

    def _forget(self, pod: Pod) -> None:
        self._look_again(pod, math.inf)
        self._running_since.pop(pod.uid, None)
        self._stopping_since.pop(pod.uid, None)

    def _look_again(self, pod: Pod, seconds: float) -> None:
        if timer := self._timers.pop(pod.key, None):
            timer.cancel()
        if seconds < math.inf:
            loop = asyncio.get_running_loop()
            self._timers[pod.key] = loop.call_later(max(seconds, 0), self._due.put_nowait, pod.key)

    def _cancel_timers(self) -> None:
        for timer in self._timers.values():
            timer.cancel()

    def _next_change(self, pod: Pod) -> float:
        """On the monotonic clock."""
        now = time.monotonic()
        if pod.terminating:
            stop = min(_seconds(pod, STOP_SECONDS, 0), pod.spec.termination_grace_period_seconds)
            return self._stopping_since.setdefault(pod.uid, now) + stop
        if pod.finished:
            return math.inf
        if pod.status.phase != "Running":
            return -math.inf
        run = min(_seconds(pod, RUN_SECONDS, math.inf), _deadline_seconds(pod))
        return self._running_since.setdefault(pod.uid, now) + run

    async def _work(self) -> None:
        while True:
            key = await self._due.get()
            pod = self._pods.objects.get(key)
            if pod is None:
                continue
            if self._next_change(pod) > time.monotonic():
                self._changed(pod)
                continue
            try:
                await self._advance(pod)
            except (NotFound, Conflict, Invalid):
                pass  # our view was behind; the watch brings what changed
            except KubeError as error:
                log.warning("cannot update pod %s: %s", pod.key, error)
                self._look_again(pod, _RETRY_SECONDS)

    async def _advance(self, pod: Pod) -> None:
        # A Job with a failure policy holds on to a deleted pod until that has ended.
        if pod.terminating and (pod.finished or "batch.kubernetes.io/job-name" not in pod.labels):
            await self._client.delete(Pod, pod.name, pod.namespace, uid=pod.uid, grace_seconds=0)
            return
        now = datetime.now(UTC).replace(microsecond=0)
        if pod.terminating:
            status = _status(pod, "Failed", _ended(143, now))
        elif pod.status.phase != "Running":
            status = _status(pod, "Running", {"running": {"startedAt": now}}) | {"startTime": now}
        elif _seconds(pod, RUN_SECONDS, math.inf) <= _deadline_seconds(pod):
            status = _status(pod, "Succeeded", _ended(0, now))
        else:
            status = _status(pod, "Failed", _ended(137, now)) | {"reason": "DeadlineExceeded"}
        patch = {"metadata": {"resourceVersion": pod.metadata.resource_version}, "status": status}
        await self._client.patch(
            Pod, pod.name, pod.namespace, patch, subresource="status", how=Patch.STRATEGIC
        )


def _status(pod: Pod, phase: str, state: Manifest) -> Manifest:
    ready = phase == "Running"
    conditions = [{"type": type_, "status": str(ready)} for type_ in ("ContainersReady", "Ready")]
    containers = [{"name": c.name, "ready": ready, "state": state} for c in pod.spec.containers]
    return {"phase": phase, "conditions": conditions, "containerStatuses": containers}


def _ended(exit_code: int, now: datetime) -> Manifest:
    return {"terminated": {"exitCode": exit_code, "finishedAt": now}}


def _deadline_seconds(pod: Pod) -> float:
    return pod.spec.active_deadline_seconds or math.inf


def _seconds(pod: Pod, annotation: str, default: float) -> float:
    text = pod.annotations.get(annotation)
    if text is None:
        return default
    try:
        if (seconds := float(text)) >= 0:
            return seconds
    except ValueError:
        pass
    log.warning("pod %s: ignoring %s: %r is not a number of seconds", pod.key, annotation, text)
    return default
