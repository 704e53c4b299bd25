"""Answers the questions that try changes, for the dashboard and for `explain --server`."""

import asyncio
import logging
import os
import time

import msgspec
from aiohttp import web

from moorage.engine.view import View
from moorage.explain.forecast.forking import on_a_copy
from moorage.objects.errors import InputError, MoorageError
from moorage.web.answers import Answers, Body, encode, refusal
from moorage.web.pacing import Work, at_once

log = logging.getLogger(__name__)

# A trial cannot pause, and one on 2,000 full nodes held the scheduler for over half a second.
MOST_NODES_IN_PLACE = 500
_MOST_WAITING = 8
_TIMEOUT_SECONDS = 100.0
_NICENESS = 5


class Trials:
    """On a large cluster forks answer: one at a time, and for half of the time at most."""

    def __init__(self, view: View, answers: Answers) -> None:
        self._view, self._answers = view, answers
        self._turn, self._waiting, self._rested_at = asyncio.Lock(), 0, 0.0

    async def send(
        self, request: web.Request, work: Work[object], *parameters: str
    ) -> web.StreamResponse:
        """`work` raises InputError if what is asked about is not there."""
        large = len(self._view.nodes) > MOST_NODES_IN_PLACE
        body = iter([await self._from_a_copy(work)]) if large else _in_place(work)
        return await self._answers.send(request, body, *parameters)

    async def _from_a_copy(self, work: Work[object]) -> bytes:
        def in_the_copy() -> bytes:
            os.nice(_NICENESS)
            try:
                return msgspec.msgpack.encode((True, encode(at_once(work))))
            except InputError as error:
                return msgspec.msgpack.encode((False, str(error).encode(errors="replace")))

        self._answers.admit()
        if self._waiting >= _MOST_WAITING:
            raise refusal(503, "Too many requests at once", **{"Retry-After": "1"})
        self._waiting += 1
        try:
            async with self._turn:
                await asyncio.sleep(self._rested_at - time.monotonic())
                began = time.monotonic()
                try:
                    output = await on_a_copy(in_the_copy, _TIMEOUT_SECONDS)
                finally:
                    self._rested_at = 2 * time.monotonic() - began
        except MoorageError as error:
            log.error("cannot try changes for a waiting job: %s", error)
            raise refusal(500, "No changes could be tried; the scheduler's log says why.") from None
        finally:
            self._waiting -= 1
        found, answer = msgspec.msgpack.decode(output, type=tuple[bool, bytes])
        if not found:
            raise refusal(404, answer.decode())
        return answer


def _in_place(work: Work[object]) -> Body:
    try:
        yield encode((yield from work))
    except InputError as error:
        raise refusal(404, str(error)) from None
