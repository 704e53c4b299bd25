"""Carries out the engine's actions in memory, on virtual time.

Every write succeeds at once. A deleted pod leaves when its grace period ends. Permit hooks run,
and extenders are asked; PreBind, Bind and PostBind hooks do not, because they write to the world.
"""

import asyncio
import heapq
import math
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from itertools import count

from msgspec.structs import replace

from moorage.engine import actions
from moorage.engine.engine import Engine
from moorage.framework.binding import prepare
from moorage.framework.step import PluginError
from moorage.objects.pod import Pod
from moorage.objects.resource_claims import ResourceClaim, ResourceClaimStatus
from moorage.queues import placeholder_pod

PERMIT_PATIENCE_SECONDS = 10.0
"""How long to wait, in real time, for Permit hooks when there is nothing else to do."""

END_OF_TIME = datetime(9500, 1, 1, tzinfo=UTC).timestamp()
"""What is due later never happens, since no timestamp could be written for it."""

_SLICE = 256


class Driver:
    """Give the engine objects, then call `run`. `observe` sees each action as it is carried out."""

    def __init__(self, engine: Engine, observe: Callable[[actions.Action], None]) -> None:
        self.engine = engine
        self._observe = observe
        self._exits: list[tuple[float, int, Pod]] = []
        self._serials = count()
        self._permits: dict[int, asyncio.Task[None]] = {}
        self.on_slice: Callable[[], None] = lambda: None
        """Called between slices of decisions, for showing progress."""

    def exit_at(self, pod: Pod, time: float) -> None:
        """Have a pod leave the cluster at this time."""
        heapq.heappush(self._exits, (time, next(self._serials), pod))

    def next_time(self) -> float | None:
        """When something next happens by itself."""
        times = (self.engine.next_time(), self._exits[0][0] if self._exits else None)
        return min(
            (time for time in times if time is not None and time < END_OF_TIME), default=None
        )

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
            await _cancel(self._permits.values())
            self._permits.clear()

    async def _settle(self) -> None:
        """Do all that can be done at the present time."""
        engine = self.engine
        while True:
            while self._exits and self._exits[0][0] <= engine.now:
                engine.delete(heapq.heappop(self._exits)[2])
            for action in engine.step(_SLICE):
                if type(action) is actions.Bind:
                    engine.bound(action)
                else:
                    await self._carry_out(action)
                self._observe(action)
            self.on_slice()
            await asyncio.sleep(0)  # lets Permit hooks, and signals, have their turn
            self._answer_permits()
            if engine.ready or (self._exits and self._exits[0][0] <= engine.now):
                continue
            if not self._permits:
                return
            await self._wait_for_permits()

    async def _carry_out(self, action: actions.Action) -> None:
        engine = self.engine
        if isinstance(action, actions.Prepare):
            if any(bind.profile.permit for bind in action.binds):
                permit = prepare(action.binds, pre_bind=False)
                self._permits[action.attempt] = asyncio.create_task(permit)
            else:
                engine.prepared(action.attempt)
        elif isinstance(action, actions.Consult):
            engine.consulted(action.attempt, await action.extenders.answer(action.questions))
        elif isinstance(action, actions.Abandon) and action.attempt in self._permits:
            await _cancel([self._permits.pop(action.attempt)])
        elif isinstance(action, actions.Evict | actions.DeletePod):
            task = engine.ledger.tasks.get(action.pod.uid)
            grace = action.pod.spec.termination_grace_period_seconds if task and task.placed else 0
            self.exit_at(action.pod, engine.now + max(grace, 0))
        elif isinstance(action, actions.CreatePod):
            engine.apply(self._created(action))
        elif isinstance(action, actions.SetStatus) and isinstance(action.target, ResourceClaim):
            # The one status that a decision waits for: a claim is freed, to be allocated afresh.
            engine.apply(replace(action.target, status=ResourceClaimStatus()))

    def _created(self, action: actions.CreatePod) -> Pod:
        """The placeholder as an API server would store it."""
        (owner,) = action.manifest["metadata"]["ownerReferences"]
        pod = placeholder_pod(action.manifest, self.engine.ledger.tasks[owner["uid"]].pod)
        now = datetime.fromtimestamp(self.engine.now, UTC)
        meta = replace(pod.metadata, uid=f"placeholder-{pod.key}", creation_timestamp=now)
        return replace(pod, metadata=meta)

    async def _wait_for_permits(self) -> None:
        done, _ = await asyncio.wait(
            self._permits.values(),
            timeout=PERMIT_PATIENCE_SECONDS,
            return_when=asyncio.FIRST_COMPLETED,
        )
        if not done:
            await _cancel(self._permits.values())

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


async def _cancel(tasks: Iterable[asyncio.Task[None]]) -> None:
    """Waits them out, so that no hook is still running when its plugin closes."""
    await asyncio.gather(*[task for task in tasks if task.cancel()], return_exceptions=True)
