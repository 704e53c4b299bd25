"""Why one job waits, and what would start it."""

import asyncio
import logging
import os
import time

from aiohttp import web

from moorage.engine.view import View
from moorage.explain.forecast.forking import on_a_copy
from moorage.objects.errors import MoorageError
from moorage.web.answers import Answers, Body, encode, refusal
from moorage.web.explaining import explain_with_fellows
from moorage.web.pacing import at_once

log = logging.getLogger(__name__)

# A trial cannot pause, and one on 2,000 full nodes held the scheduler for over half a second.
MOST_NODES_IN_PLACE = 500
_MOST_WAITING = 8
_TIMEOUT_SECONDS = 60.0
_NICENESS = 5
_GONE = "It no longer waits."


class Whys:
    """On a large cluster forks answer: one at a time, and for half of the time at most."""

    def __init__(self, view: View, answers: Answers) -> None:
        self._view, self._answers = view, answers
        self._turn, self._waiting, self._rested_at = asyncio.Lock(), 0, 0.0

    async def serve(self, request: web.Request) -> web.StreamResponse:
        pod = request.query.get("pod", "")
        large = len(self._view.nodes) > MOST_NODES_IN_PLACE
        body = iter([await self._from_a_copy(pod)]) if large else self._in_place(pod)
        return await self._answers.send(request, body, "pod")

    def _in_place(self, pod: str) -> Body:
        if not (found := (yield from explain_with_fellows(self._view, pod))):
            raise refusal(404, _GONE)
        yield encode(found)

    async def _from_a_copy(self, pod: str) -> bytes:
        def work() -> bytes:
            os.nice(_NICENESS)
            found = at_once(explain_with_fellows(self._view, pod))
            return encode(found) if found else b""

        self._answers.admit()
        if self._waiting >= _MOST_WAITING:
            raise refusal(503, "Too many requests at once", **{"Retry-After": "1"})
        self._waiting += 1
        try:
            async with self._turn:
                await asyncio.sleep(self._rested_at - time.monotonic())
                began = time.monotonic()
                try:
                    answer = await on_a_copy(work, _TIMEOUT_SECONDS)
                finally:
                    self._rested_at = 2 * time.monotonic() - began
        except MoorageError as error:
            log.error("cannot try changes for a waiting job: %s", error)
            raise refusal(500, "No changes could be tried; the scheduler's log says why.") from None
        finally:
            self._waiting -= 1
        if not answer:
            raise refusal(404, _GONE)
        return answer
