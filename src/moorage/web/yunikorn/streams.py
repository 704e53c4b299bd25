"""The routes that read events."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web

from moorage.web.answers import JSON, Answers, Body, array, encode, record, refusal
from moorage.web.pacing import Work
from moorage.web.yunikorn.events import Event, EventLog, describe
from moorage.web.yunikorn.forms import Json, nanos

_POLL_SECONDS = 0.2
_EVENTS_PER_WRITE = 500


def _number(request: web.Request, name: str) -> int | None:
    text = request.query.get(name, "")
    if text and not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise refusal(400, f"{name} must be a whole number, and not {text[:40]!r}")
    return int(text) if text else None


class EventRoutes:
    def __init__(self, log: EventLog, answers: Answers, stopping: Callable[[], bool]) -> None:
        self._log = log
        self._answers = answers
        self._stopping = stopping
        self._open: dict[object, tuple[str, float]] = {}

    @property
    def streams(self) -> list[Json]:
        return [{"Name": host, "CreatedAt": nanos(time)} for host, time in self._open.values()]

    def _check_enabled(self) -> None:
        if not self._log.limits.enabled:
            raise refusal(500, "Event tracking is disabled")

    async def batch(self, request: web.Request) -> web.StreamResponse:
        self._check_enabled()
        start, count = _number(request, "start"), _number(request, "count")
        if count == 0:
            raise refusal(400, "count must be above 0")
        return await self._answers.send(request, self._batch(start, count), "start", "count")

    def _batch(self, start: int | None, count: int | None) -> Body:
        log = self._log
        lowest, most = log.lowest_id, log.limits.batch
        found = log.read(lowest if start is None else start, min(count or most, most))
        head = {"InstanceUUID": log.instance, "LowestID": lowest}
        yield from record(
            head | {"HighestID": max(log.next_id - 1, 0)},
            EventRecords=array(iter([encode(describe(each))]) for each in found),
        )

    async def stream(self, request: web.Request) -> web.StreamResponse:
        self._check_enabled()
        log, host = self._log, request.remote or ""
        start = max(log.next_id - (_number(request, "count") or 0), log.lowest_id)
        from_host = sum(other == host for other, _ in self._open.values())
        if len(self._open) >= log.limits.streams or from_host >= log.limits.streams_per_host:
            raise refusal(503, "Too many streaming connections")
        response, key = web.StreamResponse(headers={"Content-Type": JSON}), object()
        self._open[key] = host, time.time()
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                await response.write(encode({"InstanceUUID": log.instance}) + b"\n")
                await self._follow(request, response, start)
        finally:
            del self._open[key]
        return response

    async def _follow(self, request: web.Request, response: web.StreamResponse, at: int) -> None:
        """Until the reader leaves, or falls so far behind that it would miss events."""
        log = self._log
        while at >= log.lowest_id and log.limits.enabled and not self._stopping():
            if request.transport is None or request.transport.is_closing():
                return
            found = log.read(at, _EVENTS_PER_WRITE)
            if found:
                at += len(found)
                lines, _ = await self._answers.pacer.run(_lines(found))
                await response.write(lines)
            if len(found) < _EVENTS_PER_WRITE:
                await asyncio.sleep(_POLL_SECONDS)


def _lines(found: list[Event]) -> Work[bytes]:
    lines = []
    for event in found:
        lines.append(encode(describe(event)) + b"\n")
        yield
    return b"".join(lines)
