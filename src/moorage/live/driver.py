"""The one task that owns the engine."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from moorage.engine.actions import Action, Bind, Write
from moorage.engine.engine import Engine
from moorage.live.faults import Faults
from moorage.objects.meta import Object
from moorage.plugins.dynamic_resources.allocatable import DevicesAsAllocatable

T = TypeVar("T")
log = logging.getLogger(__name__)

# The loop reads watches, answers probes and renews the Lease between slices.
SLICE_SECONDS = 0.01
_DECISIONS_PER_STEP = 8
_REST_SHARE = 0.1


class Step(NamedTuple):
    """What the engine decided in one go."""

    actions: Sequence[Action]
    failures: Sequence[tuple[str, str]]
    """The result and the profile of each attempt that placed nothing."""
    decisions: int
    seconds: float


class Executor(Protocol):
    """What carries out the engine's actions."""

    @property
    def full(self) -> bool:
        """Whether enough is under way. Posting an answer wakes the driver again."""

    def carry_out(self, actions: Sequence[Action]) -> None: ...


class Driver:
    """Hands events to the engine in order of arrival, and lets it decide once it has seen all."""

    def __init__(self, engine: Engine, faults: Faults) -> None:
        self.engine = engine
        self.faults = faults
        self._objects = DevicesAsAllocatable(engine.apply, engine.delete)
        # These only look on: the shadow, the metrics and the API.
        self.before_apply: list[Callable[[Object], None]] = []
        self.after_change: list[Callable[[Object, bool], None]] = []
        """Told the object, and whether it is still there."""
        self.after_step: list[Callable[[Step], None]] = []
        self.after_failure: list[Callable[[Write, str], None]] = []
        self._attempts_seen: Counter[tuple[str, str]] = Counter()
        self._executor: Executor | None = None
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

    def apply(self, obj: Object) -> None:
        """Watches post this and `delete`."""
        for observer in self.before_apply:
            observer(obj)
        self._objects.apply(obj)
        for follower in self.after_change:
            follower(obj, True)

    def delete(self, obj: Object) -> None:
        self._objects.delete(obj)
        for follower in self.after_change:
            follower(obj, False)

    def write_failed(self, action: Write, error: str) -> None:
        self.engine.write_failed(action, error)
        for observer in self.after_failure:
            observer(action, error)

    def report(self, actions: Sequence[Action], seconds: float) -> None:
        attempts, seen = self.engine.view.attempts, self._attempts_seen
        if actions or attempts.total() != seen.total():
            failures = [key for key in (attempts - seen).elements() if key[0] != "scheduled"]
            self._attempts_seen = attempts.copy()
            binds = sum(type(action) is Bind for action in actions)
            for observer in self.after_step:
                observer(Step(actions, failures, len(failures) + binds, seconds))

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

    def decide_with(self, executor: Executor | None) -> None:
        """Without one, the engine only follows the cluster."""
        self._executor = executor
        self._wake.set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._wake.clear()
            until = time.monotonic() + SLICE_SECONDS
            if self._work(until):
                # A probe or a bind needs several turns of the loop, and must not find a long
                # decision between each two of them.
                overrun = time.monotonic() - until
                await asyncio.sleep(overrun * _REST_SHARE if overrun > SLICE_SECONDS else 0)
                continue
            executor = self._executor
            due = self.engine.next_time() if executor is not None and not executor.full else None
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
        if self._executor is None:
            engine.tidy()
        while (executor := self._executor) is not None and not executor.full:
            # A user's plugin may take seconds over each pod.
            ours_only = all(step.trusted for step in engine.profiles.steps)
            began = time.monotonic()
            actions = engine.step(_DECISIONS_PER_STEP if ours_only else 1)
            ended = time.monotonic()
            executor.carry_out(actions)
            self.report(actions, ended - began)
            for defect in engine.take_defects():
                log.error("a defect in Moorage", exc_info=defect)
            if not engine.ready:
                break
            if ended > until:
                return True
        return False
