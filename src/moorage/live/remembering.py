"""Keeps the engine's memory of the past in the cluster.

What is stored is totals as of one moment, never increments, so nothing can count twice. Whoever
starts next adds what the pods that it finds have used since then. A standby reads it once, and
from then on counts for itself.
"""

import asyncio
import logging
import math
import time
from functools import partial

from moorage.kube.client import Client
from moorage.kube.errors import Forbidden, KubeError, NotFound
from moorage.lifetime import Lifetime
from moorage.live.driver import Driver
from moorage.objects.kinds import ConfigMap
from moorage.queues.memory import USAGE_MAP, Memory, TooNew, decode, encode

log = logging.getLogger(__name__)

# A pod that is deleted while no scheduler runs counts up to the last write, so this is how much of
# its use a crash can lose.
_USAGE_SECONDS = 3.0
_RUN_TIMES_SECONDS = 30.0
_BYTES_PER_SECOND = 40_000
_TIMEOUT_SECONDS = 4.0
_LONGEST_PAUSE_SECONDS = 60.0


async def read_memory(client: Client, namespace: str, scheduler: str) -> Memory | None:
    """None if nothing usable is stored."""
    try:
        return decode((await client.get(ConfigMap, USAGE_MAP, namespace)).data[f"{scheduler}.json"])
    except (NotFound, KeyError):
        return None
    except ValueError as error:
        log.warning("ignoring the ConfigMap %s/%s: %s", namespace, USAGE_MAP, error)
        return None


async def write_memory(client: Client, namespace: str, scheduler: str, memory: Memory) -> int:
    """Each scheduler has its own key, so that several can share a namespace. Returns the size."""
    metadata, text = {"name": USAGE_MAP, "namespace": namespace}, encode(memory)
    manifest = {"metadata": metadata, "data": {f"{scheduler}.json": text}}
    await client.apply(ConfigMap, manifest, f"moorage-{scheduler}"[:128])
    return len(text)


class Remembering:
    def __init__(self, driver: Driver, namespace: str, scheduler: str, optional: bool) -> None:
        """If it is `optional`, a role with no right to the ConfigMap is taken at its word."""
        self._optional, self._off = optional, False
        self._driver, self._view = driver, driver.engine.view
        self._where = namespace, scheduler
        self._loaded = False
        self._written = self._view.memory_version
        self._written_at = -math.inf
        self._problem = ""

    async def load(self, client: Client) -> None:
        """Call before the pods are listed. If it fails, the leader keeps trying."""
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                memory = await read_memory(client, *self._where)
        except (KubeError, TooNew, TimeoutError) as error:
            self._off = self._optional and isinstance(error, Forbidden)
            if self._off:
                log.info("storing no run times or past use: we may not read ConfigMaps")
            else:
                self._complain(error)
            return
        if memory is not None:
            await self._driver.ask(partial(self._driver.engine.remember, memory))
        self._loaded = True

    def start(self, lifetime: Lifetime, writer: Client) -> None:
        """For the leader alone."""

        async def last_write() -> None:
            if self._loaded and self._is_due(0.0):
                await self._write(writer)

        lifetime.defer("the last of the stored usage", last_write)
        lifetime.spawn("stored usage", self._keep(writer))

    async def _keep(self, writer: Client) -> None:
        pause = _USAGE_SECONDS
        while not self._off:
            await asyncio.sleep(pause)
            if not self._loaded:  # or we would overwrite what we could not read
                await self.load(writer)
            size = None
            if self._loaded:
                size = await self._write(writer) if self._is_due(_RUN_TIMES_SECONDS) else 0
            if size is None:
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                pause = max(_USAGE_SECONDS, size / _BYTES_PER_SECOND)

    def _is_due(self, run_times_every: float) -> bool:
        view = self._view
        run_times, usage = view.memory_version
        if usage != self._written[1] or (view.tree is not None and view.tree.usage.accrues):
            return True
        rested = time.monotonic() >= self._written_at + run_times_every
        return rested and run_times != self._written[0]

    async def _write(self, writer: Client) -> int | None:
        """The size in bytes, or None if it failed."""
        view = self._view
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                version, memory = await self._driver.ask(
                    lambda: (view.memory_version, view.memory())
                )
                size = await write_memory(writer, *self._where, memory)
        except (KubeError, TimeoutError) as error:
            self._complain(error)
            return None
        self._written, self._written_at, self._problem = version, time.monotonic(), ""
        return size

    def _complain(self, error: Exception) -> None:
        if (problem := type(error).__name__) != self._problem:
            log.warning(
                "past use and run times will not outlast a restart, since we cannot use the "
                "ConfigMap %s/%s, which takes get, create and patch: %s",
                self._where[0],
                USAGE_MAP,
                str(error) or "it timed out",
            )
        self._problem = problem
