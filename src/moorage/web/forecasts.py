"""`/moorage/v1/queue`: one forecast at a time, made only when asked for, and shared."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable

from aiohttp import web

from moorage.engine.engine import Engine
from moorage.explain.forecast.building import Forecasting
from moorage.explain.forecast.forking import on_a_copy
from moorage.lifetime import Lifetime
from moorage.objects.errors import MoorageError
from moorage.web.answers import Answers, encode, refusal

log = logging.getLogger(__name__)

# After either of these a forecast stops where it is. One that hangs is killed.
_MOST_CPU_SECONDS, _MOST_SECONDS, _KILLED_AFTER_SECONDS = 30.0, 60.0, 90.0
# So viewers cost at most a third of one core, whatever the size of the cluster.
_KEPT_FOR_COSTS = 4
_LEAST_KEPT_SECONDS, _MOST_KEPT_SECONDS = 1.0, 60.0
_NICENESS = 5


class Forecasts:
    def __init__(
        self, lifetime: Lifetime, engine: Engine, answers: Answers, now: Callable[[], float]
    ) -> None:
        self._lifetime = lifetime
        self._engine = engine
        self._answers = answers
        self._now = now
        self._latest: asyncio.Task[bytes | str] | None = None
        self._good_until = -math.inf

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/moorage/v1/queue", self._serve)]

    async def latest(self) -> bytes:
        """A `Forecast` as JSON. May raise a refusal."""
        if self._latest is None or self._good_until < time.monotonic():
            self._good_until = math.inf
            self._latest = self._lifetime.spawn("forecast", self._make())
        if isinstance(answer := await asyncio.shield(self._latest), str):
            raise refusal(500, answer)
        return answer

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        self._answers.admit()
        return await self._answers.send(request, iter([await self.latest()]))

    async def _make(self) -> bytes | str:
        """The answer, or why there is none."""
        began = time.monotonic()

        def work() -> bytes:
            os.nice(_NICENESS)
            self._engine.set_time(self._now())
            forecasting = Forecasting(self._engine)
            for _ in forecasting.steps():
                late = time.monotonic() > began + _MOST_SECONDS
                if late or time.process_time() > _MOST_CPU_SECONDS:
                    break
            return encode(forecasting.result())

        try:
            return await on_a_copy(work, _KILLED_AFTER_SECONDS)
        except MoorageError as error:
            log.error("%s", error)
            return str(error).partition(":")[0] + "; the scheduler's log says more"
        finally:
            cost = time.monotonic() - began
            kept = max(min(_KEPT_FOR_COSTS * cost, _MOST_KEPT_SECONDS), _LEAST_KEPT_SECONDS)
            self._good_until = began + cost + kept
