"""Kubernetes Events: best effort, bounded in memory, and written behind the binds."""

import asyncio
import logging
import socket
import time
from collections import OrderedDict, deque
from contextlib import suppress
from typing import Any

import msgspec

from moorage.kube.client import Client, Patch
from moorage.kube.errors import Conflict, KubeError, NotFound, may_pass
from moorage.kube.lease import NotLeader
from moorage.kube.pacing import Backoff
from moorage.kube.times import micro_time
from moorage.lifetime import Lifetime
from moorage.objects.meta import Object

log = logging.getLogger(__name__)

BACKLOG = 20_000
WRITERS = 16
FLUSH_SECONDS = 2.0
_REMEMBERED = 4096
_NOTE_BYTES = 1024
_TRIES = 3


class _Reference(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True, gc=False):
    api_version: str
    kind: str
    name: str
    namespace: str = ""
    uid: str = ""


class _Subject(msgspec.Struct, frozen=True, gc=False):
    """Events that agree on all of this form a series."""

    controller: str
    regarding: _Reference
    related: _Reference | None
    type: str
    reason: str
    action: str
    note: str


class _Series(msgspec.Struct, gc=False):
    subject: _Subject
    first_ns: int
    last_ns: int
    count: int = 1
    written: int = 0
    queued: bool = False


class Recorder:
    """While it gives way to binds and evictions, it writes only one Event at a time."""

    def __init__(self, client: Client) -> None:
        self.dropped = 0
        self._client = client
        self._host = socket.gethostname()
        self._backlog: deque[_Series] = deque()
        self._writers: set[Any] = set()
        self._giving_way = False
        self._recent: OrderedDict[_Subject, _Series] = OrderedDict()
        self._last_ns = 0
        self._last_problem = ""

    def __len__(self) -> int:
        return len(self._backlog) + len(self._writers)

    def start(self, lifetime: Lifetime) -> None:
        self._lifetime = lifetime.child("Event writers")
        lifetime.defer("Events", self._flush)

    def give_way(self, wanted: bool) -> None:
        before, self._giving_way = self._giving_way, wanted
        if before and not wanted:
            self._staff()

    @property
    def _max_writers(self) -> int:
        """A burst long enough to fill the backlog slows down, rather than lose Events."""
        return 1 if self._giving_way and len(self._backlog) < BACKLOG // 2 else WRITERS

    def record(
        self,
        controller: str,
        regarding: Object,
        type_: str,
        reason: str,
        action: str,
        note: str,
        related: Object | None = None,
    ) -> None:
        other = _reference(related) if related is not None else None
        subject = _Subject(controller, _reference(regarding), other, type_, reason, action, note)
        now = self._last_ns = max(time.time_ns(), self._last_ns + 1)  # it makes the name unique
        if reason == "Scheduled":  # a pod is bound once, so this begins no series
            series = _Series(subject, now, now)
        elif (known := self._recent.get(subject)) is not None:
            series = known
            series.count += 1
            series.last_ns = now
        else:
            series = self._recent[subject] = _Series(subject, now, now)
            if len(self._recent) > _REMEMBERED:
                self._recent.popitem(last=False)
        self._enqueue(series)

    def _enqueue(self, series: _Series) -> None:
        if series.queued:
            return
        if len(self._backlog) >= BACKLOG:
            self.dropped += 1
            return
        series.queued = True
        self._backlog.append(series)
        self._staff()

    def _staff(self) -> None:
        for _ in range(min(len(self._backlog), self._max_writers - len(self._writers))):
            if not self._lifetime.stopping:
                writer = self._lifetime.spawn("Event writer", self._write_all())
                self._writers.add(writer)

    async def _flush(self) -> None:
        self.give_way(False)
        if self._writers:
            await asyncio.wait(self._writers, timeout=FLUSH_SECONDS)

    async def _write_all(self) -> None:
        try:
            while self._backlog and len(self._writers) <= self._max_writers:
                series = self._backlog.popleft()
                written = await self._write_with_retries(series)
                series.queued = False
                if written and series.written < series.count:
                    self._enqueue(series)
        finally:
            self._writers.discard(asyncio.current_task())

    async def _write_with_retries(self, series: _Series) -> bool:
        backoff = Backoff()
        for tries_left in range(_TRIES - 1, -1, -1):
            try:
                await self._write(series)
                return True
            except NotLeader:
                raise
            except Exception as error:
                if tries_left and isinstance(error, KubeError) and may_pass(error):
                    await backoff.sleep()
                    continue
                # A namespace that is being deleted refuses Events, which is no news.
                level = logging.DEBUG if "being terminated" in str(error) else logging.WARNING
                if str(error) != self._last_problem:
                    about = series.subject.regarding
                    log.log(
                        level, "dropping Events, as of %s %s: %s", about.kind, about.name, error
                    )
                self._last_problem = str(error)
                break
        self.dropped += 1
        return False

    async def _write(self, series: _Series) -> None:
        subject, count = series.subject, series.count
        name = f"{subject.regarding.name[:236].rstrip('.-')}.{series.first_ns:x}"
        events = (
            f"/apis/events.k8s.io/v1/namespaces/{subject.regarding.namespace or 'default'}/events"
        )
        event: dict[str, Any] = {}
        if count > 1:
            event["series"] = {"count": count, "lastObservedTime": micro_time(series.last_ns / 1e9)}
        if series.written:
            with suppress(NotFound):  # Events expire
                await self._client.request(
                    "PATCH", f"{events}/{name}", event, content_type=Patch.MERGE.value
                )
                series.written = count
                return
        event.update(
            metadata={"name": name},
            eventTime=micro_time(series.first_ns / 1e9),
            reportingController=subject.controller,
            reportingInstance=f"{subject.controller}-{self._host}"[:128],
            regarding=subject.regarding,
            related=subject.related,
            type=subject.type,
            reason=subject.reason,
            action=subject.action,
            note=_shorten(subject.note),
        )
        with suppress(Conflict):  # an earlier try got through
            await self._client.request("POST", events, event)
        series.written = count


def _reference(obj: Object) -> _Reference:
    meta = obj.metadata
    return _Reference(obj.API_VERSION, obj.KIND, meta.name, meta.namespace, meta.uid)


def _shorten(note: str) -> str:
    data = note.encode(errors="replace")
    if len(data) > _NOTE_BYTES:
        data = data[: _NOTE_BYTES - 4] + b" ..."
    return data.decode(errors="ignore")
