"""How long to wait before the next request."""

import asyncio
import random
import time


class Backoff:
    """Delays that double up to a limit, with jitter so that clients do not retry in step."""

    def __init__(self, first: float = 0.8, longest: float = 30.0) -> None:
        self._first = self._next = first
        self._longest = longest

    def reset(self) -> None:
        self._next = self._first

    def delay(self) -> float:
        delay, self._next = self._next, min(2 * self._next, self._longest)
        return delay * random.uniform(0.75, 1.0)

    async def sleep(self) -> None:
        await asyncio.sleep(self.delay())


class RateLimit:
    """A token bucket. Callers are served in the order in which they asked."""

    def __init__(self, qps: float, burst: int) -> None:
        self._qps = qps
        self._tokens = self._burst = float(max(burst, 1))
        self._updated = time.monotonic()

    async def wait(self) -> None:
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._updated) * self._qps) - 1
        self._updated = now
        if self._tokens < 0:
            await asyncio.sleep(-self._tokens / self._qps)
