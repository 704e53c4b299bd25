"""Keeps readers from taking the scheduler's time. They share one thread with it."""

import asyncio
import time
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")

Work = Generator[None, None, T]
"""Yields wherever it may be paused. The engine may change at each pause, and at no other time."""

SHARE = 0.04
"""How much of the time all readers together get while the scheduler has work."""
SLICE_SECONDS = 0.002
_BURST_SECONDS = 0.005
_LONGEST_NAP_SECONDS = 0.05


class Pacer:
    """Readers take turns. While `busy()`, each waits until the time already taken is paid off."""

    def __init__(
        self, busy: Callable[[], bool], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._busy = busy
        self._clock = clock
        self._line = asyncio.Lock()
        self._paid_at = 0.0
        self.seconds = 0.0
        """All that readers have taken."""

    @property
    def delay(self) -> float:
        """How long the next reader must wait if the scheduler stays busy."""
        owed = self._paid_at - self._clock() - _BURST_SECONDS / SHARE
        return owed if owed > 0 and self._busy() else 0.0

    def charge(self, seconds: float) -> None:
        self.seconds += seconds
        if self._busy():
            self._paid_at = max(self._paid_at, self._clock() - seconds) + seconds / SHARE

    async def turn(self) -> None:
        async with self._line:
            await asyncio.sleep(0)
            while delay := self.delay:  # noqa: ASYNC110 - it may also stop being busy
                await asyncio.sleep(min(delay + 0.001, _LONGEST_NAP_SECONDS))

    async def run(self, work: Work[T]) -> tuple[T, float]:
        """The result, and the time that it took apart from waiting."""
        clock, cost = self._clock, 0.0
        while True:
            await self.turn()
            began = clock()
            try:
                while clock() - began < SLICE_SECONDS:
                    next(work)
            except StopIteration as done:
                return done.value, cost + clock() - began
            finally:
                cost += (spent := clock() - began)
                self.charge(spent)


def at_once(work: Work[T]) -> T:
    """For an engine that nobody else is using."""
    while True:
        try:
            next(work)
        except StopIteration as done:
            result: T = done.value
            return result
