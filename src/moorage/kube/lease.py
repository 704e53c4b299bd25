"""Leader election on a Lease, compatible with that of Kubernetes' own components."""

import asyncio
import logging
import math
import random
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from moorage.kube.client import Client, Manifest
from moorage.kube.errors import Conflict, Forbidden, Invalid, KubeError, NotFound
from moorage.kube.informer import Informer
from moorage.kube.times import micro_time
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError, MoorageError
from moorage.objects.meta import Object

log = logging.getLogger(__name__)


class Lease(Object, frozen=True):
    API_VERSION = "coordination.k8s.io/v1"
    KIND = "Lease"
    PLURAL = "leases"


class NotLeader(MoorageError):
    """We do not hold the Lease, or can no longer be sure that we do."""


class NoLease(MoorageError):
    """The Lease cannot be had until someone grants it, or creates its namespace."""


@dataclass(frozen=True)
class Timing:
    """In seconds. The leader stops at `renew_deadline`; others wait for `lease_duration`."""

    lease_duration: float = 15.0
    renew_deadline: float = 10.0
    retry_period: float = 2.0

    def __post_init__(self) -> None:
        if not self.lease_duration > self.renew_deadline > 1.2 * self.retry_period > 0:
            raise InputError(
                "leader election needs lease duration > renew deadline > 1.2 x retry period > 0, "
                f"not {self.lease_duration:g}s, {self.renew_deadline:g}s and {self.retry_period:g}s"
            )


class Election:
    """One candidate, for at most one term. Give it a client of its own, with no rate limit."""

    def __init__(
        self,
        client: Client,
        namespace: str,
        name: str,
        timing: Timing,
        *,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.name = name
        self.identity = f"{socket.gethostname()}_{uuid.uuid4()}"
        self.error = ""
        """Why the Lease could not be read or written, until it next can."""
        self.key = f"{namespace}/{name}"
        self.undisturbed = False
        """Whether nobody has led between our first look at the Lease and our taking it."""
        self._client = client
        self._namespace = namespace
        self._timing = timing
        self._clock = clock
        self._lease: Manifest = {}
        self._changed_at = clock()
        self._deadline = -math.inf
        self._first_spec: Manifest | None = None
        self._refused_at = math.inf
        self._announced = ""
        self._looked = False

    @property
    def leading(self) -> bool:
        return self._clock() < self._deadline

    def check(self) -> None:
        """Call at the instant before each write."""
        if self._clock() >= self._deadline:
            raise self._lost(self.error or "it was not renewed in time")

    @property
    def is_new(self) -> bool:
        """Whether the first `look` found no such Lease."""
        return self._first_spec == {}

    async def look(self) -> None:
        """Read the Lease, and so begin to time its holder. Raises `NoLease`."""
        await self._try(self._read, self._timing.renew_deadline)
        if not self._looked and not self.error:
            self._first_spec = self._lease.get("spec", {})
        self._looked = True

    async def acquire(
        self, lifetime: Lifetime, on_wait: Callable[[], object] = lambda: None
    ) -> None:
        """Wait until the Lease is ours. Raises `NoLease`."""
        changed = asyncio.Event()
        async with lifetime.child("watch of the Lease") as waiting:
            # Only a hint to look again, so that a released Lease is taken at once.
            watch = Informer(
                self._client,
                Lease,
                lambda _: changed.set(),
                namespace=self._namespace,
                fields=f"metadata.name={self.name}",
            )
            if not await self._try(self.try_acquire, self._timing.renew_deadline):
                watch.start(waiting)
                on_wait()
            while not self.leading:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._timing.retry_period * random.uniform(1, 1.2)):
                        await changed.wait()
                changed.clear()
                await self._try(self.try_acquire, self._timing.renew_deadline)
        log.info("leading: took the Lease %s as %s", self.key, self.identity)

    async def hold(self, check_health: Callable[[], None] = lambda: None) -> None:
        """Renew the Lease until `check_health` raises, or renewals fail for too long."""
        while True:
            await asyncio.sleep(min(self._timing.retry_period, self._deadline - self._clock()))
            self.check()
            check_health()
            # One dead connection must not use up all the time that is left.
            patience = max(self._timing.renew_deadline / 2 - self._timing.retry_period, 1.0)
            await self._try(self._renew, min(patience, self._deadline - self._clock()))

    async def release(self) -> None:
        """Hand over at once. Call after the last write."""
        if not self.leading:
            return
        self._deadline = -math.inf
        await self._read()  # a renewal that was cut short may have landed
        if self._holder == self.identity:
            await self._write({"holderIdentity": "", "leaseDurationSeconds": 1})
            log.info("released the Lease %s", self.key)

    async def try_acquire(self) -> bool:
        await self._read()
        spec = self._lease.get("spec", {})
        if self._holder not in ("", self.identity):
            if self._holder != self._announced:
                self._announced = self._holder
                log.info("standing by: %s holds the Lease %s", self._holder, self.key)
            # Our own clock only: the holder's may be set to anything.
            if self._clock() - self._changed_at < spec.get("leaseDurationSeconds", 0):
                return False
        self.undisturbed = not self._holder and spec == self._first_spec
        transitions = spec.get("leaseTransitions", -1) + (self._holder != self.identity)
        await self._claim(acquireTime=micro_time(time.time()), leaseTransitions=transitions)
        return True

    async def _renew(self) -> bool:
        try:
            await self._claim()
        except (Conflict, NotFound):
            await self._read()
            if self._lease and self._holder != self.identity:
                self._deadline = -math.inf
                raise self._lost(f"{self._holder or 'nobody'} holds it now") from None
            await self._claim()
        return True

    async def _try(self, step: Callable[[], Any], timeout: float) -> bool:
        try:
            async with asyncio.timeout(timeout):
                done: bool = await step()
        except Conflict:
            return False
        except (KubeError, TimeoutError) as error:
            problem = str(error) or "timed out"
            if isinstance(error, Forbidden | NotFound):
                problem += f"; {self._remedy(error)}"
                # An API server that has just started may refuse for a moment what it will allow.
                self._refused_at = min(self._refused_at, self._clock())
                patience = self._timing.lease_duration if self._announced or self.leading else 0
                if self._clock() - self._refused_at >= patience:
                    raise NoLease(f"cannot hold the Lease {self.key}: {problem}") from None
            if problem != self.error:
                log.warning("cannot use the Lease %s: %s", self.key, problem)
            self.error = problem
            return False
        self.error, self._refused_at = "", math.inf
        return done

    def _remedy(self, error: KubeError) -> str:
        if isinstance(error, NotFound):
            return f"create the namespace {self._namespace}"
        return (
            "grant create, get, list, update and watch on leases.coordination.k8s.io "
            f"in the namespace {self._namespace}"
        )

    @property
    def _holder(self) -> str:
        holder: str = self._lease.get("spec", {}).get("holderIdentity", "")
        return holder

    async def _read(self) -> None:
        try:
            lease = await self._client.get_manifest(Lease, self.name, self._namespace)
        except NotFound:
            # Deleting the Lease does not stop its holder, who gets the usual time to notice.
            if self._holder in ("", self.identity):
                self._lease = {}
            else:
                self._lease.pop("metadata", None)
        else:
            if lease.get("spec") != self._lease.get("spec"):
                self._changed_at = self._clock()
            self._lease = lease

    async def _claim(self, **fields: object) -> None:
        began = self._clock()
        duration = math.ceil(self._timing.lease_duration)
        await self._write(
            {"holderIdentity": self.identity, "leaseDurationSeconds": duration, **fields}
        )
        self._deadline = began + self._timing.renew_deadline

    async def _write(self, fields: Manifest) -> None:
        spec = {**self._lease.get("spec", {}), **fields, "renewTime": micro_time(time.time())}
        # A PUT creates a Lease too, and unlike a POST can be granted for one name alone.
        absent = {"metadata": {"name": self.name, "namespace": self._namespace}}
        try:
            self._lease = await self._client.update(Lease, {**absent, **self._lease, "spec": spec})
        except Invalid as error:
            if "metadata" not in self._lease:
                await self._read()
                if "metadata" in self._lease:  # another has just created it
                    raise Conflict(409, str(error)) from None
            raise

    def _lost(self, why: str) -> NotLeader:
        return NotLeader(f"lost the Lease {self.key}: {why}")
