"""Copies records to the history database, on a thread, and never holds up scheduling."""

import asyncio
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from moorage.history.records import PodRecord
from moorage.lifetime import Lifetime, in_thread
from moorage.live.driver import Driver
from moorage.live.options import Options
from moorage.live.recording import ENDED_KEPT, Recording
from moorage.objects.duration import parse_long_duration
from moorage.objects.errors import InputError, MoorageError
from moorage.web.metric_lines import metric_family

if TYPE_CHECKING:
    from moorage.history.database import Database

log = logging.getLogger(__name__)

MOST_ENDED_UNWRITTEN = 100_000
_BATCH = 1000
_PAUSE_SECONDS = 1.0
_HEARTBEAT_SECONDS = 3.0
_LONGEST_PAUSE_SECONDS = 8.0
_STUCK_SECONDS = 10.0
_WRITE_SECONDS = 30.0
_PRUNE_SECONDS = 3600.0


def open_history(options: Options) -> tuple["Database | None", float]:
    """The database, not yet connected to, and the retention. Raises InputError."""
    try:
        retention = parse_long_duration(options.history_retention)
    except ValueError as error:
        raise InputError(f"--history-retention: {error}") from None
    if not options.history:
        return None, retention
    from moorage.history.database import Database

    return Database(options.history, creates=not options.shadow), retention


class Archive(Collector):
    """Every copy of the scheduler collects what is to be written. Only the leader is started."""

    def __init__(
        self,
        database: "Database",
        recording: Recording,
        driver: Driver,
        scheduler: str,
        retention: float,
    ) -> None:
        self._database, self._recording, self._driver = database, recording, driver
        self._scheduler, self._retention = scheduler, retention or math.inf
        self._present: dict[str, PodRecord] = {}
        self._ended: OrderedDict[str, PodRecord] = OrderedDict()
        """These two are the backlog. The first is no larger than the cluster."""
        self._dropped = 0
        self._swept_at_dropped = -1
        """Until it equals `_dropped`, the database may hold pods as running that have gone."""
        self._leading = False
        self._problem = ""
        self._busy_since = math.inf
        self._seen = self._pruned = -math.inf
        recording.on_change = self._changed

    def _changed(self, record: PodRecord) -> None:
        if record.ended is None:
            self._present[record.uid] = record
            return
        self._present.pop(record.uid, None)
        if record.ended > self._driver.now() - self._retention:
            self._ended[record.uid] = record
        # A standby keeps the latest, which its leader may not have written yet.
        if len(self._ended) > (MOST_ENDED_UNWRITTEN if self._leading else ENDED_KEPT):
            self._ended.popitem(last=False)
            self._dropped += self._leading

    def start(self, lifetime: Lifetime) -> None:
        self._leading = True
        log.info("recording the history in %s", self._database.shown)
        lifetime.defer("the last of the history", self._last_flush)
        lifetime.spawn("history", self._keep())

    async def _last_flush(self) -> None:
        """No standby can take over until this is done, so it does not wait for what hangs."""
        if self._is_stuck():
            left = len(self._present) + len(self._ended)
            log.error("%s does not answer; %d records are unwritten", self._database.shown, left)
        else:
            await self._flush()

    async def _keep(self) -> None:
        pause = _PAUSE_SECONDS
        while True:
            try:
                await self._flush()
                await self._prune()
                if self._problem:
                    log.info("writing the history to %s again", self._database.shown)
                self._problem, pause = "", _PAUSE_SECONDS
            except Exception as error:  # scheduling does not depend on the history
                if str(error) != self._problem:
                    ours = not isinstance(error, MoorageError)
                    log.error("cannot write the history yet: %s", error, exc_info=ours)
                self._problem = str(error) or repr(error)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause)

    async def _flush(self) -> None:
        database, dropped = self._database, self._dropped
        if self._swept_at_dropped != dropped:  # before `seen` moves on, which dates their ends
            await self._driver.caught_up()
            known, outcomes = {*self._recording.present, *self._ended}, {**self._recording.undated}
            await self._call(partial(database.close_others, self._scheduler, known, outcomes))
            self._swept_at_dropped = dropped
        now, left = self._driver.now(), len(self._present) + len(self._ended)
        beats = self._recording.present and now >= self._seen + _HEARTBEAT_SECONDS
        if not (left or beats):
            return
        while left > _BATCH:
            await self._write(None)
            left -= _BATCH
        whole = len(self._ended) <= _BATCH and self._dropped == dropped
        await self._write(now if whole else None)
        self._seen = now

    async def _write(self, seen: float | None) -> None:
        """A record leaves the backlog only once it is stored as it now is."""
        batch = list(islice(self._ended.values(), _BATCH))
        batch += islice(self._present.values(), _BATCH - len(batch))
        copies = [copy(record) for record in batch]
        # One that gets through late does no harm, and another connection may do better.
        await self._call(
            partial(self._database.write, self._scheduler, copies, seen), _WRITE_SECONDS
        )
        for record, written in zip(batch, copies, strict=True):
            if record == written:
                (self._present if record.ended is None else self._ended).pop(record.uid, None)

    async def _prune(self) -> None:
        now = self._driver.now()
        if self._retention < math.inf and now >= self._pruned + min(
            _PRUNE_SECONDS, self._retention
        ):
            began = time.monotonic()
            while await self._call(
                partial(self._database.prune, now - self._retention), _WRITE_SECONDS
            ):
                if time.monotonic() > began + _PAUSE_SECONDS:
                    return  # for now, so that new records do not wait
            self._pruned = now

    async def _call(
        self, work: Callable[[], bool | None], timeout: float | None = None
    ) -> bool | None:
        def noting_its_end() -> bool | None:
            try:
                return work()
            finally:
                self._busy_since = math.inf

        self._busy_since = min(self._busy_since, time.monotonic())
        try:
            return await asyncio.wait_for(in_thread(noting_its_end), timeout)
        except TimeoutError:
            raise MoorageError(f"{self._database.shown}: no answer within {timeout:g} s") from None

    def _is_stuck(self) -> bool:
        return time.monotonic() > self._busy_since + _STUCK_SECONDS

    def collect(self) -> Iterator[Metric]:
        up = not (self._problem or self._is_stuck())
        backlog = len(self._present) + len(self._ended)
        figures = (
            ("up", "0 while the history cannot be written.", up),
            ("backlog", "Pods' records that are still to be written.", backlog),
            ("dropped_total", "Pods' records that a full backlog lost.", self._dropped),
        )
        for name, text, value in figures if self._leading else ():
            yield metric_family(f"moorage_history_{name}", text, "", {(): value})
