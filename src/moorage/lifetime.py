"""Starting and stopping.

Everything that starts registers its end with a `Lifetime`. Ends run in reverse order, exactly
once, each within a timeout, whatever caused the stop and whichever of them fail.
"""

import _thread
import asyncio
import inspect
import logging
import signal
import threading
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self, TypeVar

T = TypeVar("T")
log = logging.getLogger("moorage")

STEP_TIMEOUT_SECONDS = 5.0
# Kubernetes kills a pod 30 s after SIGTERM unless told otherwise.
DEADLINE_SECONDS = 25.0
# Past the deadline each remaining end still gets this long, so that none is skipped.
_LAST_CHANCE_SECONDS = 0.25
# After a signal, `main` may compute for this long without an await.
_DEAF_SECONDS = 2.0


class Interrupted(Exception):
    """SIGINT or SIGTERM ended the program early. Everything it started has been stopped."""

    def __init__(self, signum: int) -> None:
        super().__init__(f"interrupted by {signal.Signals(signum).name}")
        self.signum = signum


class _Overrun(BaseException):
    """Not an Exception, so that a hook's own `except Exception` cannot swallow it."""


_watching = False


def _on_alarm(signum: int, frame: types.FrameType | None) -> None:
    if _watching:
        raise _Overrun


def interruptible(function: Callable[..., T], *args: Any, timeout: float) -> T:
    """Call `function`, and raise TimeoutError out of it if it runs longer than `timeout` seconds.

    This uses SIGALRM, so it interrupts nothing off the main thread, nor C code that never returns.
    """
    global _watching
    if _watching or threading.current_thread() is not threading.main_thread():
        return function(*args)
    handler = signal.signal(signal.SIGALRM, _on_alarm)
    timer = signal.setitimer(signal.ITIMER_REAL, timeout, 0.1)
    try:
        try:
            _watching = True
            return function(*args)
        finally:
            _watching = False
    except _Overrun as overrun:
        error = TimeoutError(f"did not return within {timeout:g} s")
        raise error.with_traceback(overrun.__traceback__) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)


@types.coroutine
def _step_by_step(awaitable: Awaitable[T], timeout: float) -> Generator[Any, Any, T]:
    """Await with each step interruptible: no timer can fire while a coroutine blocks the loop."""
    steps = awaitable if isinstance(awaitable, types.GeneratorType) else awaitable.__await__()
    resume: Callable[[Any], Any] = steps.send
    value: Any = None
    while True:
        try:
            waited_for = interruptible(resume, value, timeout=timeout)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            resume, value = steps.send, (yield waited_for)
        except BaseException as error:
            resume, value = steps.throw, error


async def finish(awaitable: Awaitable[T], *, timeout: float, block_timeout: float = 0.0) -> T:
    """Await within `timeout`, even if the awaitable blocks the loop or ignores cancellation.

    `block_timeout`, if given, is a shorter limit on blocking the loop between two awaits.
    """

    async def guarded() -> T:
        try:
            return await _step_by_step(awaitable, block_timeout or timeout)
        except SystemExit as error:  # asyncio would let this one end the loop
            raise RuntimeError(f"called exit({error.code})") from error

    task = asyncio.ensure_future(guarded())
    try:
        await asyncio.wait([task], timeout=timeout)
    finally:
        late = task.cancel()
        if late:
            await asyncio.wait([task], timeout=_LAST_CHANCE_SECONDS)
    if late:
        raise TimeoutError(f"did not return within {timeout:g} s")
    if task.cancelled():
        raise RuntimeError("was cancelled")
    return task.result()


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel the tasks and wait them out, so that none still runs when what it uses is closed."""
    await asyncio.gather(*[task for task in list(tasks) if task.cancel()], return_exceptions=True)


async def call(function: Callable[..., Any], *args: Any, timeout: float) -> Any:
    """Call a plain or async function that we do not trust to return, within `timeout` seconds."""
    result = interruptible(function, *args, timeout=timeout)
    return await finish(result, timeout=timeout) if inspect.isawaitable(result) else result


@dataclass(frozen=True, eq=False)
class _End:
    name: str
    close: Callable[[], Any]
    timeout: float


class Lifetime:
    """Owns what a program, or a replaceable part of it, has started."""

    def __init__(self, *, deadline: float = DEADLINE_SECONDS) -> None:
        self._deadline = deadline
        self._ends: list[_End] = []
        self._stop_requested = asyncio.Event()
        self._failure: BaseException | None = None
        self._stopper: asyncio.Task[list[str]] | None = None
        self._parent: Lifetime | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    @property
    def stopping(self) -> bool:
        return self._stop_requested.is_set()

    def defer(
        self, name: str, close: Callable[[], Any], *, timeout: float = STEP_TIMEOUT_SECONDS
    ) -> None:
        """Have `close`, plain or async, called once at the stop, before whatever came earlier."""
        self._add(_End(name, close, timeout))

    def spawn(self, name: str, loop: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `loop` until the stop cancels it. If it raises, the whole program is told to stop."""

        async def cancel() -> None:
            task.cancel()
            await asyncio.wait([task])

        def done(_: asyncio.Task[T]) -> None:
            self._remove(end)
            if not task.cancelled() and (error := task.exception()) is not None:
                self.request_stop(error)

        end = _End(name, cancel, STEP_TIMEOUT_SECONDS)
        try:
            self._add(end)
        except RuntimeError:
            loop.close()
            raise
        task = asyncio.create_task(loop, name=name)
        task.add_done_callback(done)
        return task

    def child(self, name: str) -> "Lifetime":
        """A lifetime that may be stopped early, as by a reload, and otherwise stops with ours."""
        child = Lifetime(deadline=self._deadline)
        child._parent = self
        end = _End(name, child.stop, self._deadline)
        self._add(end)
        child.defer(name, lambda: self._remove(end))
        return child

    def request_stop(self, failure: BaseException | None = None) -> None:
        """Make `wait` return, or raise `failure`. A failure reaches the parent too."""
        if failure is not None:
            self._failure = self._failure or failure
            if self._parent is not None:
                self._parent.request_stop(failure)
        self._stop_requested.set()

    async def wait(self) -> None:
        """Wait until a stop is requested, and raise the failure that caused it, if one did."""
        await self._stop_requested.wait()
        if self._failure is not None:
            raise self._failure

    async def stop(self) -> list[str]:
        """Run every end and return what went wrong. Safe to call twice or concurrently."""
        self.request_stop()
        if self._stopper is None:
            self._stopper = asyncio.create_task(self._run_ends(), name="stop")
        # Shielded, because the caller may be one of the tasks that the stop cancels.
        return await asyncio.shield(self._stopper)

    def _add(self, end: _End) -> None:
        if self._stopper is not None and self._stopper.done():
            raise RuntimeError(f"{end.name} was started after the stop")
        self._ends.append(end)

    def _remove(self, end: _End) -> None:
        if end in self._ends:
            self._ends.remove(end)

    async def _run_ends(self) -> list[str]:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._deadline
        problems = []
        while self._ends:
            end = self._ends.pop()
            timeout = max(min(end.timeout, deadline - loop.time()), _LAST_CHANCE_SECONDS)
            try:
                await call(end.close, timeout=timeout)
            except (Exception, SystemExit) as error:
                problems.append(f"{end.name} failed to close: {error}")
                log.error("%s", problems[-1])
        return problems


class _Insisting:
    """Handles a signal at once, whereas the loop's handler has to wait for an await."""

    def __init__(self, task: asyncio.Task[Any], lifetime: Lifetime) -> None:
        self._task, self._lifetime = task, lifetime
        self._since: float | None = None

    def __call__(self, signum: int, frame: types.FrameType | None) -> None:
        if self._since is None:
            self._since = time.monotonic()
            threading.Thread(target=self._repeat, args=[signum], daemon=True).start()
        late = time.monotonic() > self._since + _DEAF_SECONDS and self._is_unheard()
        if late and asyncio.current_task(self._task.get_loop()) is self._task:
            self._lifetime.request_stop(Interrupted(signum))
            raise asyncio.CancelledError

    def _is_unheard(self) -> bool:
        return not (self._lifetime.stopping or self._task.done())

    def _repeat(self, signum: int) -> None:
        while self._is_unheard():
            _thread.interrupt_main(signal.Signals(signum))
            time.sleep(_LAST_CHANCE_SECONDS)


def run(
    main: Callable[[Lifetime], Coroutine[Any, Any, T]], *, deadline: float = DEADLINE_SECONDS
) -> T:
    """Run `main` on a new event loop, then stop whatever it started.

    SIGINT or SIGTERM cancels `main`, even in the midst of a long computation, and raises
    `Interrupted` once the stop is complete; a second signal changes nothing. A failing task of the
    lifetime ends `main` with that task's error.
    """
    import uvloop

    async def supervise() -> T:
        lifetime = Lifetime(deadline=deadline)
        task = asyncio.create_task(main(lifetime), name="main")
        for signum in signals:
            loop.add_signal_handler(signum, lifetime.request_stop, Interrupted(signum))
            signal.signal(signum, _Insisting(task, lifetime))  # the loop still hears of it
        task.add_done_callback(lambda _: lifetime.request_stop())
        try:
            await lifetime.wait()
        finally:
            if task.cancel():
                await asyncio.wait([task], timeout=STEP_TIMEOUT_SECONDS)
            if task.done() and not task.cancelled():
                task.exception()  # seen: the failure that `wait` raised takes precedence
            await lifetime.stop()
        return task.result()

    on_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    # Not asyncio.run, which waits for ever for a task that ignores its cancellation.
    loop = uvloop.new_event_loop()
    try:
        return loop.run_until_complete(supervise())
    finally:
        if strays := [task for task in asyncio.all_tasks(loop) if task.cancel()]:
            loop.run_until_complete(asyncio.wait(strays, timeout=_LAST_CHANCE_SECONDS))
        for signum in signals:
            loop.remove_signal_handler(signum)
        loop.close()


def serve(
    start: Callable[[Lifetime], Coroutine[Any, Any, object]], *, deadline: float = DEADLINE_SECONDS
) -> None:
    """Run `start`, then keep what it started running until a signal, a failure or a request."""

    async def main(lifetime: Lifetime) -> None:
        await start(lifetime)
        await lifetime.wait()

    try:
        run(main, deadline=deadline)
    except Interrupted as interrupted:
        log.info("stopped: %s", interrupted)
    except asyncio.CancelledError:
        log.info("stopped")


async def in_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, except that work which never ends does not keep us from exiting."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
