"""The one task that owns the engine."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from moorage.engine.actions import Action
from moorage.engine.engine import Engine
from moorage.live.faults import Faults
from moorage.objects.meta import Object

T = TypeVar("T")
log = logging.getLogger(__name__)

# The loop reads watches, answers probes and renews the Lease between slices.
SLICE_SECONDS = 0.01
_DECISIONS_PER_STEP = 8


class Hands(Protocol):
    """What carries out the engine's actions."""

    @property
    def full(self) -> bool:
        """Whether enough is under way. Posting an answer wakes the driver again."""

    def carry_out(self, actions: Sequence[Action], seconds: float) -> None:
        """`seconds` is how long the engine took to decide."""


class Driver:
    """Hands events to the engine in order of arrival, and lets it decide once it has seen all."""

    def __init__(self, engine: Engine, faults: Faults) -> None:
        self.engine = engine
        self.faults = faults
        self._hands: Hands | None = None
        self._inbox: deque[tuple[Object | None, Callable[..., object], tuple[Any, ...]]] = deque()
        self._wake = asyncio.Event()
        self._epoch = time.time() - time.monotonic()

    @property
    def backlog(self) -> int:
        return len(self._inbox)

    def now(self) -> float:
        """Like Unix time, but unmoved when the wall clock jumps."""
        return self._epoch + time.monotonic()

    def post(self, about: Object | None, event: Callable[..., object], *args: Any) -> None:
        """Have `event(*args)` called after everything posted so far.

        If it raises, that is reported as a fault of the object that it is `about`.
        """
        self._inbox.append((about, event, args))
        self._wake.set()

    async def ask(self, question: Callable[[], T]) -> T:
        """Like `post`, but the caller gets the result, or the exception."""
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def event() -> None:
            if not answer.cancelled():
                try:
                    answer.set_result(question())
                except Exception as error:
                    answer.set_exception(error)

        self.post(None, event)
        return await answer

    async def caught_up(self) -> None:
        await self.ask(lambda: None)

    def decide_with(self, hands: Hands | None) -> None:
        """Without hands, the engine only follows the cluster."""
        self._hands = hands
        self._wake.set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._wake.clear()
            if self._work(until=time.monotonic() + SLICE_SECONDS):
                await asyncio.sleep(0)
                continue
            hands = self._hands
            due = self.engine.next_time() if hands is not None and not hands.full else None
            # Timers count whole milliseconds, and one that fires early would make this spin.
            timer = loop.call_later(due - self.now() + 0.001, self._wake.set) if due else None
            try:
                await self._wake.wait()
            finally:
                if timer is not None:
                    timer.cancel()

    def _work(self, until: float) -> bool:
        """Return whether there is more to do at once."""
        engine, inbox = self.engine, self._inbox
        engine.set_time(self.now())
        while inbox:
            about, event, args = inbox.popleft()
            try:
                event(*args)
            except Exception as error:
                if about is None:
                    raise
                self.faults.failed(about, error)
            if time.monotonic() > until:
                return True
        if self._hands is None and engine.tree is not None:
            engine.tree.tick(engine.now)  # or a standby would remember every application
        while (hands := self._hands) is not None and not hands.full:
            # A user's plugin may take seconds over each pod.
            ours_only = all(step.trusted for step in engine.profiles.steps)
            began = time.monotonic()
            actions = engine.step(_DECISIONS_PER_STEP if ours_only else 1)
            ended = time.monotonic()
            hands.carry_out(actions, ended - began)
            while engine.outbox.defects:
                log.error("a defect in Moorage", exc_info=engine.outbox.defects.popleft())
            if not engine.ready:
                break
            if ended > until:
                return True
        return False
