"""Following a running scheduler from outside: its metrics, and how soon it binds new pods."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from moorage.kube.client import Client, Manifest
from moorage.kube.informer import Informer
from moorage.objects.errors import MoorageError
from moorage.objects.pod import Pod
from moorage.sandbox.processes import Process

PATIENCE_SECONDS = 900


class Observer:
    def __init__(self, client: Client, scheduler: Process, url: str, namespace: str) -> None:
        self.client, self.scheduler, self.url = client, scheduler, url
        self.waits: list[float] = []
        """For each pod that it created, the seconds from asking for it to seeing it bound."""
        self.unbound: dict[str, float] = {}
        self.flow = Informer(client, Pod, self._seen, namespace=namespace)

    def _seen(self, seen: Pod) -> None:
        if seen.spec.node_name and (asked := self.unbound.pop(seen.name, None)):
            self.waits.append(time.monotonic() - asked)

    async def create(self, pod: Manifest) -> None:
        self.unbound[pod["metadata"]["name"]] = time.monotonic()
        await self.client.create(Pod, pod)

    async def delete(self, namespace: str, name: str) -> None:
        await self.client.delete(Pod, name, namespace, grace_seconds=0)

    async def metric(self, name: str, **labels: str) -> float:
        async with aiohttp.request("GET", f"{self.url}/metrics") as answer:
            families = text_string_to_metric_families(await answer.text())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    async def until(self, what: str, check: Callable[[], Awaitable[bool]]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            self.scheduler.check()
            try:
                if await check():
                    return
            except aiohttp.ClientConnectionError:
                pass  # it is not listening yet
            await asyncio.sleep(0.3)
        raise MoorageError(f"waited {PATIENCE_SECONDS} s until {what}")
