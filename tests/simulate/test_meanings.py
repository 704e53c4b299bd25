"""No cell's meaning is guessed, and text stays text."""

from pathlib import Path

import pytest

from moorage.offline.simulation import trace

FILES = Path(__file__).parents[1] / "cases/files"
NODES = FILES / "nodes.csv"
PLAIN = "name,cpu,memory,"
TIMED = "name,cpu,memory,arrival,duration\n"


def names(result):
    (rows,) = result.placements.values()
    return [row[0] for row in rows[1:]]


def test_the_default_policy_is_productions(simulate):
    assert simulate(NODES, FILES / "jobs-date-iso.csv").run["policy"] == "default"


def test_a_name_is_text_whatever_it_looks_like(simulate):
    assert names(simulate(NODES, FILES / "jobs-hash-id.csv")) == ["#101", "#102", "j3"]
    pods = "name,cpu,memory\n# by hand, in March, 2025\nnull,1,1Gi\nNA,1,1Gi\n"
    assert names(simulate(NODES, pods)) == ["null", "NA"]


def test_no_formula_is_written(simulate):
    assert [each[:3] for each in names(simulate(NODES, FILES / "jobs-formula.csv"))] == [
        "'=1",
        "'@S",
        "'=H",
    ]
    result = simulate("name,cpu,memory\n+n,8,8Gi\n", "name,cpu,memory\n-a;=b,1,1Gi\n")
    assert result.placements["default-1"][1] == ["'-a;'=b", "'+n", ""]


def test_a_queue_is_one_however_it_is_spelt(simulate):
    assert {*simulate(NODES, FILES / "jobs-queue-case.csv").run["queues"]} == {
        "research",
        "product",
    }
    assert len(simulate(NODES, f"{PLAIN}queue\na,1,1Gi,x\nb,1,1Gi,Root.X\n").run["queues"]) == 1


@pytest.mark.parametrize(
    ("pods", "cause"),
    [
        (FILES / "jobs-date-serial.csv", "looks like a spreadsheet's day number"),
        (FILES / "jobs-mixed-arrival.csv", "but line 2 has a date"),
        (f"{TIMED}a,1,1Gi,20260304,60\n", "a date without dashes"),
        (f"{TIMED}a,1,1Gi,0,0.0416666667\nb,1,1Gi,0,0.5\n", "fraction of a day"),
        (f"{TIMED}a,1,1Gi,2026-03-04T10:00Z,1\nb,1,1Gi,2026-03-04T10:00,1\n", "time zone"),
        (f"{PLAIN}pods\na,1,1Gi,1.500\n", "'1.500' is not a whole number"),
        ("name;cpu;memory;pods\na;1;1Gi;1.500\n", "'1.500' could be 1500"),
        ('name,cpu,memory\na,"1,500",1Gi\n', "'1,500' could be 1500"),
        (f"{PLAIN}gpu\na,1,1Gi,NaN\n", "'NaN' is not a number"),
        (f"{PLAIN}gpu\na,1,1Gi,n/a\n", "'n/a' is not a number"),
        (f"{PLAIN}pods\na,1,1Gi,#N/A\n", "is not a number"),
        (f"{PLAIN}queue\na,1,1Gi,x\nb,1,1Gi,x.\n", "spell them alike"),
        (f"{PLAIN}gang\na,1,1Gi,none\n", "could be a name or none"),
        (f"{PLAIN}GPU count\na,1,1Gi,8\n", "is it gpu?"),
        (f"{PLAIN}priorty\na,1,1Gi,8\n", "is it priority?"),
        ("name,cpu,memory\n#old,1,1Gi\n", "commented out"),
        ("name,cpu,memory\na,500M,1Gi\n", "not a number of CPUs"),
        ("name,cpu,memory\na,1,1Gi\ntotal,4,1Gi\n", "is not the sum"),
    ],
)
def test_a_doubtful_cell_is_refused_with_the_cause(simulate, pods, cause):
    result = simulate(NODES, pods)
    assert result.code == 2 and cause in result.err and ": line " in result.err


def test_a_unit_settles_that_numbers_are_seconds(simulate):
    assert simulate(NODES, f"{TIMED}a,1,1Gi,46085s,1\nb,1,1Gi,46095,1\n").run["makespan"] == 11


def test_too_many_rows_are_refused_before_any_cell_is_read(simulate, monkeypatch):
    monkeypatch.setattr(trace, "MAX_PODS", 5)
    assert "the limit is 5 pods" in simulate(NODES, "name,cpu,memory\n" + "a,x,x\n" * 9).err


def test_a_trace_that_outlasts_the_calendar_is_refused(simulate):
    result = simulate(NODES, f"{TIMED}a,1,1Gi,0,1\nb,1,1Gi,9000000000,1\n", "--speed", 0.001)
    assert "7,000 years" in result.err
