"""Leader election on a thread of its own.

A plugin that overruns, or a very large list, can hold the main loop for seconds. That should not
cost the cluster its leader. A main loop that stays stuck does give up the Lease.

Where the Lease is kept depends on flags and credentials, so two copies may disagree on it. The
winner therefore also takes, for each name that it serves, a Lease whose place is fixed. Those are
in kube-system, where no tenant can hold one against us.
"""

import asyncio
import logging
import re
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from moorage.framework.settings import LeaderElection
from moorage.kube.client import Client, connect
from moorage.kube.credentials import Credentials
from moorage.kube.lease import Election, NoLease, NotLeader, Timing
from moorage.lifetime import Lifetime
from moorage.objects.duration import parse_duration

T = TypeVar("T")
log = logging.getLogger(__name__)

STUCK_SECONDS = 30.0


def lease_name(scheduler_name: str) -> str:
    """A scheduler may be called anything, and a Lease may not."""
    parts = (
        re.sub("[^a-z0-9]+", "-", part).strip("-")
        for part in scheduler_name.lower()[:200].split(".")
    )
    return ".".join(filter(None, parts)) or "unnamed"


class Leadership:
    election: Election
    client: Client

    def __init__(self, may_release: Callable[[], bool]) -> None:
        self._may_release = may_release
        self._loop = asyncio.new_event_loop()
        self._own_lifetime = Lifetime()
        self._pulse = time.monotonic()

    async def start(
        self,
        lifetime: Lifetime,
        credentials: Credentials,
        wanted: LeaderElection,
        names: Sequence[str],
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
        self._retry_period = timing.retry_period
        # Taken in one order by all, so that no two copies wait for each other.
        fixed = sorted({f"moorage.{lease_name(name)}" for name in names})
        others = (Election(self.client, "kube-system", name, timing) for name in fixed)
        self._elections = [self.election, *(e for e in others if e.key != self.election.key)]
        lifetime.defer("the Lease", self._release)
        self._term = lifetime.child("renewal of the Lease")

    @property
    def leading(self) -> bool:
        return all(election.leading for election in self._elections)

    @property
    def undisturbed(self) -> bool:
        """Whether nobody has led since `look`."""
        return all(election.undisturbed for election in self._elections)

    def check(self) -> None:
        """Call at the instant before each write."""
        for election in self._elections:
            election.check()

    async def look(self) -> None:
        """Read the Leases, and so learn early if we may not."""
        for election in self._elections:
            with self._unless_denied(election):
                await self._run(election.look())

    async def win(self, on_wait: Callable[[], None]) -> None:
        """Return once we lead, calling `on_wait` if not at once. A lost Lease stops the program."""
        waits = partial(asyncio.get_running_loop().call_soon_threadsafe, on_wait)
        self._term.spawn("pulse", self._beat())
        # A dead leader's Leases are timed side by side, so that they expire together.
        timers = {
            election: self._term.spawn("look at a Lease", self._run(self._time(election)))
            for election in self._elections[1:]
        }
        for election in self._elections:
            if election in timers:
                timers[election].cancel()
            with self._unless_denied(election):
                await self._run(election.acquire(self._own_lifetime, waits))
                self._pulse = time.monotonic()
                self._term.spawn("renewal", self._run(self._hold(election)))

    @contextmanager
    def _unless_denied(self, election: Election) -> Iterator[None]:
        try:
            yield
        except NoLease as error:
            if election is self.election:
                alone = "if no other copy can be running, give --leader-elect=false instead"
                raise NoLease(f"{error}; {alone}") from None
            self._elections = [other for other in self._elections if other is not election]
            log.warning(
                "a copy that keeps its Lease elsewhere than %s would go unnoticed; to prevent "
                "that, grant create, get, list, update and watch on the Lease %s",
                self.election.key,
                election.key,
            )

    async def _time(self, election: Election) -> None:
        with suppress(NoLease):
            while True:
                await asyncio.sleep(self._retry_period)
                await election.look()

    async def _hold(self, election: Election) -> None:
        try:
            await election.hold(self._check_pulse)
        except NotLeader:
            self.election.check()  # the Lease that the user chose is the one to name
            raise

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
            for election in reversed(self._elections):
                await self._run(election.release())
        elif self.election.leading:
            log.warning("leaving the Lease to expire, since a bind of ours may still land")
