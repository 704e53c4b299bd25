"""`/moorage/v1/usage`, `/history` and `/trace`: from the database, or else from memory."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from aiohttp import web

from moorage.history.questions import (
    MOST_JOBS_SERVED,
    PARAMETERS,
    Words,
    ask_history,
    ask_trace,
    ask_usage,
)
from moorage.history.records import Source
from moorage.lifetime import in_thread
from moorage.objects.errors import InputError, MoorageError
from moorage.web.answers import MOST_REQUESTS, Answers, encode, refusal
from moorage.web.pacing import Pacer

_USUAL_JOBS = 100
_TIMEOUT_SECONDS = 60.0

_Question = Callable[[Words, float], Callable[[Source], object]]


class HistoryApi:
    """One question at a time, on a thread, within a budget of its own."""

    def __init__(
        self,
        source: Callable[[], Source],
        answers: Answers,
        pacer: Pacer,
        now: Callable[[], float],
    ) -> None:
        self._source, self._answers, self._pacer, self._now = source, answers, pacer, now
        self._turn = asyncio.Lock()
        self._waiting = 0

    def routes(self) -> list[web.RouteDef]:
        questions = {"usage": ask_usage, "history": ask_history, "trace": ask_trace}
        return [
            web.get(f"/moorage/v1/{name}", partial(self._serve, question))
            for name, question in questions.items()
        ]

    async def _serve(self, question: _Question, request: web.Request) -> web.StreamResponse:
        self._answers.admit()
        if self._waiting >= MOST_REQUESTS:
            raise refusal(503, "Too many requests at once", **{"Retry-After": "1"})
        words = {name: request.query.get(name, "") for name in PARAMETERS}
        words["limit"] = words["limit"] or str(_USUAL_JOBS)
        self._waiting += 1
        try:
            work = question(words, self._now())
            if question is not ask_usage and int(words["limit"]) > MOST_JOBS_SERVED:
                raise InputError(f"--limit: a server gives at most {MOST_JOBS_SERVED:,}")
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                body = await self._answer(work)
        except InputError as error:
            raise refusal(400, str(error)) from None
        except (MoorageError, TimeoutError) as error:
            raise refusal(
                503, f"The history cannot be read: {str(error) or 'it timed out'}"
            ) from None
        finally:
            self._waiting -= 1
        return await self._answers.send(request, iter([body]), *PARAMETERS)

    async def _answer(self, work: Callable[[Source], object]) -> bytes:
        def timed(source: Source) -> tuple[bytes, float]:
            began = time.thread_time()
            return encode(work(source)), time.thread_time() - began

        async with self._turn:
            await self._pacer.turn()
            body, seconds = await in_thread(partial(timed, self._source()))
            self._pacer.charge(seconds)
            return body
