"""Both databases, and the records in memory, give the same answers."""

import sqlite3
from dataclasses import dataclass
from itertools import count
from random import Random

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from moorage.history.connecting import Connector
from moorage.history.database import Database
from moorage.history.questions import ask_history, ask_trace, ask_usage
from moorage.history.recent import Recent
from moorage.history.records import PodRecord, encode_requests
from moorage.history.tables import METADATA, VERSION_TABLE
from moorage.objects.errors import MoorageError

GPU = "nvidia.com/gpu"
DAY = 1_767_571_200  # 2026-01-05
NOW = DAY + 36_000
_uids = count()


def record(name, created, started=None, ended=None, gpus=1, **fields):
    """Times are in seconds after DAY. It is a lone pod, unless it has a `job`."""
    uid, outcome = f"uid-{next(_uids)}", "" if ended is None else "succeeded"
    times = {"started": started, "ended": ended, "evicted": fields.pop("evicted", None)}
    usual = {
        "job": f"ml/{name}",
        "job_uid": "" if "job" in fields else uid,
        "queue": "root.a",
        "user": "ann",
        "node": "" if started is None else "n1",
        "requests": encode_requests({GPU: gpus, "cpu": 500, "memory": 2**31}),
        "outcome": "evicted" if times["evicted"] else outcome,
    }
    times = {key: time if time is None else DAY + time for key, time in times.items()}
    return PodRecord(uid, "ml", f"ml/{name}", DAY + created, **(usual | times | fields))


@pytest.fixture
def database(history_url):
    database = Database(history_url, creates=True)
    yield database
    database.close()


@dataclass
class Asked:
    database: Database
    records: list

    def __call__(self, question, **words):
        work = question(words, NOW)
        stored, held = (
            msgspec.to_builtins(work(source))
            for source in (self.database, Recent(self.records, NOW, 0.0))
        )
        for answer in (stored, held):
            answer.pop("complete_since", None)
        assert stored == held
        return stored


def holding(database, *records):
    database.write("moorage", records, NOW)
    return Asked(database, list(records))


def gpu_hours(answer):
    return {use["name"]: use["hours"][GPU] for use in answer["usage"]}


def test_usage_is_cut_to_the_time_asked_for(database):
    asked = holding(
        database,
        record("ended", 0, 3600, 10_800, gpus=2),
        record("runs", 0, 7200, queue="root.b.x", user="bob"),
        record("waits", 0, queue="root.c"),
    )
    assert gpu_hours(asked(ask_usage)) == {"root.b.x": 8, "root.a": 4}
    assert asked(ask_usage, by="user", user="ann")["usage"] == [
        {"name": "ann", "hours": {GPU: 4, "cpu": 1, "memory": 4}}
    ]
    between = {"since": "2026-01-05T03:30:00+01:00", "until": "6h"}
    assert gpu_hours(asked(ask_usage, **between)) == {"root.b.x": 1.5, "root.a": 1}
    assert gpu_hours(asked(ask_usage, queue="B")) == {"root.b.x": 8}
    assert gpu_hours(asked(ask_usage, queue="root._")) == {}


def test_buckets_equal_a_count_second_by_second(database):
    rng, records = Random(1), []
    for index in range(60):
        start = rng.randrange(0, 30_000, 100)
        end = rng.choice([None, start + rng.randrange(100, 6000, 100)])
        records.append(record(f"p{index}", 0, start, end, user=rng.choice(["ann", "bob"])))
    answer = holding(database, *records)(ask_usage, by="user", since="9h30m", step="1h")
    assert answer["buckets"][0::9] == ["2026-01-05T00:00:00Z", "2026-01-05T09:00:00Z"]
    for use in answer["usage"]:
        expected = [0.0] * 10
        for own in (each for each in records if each.user == use["name"]):
            for second in range(max(own.started, DAY + 1800), own.ended or NOW, 100):
                expected[(second - DAY) // 3600] += 100 / 3600
        assert use["series"][GPU] == pytest.approx(expected, abs=1e-5)


def evicted_once():
    why = {"evicted": 1000, "displaced_by": "ml/urgent", "reason": "it is over its guarantee"}
    return [
        *(record(f"g-{n}", 0, 100, 1030, job="ml/g", node=f"n{n}", **why) for n in (0, 1)),
        *(record(f"g-{n}", 1001, 1530, 2530, job="ml/g") for n in (2, 3)),
        record("urgent", 990, 1030, 1530, gpus=2, priority=5, time_limit=600, user="nobody"),
        *(record(f"g-{n}", 20_000, job="ml/g") for n in (0, 1)),
    ]


def test_a_jobs_story(database):
    asked = holding(database, *evicted_once())
    again, first = asked(ask_history, job="ml/g")["jobs"]
    assert (again["state"], again["wait_seconds"], again["runs"]) == ("waiting", 16_000, [])
    assert (first["state"], first["pods"], first["requests"][GPU]) == ("succeeded", 2, 2)
    assert (first["wait_seconds"], first["run_seconds"]) == (600, 1930)
    assert [(run["outcome"], run["nodes"], run["wait_seconds"]) for run in first["runs"]] == [
        ("evicted", ["n0", "n1"], 100),
        ("succeeded", ["n1"], 500),
    ]
    (eviction,) = first["evictions"]
    assert (eviction["displaced_by"], eviction["pods"]) == ("ml/urgent", ["ml/g-0", "ml/g-1"])
    assert asked(ask_history, job="ml/g-3")["jobs"] == [first]
    assert asked(ask_history, limit="1") == {"jobs": [again], "more": True}
    assert asked(ask_history, since="5h")["jobs"] == [again]


def test_a_trace_has_each_job_once(database):
    job = {"job": "ml/sweep", "job_uid": "uid"}
    lone = record("s-0", 5, 6, 50, evicted=40, **job), record("s-1", 41, 60, 90, **job)
    assert [
        ",".join(row) for row in holding(database, *evicted_once(), *lone)(ask_trace)["rows"]
    ] == [
        "ml/g,ml/g,2026-01-05T00:00:00Z,1000.0,root.a,ann,0,,2,500,2048,1",
        "ml/s-1,,2026-01-05T00:00:05Z,30.0,root.a,ann,0,,1,500,2048,1",
        "ml/urgent,,2026-01-05T00:16:30Z,500.0,root.a,,5,600,1,500,2048,2",
    ]


def test_writing_again_in_any_order_changes_nothing(database):
    ended = record("p", 0, 100, 3700, evicted=3690, displaced_by="ml/other", reason="why")
    running = msgspec.structs.replace(ended, ended=None, outcome="")
    by_a_standby = msgspec.structs.replace(ended, started=DAY + 101, displaced_by="", reason="")
    for late in (running, by_a_standby, running):
        database.write("moorage", [late], DAY + 4000)
    assert database.jobs(ask_history({}, NOW).keywords["selection"], None) == [ended]


def test_pods_that_went_unseen_end_when_they_were_last_seen(database):
    gone, done, runs = (record(name, 0, 0, user=name) for name in ("gone", "done", "runs"))
    database.write("moorage", [gone, done, runs], DAY + 3600)
    database.write("another", [record("theirs", 0, 0, user="theirs")], DAY + 7200)
    database.close_others("moorage", {runs.uid}, {done.uid: "failed"})
    database.write("moorage", [], NOW)
    used = msgspec.to_builtins(ask_usage({"by": "user"}, NOW)(database))
    assert gpu_hours(used) == {"runs": 10, "theirs": 2, "gone": 1, "done": 1}
    states = {job.user: job.state for job in ask_history({}, NOW)(database).jobs}
    assert states == {"gone": "deleted", "done": "failed", "runs": "running", "theirs": "running"}


def test_retention_spares_what_still_runs(database):
    database.write("retired", [record("abandoned", 0, 0)], DAY + 5)
    holding(database, record("old", 0, 0, 10), record("new", 0, 0, 30), record("runs", 0, 0))
    assert not database.prune(DAY + 20)
    assert [job.job for job in ask_history({}, NOW)(database).jobs] == ["ml/new", "ml/runs"]


def test_the_migrations_give_the_tables_that_we_use(history_url):
    connector = Connector(history_url, creates=True)
    with connector.begin() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, METADATA) == []
    connector.close()


def test_a_later_releases_database_is_left_alone(tmp_path):
    url = f"sqlite:///{tmp_path}/history.db"
    Database(url, creates=True).write("moorage", [], NOW)
    with sqlite3.connect(tmp_path / "history.db") as connection:
        connection.execute(f"UPDATE {VERSION_TABLE} SET version_num = '99'")
    with pytest.raises(MoorageError, match="has version 99, which needs a later Moorage"):
        Database(url, creates=True).write("moorage", [record("p", 0)], NOW)
