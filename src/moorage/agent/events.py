"""Telling people what happened to a pod: in the log, and in an Event on the pod."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any, Protocol

from moorage.agent.pods import Pods
from moorage.kube.client import Client
from moorage.kube.pacing import RateLimit
from moorage.kube.times import second_time
from moorage.objects.meta import Object

log = logging.getLogger(__name__)

_QUIET_SECONDS = 600.0
_MAX_REMEMBERED = 1024
_MAX_WAITING = 256
_MAX_MESSAGE_LENGTH = 1000


class Named(Protocol):
    """A pod, as the runtime or the API server has it."""

    @property
    def uid(self) -> str: ...
    @property
    def namespace(self) -> str: ...
    @property
    def name(self) -> str: ...


class _Event(Object, frozen=True):
    API_VERSION = "v1"
    KIND = "Event"
    PLURAL = "events"


class Events:
    """Says the same thing of the same pod once in ten minutes. Only logs, unless `send` runs."""

    def __init__(self, pods: Pods) -> None:
        self._pods = pods
        self._quiet_until: dict[tuple[str, str, str], float] = {}
        self._waiting = asyncio.Queue[dict[str, Any]](_MAX_WAITING)

    def warn(self, pod: Named, reason: str, message: str, error: Exception | None = None) -> None:
        message = message[:_MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()
        key, now = (pod.uid, reason, message), time.monotonic()
        if now < self._quiet_until.get(key, now):
            return
        if len(self._quiet_until) >= _MAX_REMEMBERED:
            del self._quiet_until[next(iter(self._quiet_until))]
        self._quiet_until[key] = now + _QUIET_SECONDS
        level = logging.ERROR if error else logging.WARNING
        log.log(level, "pod %s/%s: %s", pod.namespace, pod.name, message, exc_info=error)
        uid = self._pods.by_uid.get(pod.uid, pod).uid
        about = {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name}
        stamp = second_time(time.time())
        event = {
            "metadata": {"namespace": pod.namespace, "generateName": f"{pod.name[:40]}x."},
            "involvedObject": about | {"uid": uid},
            "type": "Warning",
            "reason": reason,
            "message": message,
            "firstTimestamp": stamp,
            "lastTimestamp": stamp,
            "count": 1,
        }
        with contextlib.suppress(asyncio.QueueFull):
            self._waiting.put_nowait(event)

    @contextlib.contextmanager
    def guard(self, pod: Named) -> Iterator[None]:
        """Whatever goes wrong with one pod, the agent goes on with the others."""
        try:
            yield
        except Exception as error:
            self.failed(pod, error)

    def failed(self, pod: Named, error: Exception) -> None:
        self.warn(pod, "AgentError", f"the node agent cannot handle it: {error!r}", error)

    async def send(self, client: Client, node: str) -> None:
        source, limit, problem = {"component": "moorage-agent", "host": node}, RateLimit(2, 25), ""
        while True:
            event = await self._waiting.get()
            await limit.wait()
            try:
                await client.create(_Event, event | {"source": source})
            except Exception as error:
                if str(error) != problem:
                    log.warning("cannot write an Event: %s", error)
                problem = str(error)
