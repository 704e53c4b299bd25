"""Leader election on a thread of its own.

A plugin that overruns, or a very large list, can hold the main loop for seconds. That should not
cost the cluster its leader. A main loop that stays stuck does give up the Lease.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from moorage.framework.settings import LeaderElection
from moorage.kube.client import Client, connect
from moorage.kube.credentials import Credentials
from moorage.kube.lease import Election, NotLeader, Timing
from moorage.lifetime import Lifetime
from moorage.objects.duration import parse_duration

T = TypeVar("T")
log = logging.getLogger(__name__)

STUCK_SECONDS = 30.0


class Leadership:
    election: Election
    client: Client

    def __init__(self, may_release: Callable[[], bool]) -> None:
        self._may_release = may_release
        self._loop = asyncio.new_event_loop()
        self._own_lifetime = Lifetime()
        self._pulse = time.monotonic()

    async def start(
        self, lifetime: Lifetime, credentials: Credentials, wanted: LeaderElection
    ) -> None:
        """Call before starting whatever writes, so that the Lease outlasts it.

        `credentials` go to the other thread, so share them with no other client.
        """
        thread = threading.Thread(target=self._loop.run_forever, name="Lease", daemon=True)
        thread.start()

        async def end_thread() -> None:
            try:
                await self._run(self._own_lifetime.stop())
            finally:
                self._loop.call_soon_threadsafe(self._loop.stop)
                thread.join()
                self._loop.close()

        lifetime.defer("the Lease's thread", end_thread)
        self.client = await self._run(connect(self._own_lifetime, credentials))
        usual = Timing()
        timing = Timing(
            parse_duration(wanted.lease_duration) or usual.lease_duration,
            parse_duration(wanted.renew_deadline) or usual.renew_deadline,
            parse_duration(wanted.retry_period) or usual.retry_period,
        )
        self.election = Election(
            self.client, wanted.resource_namespace, wanted.resource_name, timing
        )
        lifetime.defer("the Lease", self._release)
        self._term = lifetime.child("renewal of the Lease")

    async def win(self) -> None:
        """Return once we lead. Losing the Lease then stops the program."""
        await self._run(self.election.acquire(self._own_lifetime))
        self._pulse = time.monotonic()
        self._term.spawn("pulse", self._beat())
        self._term.spawn("renewal", self._run(self.election.hold(self._check_pulse)))

    async def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _beat(self) -> None:
        while True:
            self._pulse = time.monotonic()
            await asyncio.sleep(1)

    def _check_pulse(self) -> None:
        if time.monotonic() - self._pulse > STUCK_SECONDS:
            problem = f"giving up the Lease: scheduling has been stuck for {STUCK_SECONDS:g} s"
            log.error("%s", problem)
            raise NotLeader(problem)

    async def _release(self) -> None:
        if self._may_release():
            await self._run(self.election.release())
        elif self.election.leading:
            log.warning("leaving the Lease to expire, since a bind of ours may still land")
