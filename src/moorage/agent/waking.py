"""Loops that act on news, and now and then without it."""

import asyncio
import contextlib


class Waker:
    """However many wake-ups come while its loop is busy, the loop runs once more."""

    def __init__(self) -> None:
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def wait(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._woken.wait()
        self._woken.clear()
