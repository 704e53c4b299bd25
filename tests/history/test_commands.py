"""`moorage usage` and `moorage history` on a database."""

import json
import sqlite3
from pathlib import Path
from types import SimpleNamespace

import pytest

from moorage.cli import main
from moorage.history.database import Database
from moorage.objects.errors import InputError
from moorage.web.asking import _url
from tests.history.test_database import NOW, evicted_once
from tests.support.postgres import PASSWORD


@pytest.fixture
def moorage(capfd):
    def run(*args):
        with pytest.raises(SystemExit) as stopped:
            main([*map(str, args)])
        out, err = capfd.readouterr()
        return SimpleNamespace(code=stopped.value.code or 0, out=out, err=err)

    return run


@pytest.fixture
def url(tmp_path):
    url = f"sqlite:///{tmp_path}/history.db"
    Database(url, creates=True).write("moorage", evicted_once(), NOW)
    return url


def test_usage_as_a_table_and_as_csv(moorage, url, monkeypatch):
    assert "root.a  1.35" in moorage("usage", "--history", url).out
    monkeypatch.setenv("MOORAGE_HISTORY", url)
    day = "--since", "2026-01-05", "--until", "2026-01-06", "--step", "30m"
    assert moorage("usage", "--by", "user", "--user", "ann", *day, "-o", "csv").out.split() == [
        "from,user,nvidia.com/gpu,cpu,memory",
        "2026-01-05T00:00:00Z,ann,0.666667,0.333333,1.333333",
        "2026-01-05T00:30:00Z,ann,0.405556,0.202778,0.811111",
    ]


def test_history_tells_who_displaced_a_job(moorage, url):
    assert "succeeded (1 eviction, last by ml/urgent)" in moorage("history", "--history", url).out
    story = moorage("history", "--history", url, "--job", "ml/g-3").out.splitlines()
    assert [line[23:] for line in story[1:]] == [
        "submitted",
        "started on n0, n1, after waiting 2m",
        "2 pods evicted for ml/urgent. it is over its guarantee",
        "stopped, after running 16m",
        "started on n1, after waiting 8m",
        "succeeded, after running 17m",
    ]
    assert len(moorage("history", "--history", url, "-o", "csv").out.splitlines()) == 4


def test_simulate_replays_the_trace(moorage, url, tmp_path):
    nodes, trace = tmp_path / "nodes.csv", tmp_path / "trace.csv"
    nodes.write_text("name,cpu,memory,gpu\nn,8,64Gi,2\n")
    assert "is not a trace" in moorage("history", "--history", url, "--trace", nodes).err
    assert "Wrote 2 jobs" in moorage("history", "--history", url, "--trace", trace).err
    replayed = json.loads(moorage("simulate", "--nodes", nodes, "--pods", trace, "-o", "json").out)
    assert replayed["warnings"] == []
    assert (replayed["runs"][0]["pods"], replayed["runs"][0]["preemptions"]) == (3, 1)


def test_the_first_versions_database_opens(moorage, tmp_path):
    with sqlite3.connect(tmp_path / "old.db") as connection:
        connection.executescript(Path(__file__).with_name("version-1.sql").read_text())
    found = moorage("history", "--history", f"sqlite:///{tmp_path}/old.db", "-o", "json")
    assert [(job["job"], len(job["evictions"])) for job in json.loads(found.out)["jobs"]] == [
        ("ml/g", 0),
        ("ml/urgent", 0),
        ("ml/g", 1),
    ]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--since", "last week"], "--since: 'last week' is not a time"),
        (["--since", "2026-02-30"], "--since: '2026-02-30' is not a time"),
        (["--since", "1d", "--until", "2d"], "--since: '1d' is not before --until"),
        (["--step", "soon"], "--step: 'soon' is not a duration"),
        (["--step", "1s", "--since", "1d"], "buckets; the limit is 1,000"),
        (["--by", "team"], "--by: 'team' is none of queue, user, namespace"),
        (["--history", "history.db"], "'history.db' is not a database's URL"),
        (["--history", "sqlite://"], "cannot use 'sqlite://'"),
        (["--history", "sqlite:///no/such.db"], "the file no/such.db is missing"),
    ],
)
def test_bad_input_is_named(moorage, url, flags, problem):
    result = moorage("usage", "--history", url, *flags)
    assert (result.code, problem in result.err) == (2, True), result.err


@pytest.mark.parametrize(
    "text",
    [
        "mysql://me:hunter2@127.0.0.1/db",
        "postgresql://me:hunter2/db",
        "postgresql://me:hunter2@127.0.0.1:port/db",
        "postgresql://me:x@hunter2@127.0.0.1/db",
        "postgresql://127.0.0.1:99999/db?password=x@hunter2",
        "postgresql:/me:hunter2@127.0.0.1/db",
        "host=127.0.0.1 password=hunter2",
        "postgresql://me:hunter2%00@127.0.0.1/db",
    ],
)
@pytest.mark.parametrize("read", [Database, _url], ids=["--history", "--server"])
def test_a_bad_url_shows_no_password(read, text):
    with pytest.raises(InputError, match=r"^--(history|server): ") as refused:
        read(text)
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("words", [["usage"], ["history"], ["run"]])
def test_nor_does_one_that_lacks_its_flag(moorage, words):
    refused = moorage(*words, "postgresql://me:hunter2@127.0.0.1/db")
    assert refused.code == 2 and "postgresql://***@127.0.0.1/db" in refused.err
    assert "hunter2" not in refused.err


def test_a_file_that_cannot_be_looked_at_is_named(moorage):
    refused = moorage("usage", "--history", "sqlite:///" + "x" * 300)
    assert refused.code == 2 and "xxx: File name too long" in refused.err


def test_nor_does_a_refused_login(moorage, postgres):
    url = postgres.new_database()
    assert "holds no history" in (empty := moorage("usage", "--history", url)).err
    refused = moorage("usage", "--history", url.replace(PASSWORD, "hunter2"))
    assert refused.code == 1 and "authentication failed" in refused.err
    assert PASSWORD not in empty.err and "hunter2" not in refused.err
