"""The history in SQLite or PostgreSQL. Every method blocks, and may raise MoorageError."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict
from sqlalchemy import (
    ColumnElement,
    Double,
    Integer,
    and_,
    bindparam,
    case,
    cast,
    func,
    or_,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite

from moorage.history.connecting import Connector
from moorage.history.records import By, Outcome, PodRecord, Selection, Stretch
from moorage.history.tables import PODS, SCHEDULERS

_BATCH = 1000
_pod = PODS.c
_WITH_SCHEDULERS = PODS.outerjoin(SCHEDULERS, _pod.scheduler == SCHEDULERS.c.name)
_END = func.coalesce(_pod.ended, SCHEDULERS.c.seen)


def _greatest(one: Any, other: Any) -> ColumnElement[Any]:
    return case((one > other, one), else_=other)


_SEEN = (
    SCHEDULERS.update()
    .where(SCHEDULERS.c.name == bindparam("who"))
    .values(seen=_greatest(SCHEDULERS.c.seen, bindparam("now", type_=Double)))
)


class Database:
    complete_since = None

    def __init__(self, url: str, *, creates: bool = False) -> None:
        self._connector = Connector(url, creates=creates)
        self._insert: Any = sqlite.insert if self._connector.is_sqlite else postgresql.insert
        self.shown, self.close = self._connector.shown, self._connector.close

    # Writing

    def write(self, scheduler: str, records: Sequence[PodRecord], seen: float | None) -> None:
        """`seen` is a time up to which, with these, all has been written.

        A time that is stored stays. So a record may be written again, by anyone and in any order.
        """
        with self._connector.begin(writes=True) as connection:
            if records:
                rows = [{**asdict(record), "scheduler": scheduler} for record in records]
                connection.execute(self._merging(), rows)
            if (
                seen is not None
                and not connection.execute(_SEEN, {"who": scheduler, "now": seen}).rowcount
            ):
                connection.execute(SCHEDULERS.insert().values(name=scheduler, seen=seen))

    def _merging(self) -> Any:
        insert = self._insert(PODS)
        new = insert.excluded
        merged = {name: new[name] for name in ("scheduler", "requests", "outcome")}
        for name in ("started", "ended", "evicted"):
            merged[name] = func.coalesce(_pod[name], new[name])
        # What was true when it started beats what a later scheduler works out.
        for name in ("job", "job_uid", "queue", "user", "priority", "time_limit", "node"):
            merged[name] = case((_pod.started.is_(None), new[name]), else_=_pod[name])
        for name in ("displaced_by", "reason"):
            merged[name] = case((_pod.evicted.is_(None), new[name]), else_=_pod[name])
        return insert.on_conflict_do_update(
            index_elements=["uid"], set_=merged, where=_pod.ended.is_(None)
        )

    def close_others(
        self, scheduler: str, known: Container[str], outcomes: Mapping[str, Outcome]
    ) -> None:
        """Pods that went while nobody watched end when they were last seen."""
        open_ = and_(_pod.scheduler == scheduler, _pod.ended.is_(None))
        last_sign = func.coalesce(_pod.evicted, _pod.started, _pod.created)
        end = _greatest(func.coalesce(SCHEDULERS.c.seen, 0.0), last_sign)
        query = select(_pod.uid, end, _pod.evicted).select_from(_WITH_SCHEDULERS).where(open_)
        with self._connector.begin(writes=True) as connection:
            gone = [
                {"gone": uid, "ended": time, "outcome": "evicted" if evicted else "deleted"}
                | ({"outcome": outcomes[uid]} if uid in outcomes else {})
                for uid, time, evicted in connection.execute(query)
                if uid not in known
            ]
            if gone:
                connection.execute(PODS.update().where(_pod.uid == bindparam("gone")), gone)

    def prune(self, before: float) -> bool:
        """Delete some of the pods that ended before then, and return whether more may be left."""
        retired = select(SCHEDULERS.c.name).where(SCHEDULERS.c.seen < before)
        abandoned = and_(_pod.ended.is_(None), _pod.scheduler.in_(retired))
        old = select(_pod.uid).where(or_(_pod.ended < before, abandoned)).limit(_BATCH)
        with self._connector.begin(writes=True) as connection:
            return connection.execute(PODS.delete().where(_pod.uid.in_(old))).rowcount == _BATCH

    # Reading

    def jobs(self, selection: Selection, most: int | None) -> list[PodRecord]:
        present = or_(_pod.ended.is_(None), _pod.ended >= selection.since)
        chosen = select(_pod.job).where(present, _pod.created < selection.until, *_of(selection))
        if selection.job:
            chosen = chosen.where(or_(_pod.job == selection.job, _pod.pod == selection.job))
        names: dict[str, None] = {}
        with self._connector.begin() as connection:
            newest = chosen.order_by(_pod.created.desc()).execution_options(yield_per=_BATCH)
            with connection.execute(newest) as rows:
                for (name,) in rows:
                    names[name] = None
                    if len(names) == most:
                        break
            fields, jobs = select(*(_pod[n] for n in PodRecord.__struct_fields__)), list(names)
            batches = (jobs[start : start + _BATCH] for start in range(0, len(jobs), _BATCH))
            return [
                PodRecord(*row)
                for batch in batches
                for row in connection.execute(fields.where(_pod.job.in_(batch)))
            ]

    def stretches(self, selection: Selection, by: By, origin: float, step: float) -> list[Stretch]:
        start = _greatest(_pod.started, selection.since) - origin
        end = case((selection.until > _END, _END), else_=selection.until) - origin
        present = or_(_pod.ended.is_(None), _pod.ended > selection.since)
        runs = (
            select(
                *(_pod[by].label("name"), _pod.requests, start.label("start"), end.label("stop")),
                *(self._floor(start / step).label("first"), self._floor(end / step).label("last")),
            )
            .select_from(_WITH_SCHEDULERS)
            .where(_pod.started.is_not(None), present, _END.is_not(None), start < end)
            .where(*_of(selection))
            .subquery()
        ).c
        keys = runs.name, runs.requests, runs.first, runs.last
        sums = select(*keys, func.count(), func.sum(runs.start), func.sum(runs.stop))
        with self._connector.begin() as connection:
            return [Stretch(*row) for row in connection.execute(sums.group_by(*keys))]

    def _floor(self, value: Any) -> ColumnElement[int]:
        """SQLite's cast rounds towards zero, and PostgreSQL's to the nearest."""
        return cast(value if self._connector.is_sqlite else func.floor(value), Integer)


def _of(selection: Selection) -> list[ColumnElement[bool]]:
    below = _pod.queue.startswith(f"{selection.queue}.", autoescape=True)
    return [
        *([or_(_pod.queue == selection.queue, below)] if selection.queue else ()),
        *([_pod.user == selection.user] if selection.user else ()),
    ]
