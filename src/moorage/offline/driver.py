"""Runs an engine in memory, on virtual time.

Permit hooks run, and extenders are asked; PreBind, Bind and PostBind hooks do not, because they
write to the world.
"""

import asyncio
import math
from collections.abc import Callable

from moorage.engine import actions
from moorage.engine.engine import Engine
from moorage.engine.in_memory import InMemory
from moorage.framework.binding import prepare
from moorage.framework.step import PluginError
from moorage.lifetime import cancel_all

PERMIT_PATIENCE_SECONDS = 10.0
"""How long to wait, in real time, for Permit hooks when there is nothing else to do."""

_SLICE = 256


class Driver(InMemory):
    """Give the engine objects, then call `run`. `observe` sees each action as it is carried out."""

    def __init__(self, engine: Engine, observe: Callable[[actions.Action], None]) -> None:
        super().__init__(engine)
        self._observe = observe
        self._permits: dict[int, asyncio.Task[None]] = {}
        self.on_slice: Callable[[], None] = lambda: None
        """Called between slices of decisions, for showing progress."""

    async def run(self, until: float = math.inf) -> None:
        """Go on until nothing more happens, or else up to and including the time `until`."""
        try:
            await self._settle()
            while (time := self.next_time()) is not None and time <= until:
                self.engine.set_time(time)
                await self._settle()
            if until < math.inf:
                self.engine.set_time(until)
        finally:
            await cancel_all(self._permits.values())
            self._permits.clear()

    async def _settle(self) -> None:
        """Do all that can be done at the present time."""
        engine = self.engine
        while True:
            for pod in self.due_exits():
                engine.delete(pod)
            for action in engine.step(_SLICE):
                if type(action) is actions.Bind:
                    engine.bound(action)
                else:
                    await self._answer(action)
                self._observe(action)
            self.on_slice()
            await asyncio.sleep(0)  # lets Permit hooks, and signals, have their turn
            self._answer_permits()
            if self.ready:
                continue
            if not self._permits:
                return
            await self._wait_for_permits()

    async def _answer(self, action: actions.Action) -> None:
        if isinstance(action, actions.Prepare) and any(b.profile.permit for b in action.binds):
            permit = prepare(action.binds, pre_bind=False)
            self._permits[action.attempt] = asyncio.create_task(permit)
        elif isinstance(action, actions.Consult):
            self.engine.consulted(action.attempt, await action.extenders.answer(action.questions))
        elif isinstance(action, actions.Abandon) and action.attempt in self._permits:
            await cancel_all([self._permits.pop(action.attempt)])
        else:
            self.carry_out(action)

    async def _wait_for_permits(self) -> None:
        done, _ = await asyncio.wait(
            self._permits.values(),
            timeout=PERMIT_PATIENCE_SECONDS,
            return_when=asyncio.FIRST_COMPLETED,
        )
        if not done:
            await cancel_all(self._permits.values())

    def _answer_permits(self) -> None:
        for attempt in [attempt for attempt, task in self._permits.items() if task.done()]:
            task = self._permits.pop(attempt)
            waited = f"no answer within {PERMIT_PATIENCE_SECONDS:g} s, the most that a plan waits"
            error = PluginError("*", "permit", waited) if task.cancelled() else task.exception()
            if error is None:
                self.engine.prepared(attempt)
            elif isinstance(error, PluginError):
                self.engine.prepare_failed(attempt, error)
            else:
                raise error
