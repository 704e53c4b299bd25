"""CSV as people save it reads like a clean file, or the message names the line and column."""

import pytest

from moorage.objects.errors import InputError
from moorage.offline.simulation.trace import Machine, read_jobs, read_nodes
from moorage.plugins.gpu_packing.mix import Demand, Shape

GI = 2**30
CLEAN = (
    "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
    "é,12500,16384,1,460,T4|A10\n"
    "b,1000,1024,2,1000,\n"
)
ROWS = [line.split(",") for line in CLEAN.splitlines()]
EXPECTED = [
    ("é", Shape(Demand(12500, 16 * GI, 0, 460), ("A10", "T4"))),
    ("b", Shape(Demand(1000, GI, 2, 0))),
]
JOBS = "name,cpu,memory,gpu,arrival,duration,pods,gang,queue,priority\n"


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        path = tmp_path / "in.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return saved


def ignore(warning):
    pass


def joined(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "reordered": joined(row[::-1] for row in ROWS),
    "other case": CLEAN.replace("cpu_milli", "CPU Milli").replace("name", "NAME"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,,\n\n"),
    "a title": "Pods, by name\n\n" + CLEAN,
    "sep=": "sep=;\n" + CLEAN.replace(",", ";"),
    "quoted": joined([f'"{cell}"' for cell in row] for row in ROWS),
    "spaces": CLEAN.replace(",", " , "),
    "empty columns": joined(["", *row, "", ""] for row in ROWS),
    "a short row": CLEAN.removesuffix(",\n"),
    "a repeated header": joined([*ROWS[:2], ROWS[0], ROWS[2]]),
    "floats": CLEAN.replace(",1,460", ",1.0,460.0"),
    "thousands": CLEAN.replace("12500", '"12,500"').replace("16384", "16 384"),
    "plain units": "job;cpus;mem;gpus;model\né;12,5;16 GiB;0,46;A10 | T4\nb;1000m;1Gi;2;n/a\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_like_the_clean_file(saved, form):
    jobs = read_jobs(saved(FORMS[form]), pytest.fail).jobs
    assert [(job.name, job.members[0].shape) for job in jobs] == EXPECTED


def test_other_columns_are_labels_with_a_warning(saved):
    warnings = []
    path = saved("sn,cpu_milli,memory_mib,gpu,model,Disk\nn,8000,1024,2,T4,ssd\n")
    assert read_nodes(path, warnings.append) == [Machine("n", 8000, GI, 2, "T4", {"disk": "ssd"})]
    assert "read as labels: Disk" in warnings[0]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("1.5", 1.5), ("1h30m", 5400), ("1:30:00", 5400), ("2-00:00:10", 172810)],
)
def test_durations(saved, text, seconds):
    (job,) = read_jobs(saved(f"{JOBS}a,1,1Gi,0,1970-01-02 01:00:00+01:00,{text}\n"), ignore).jobs
    assert (job.arrival, job.duration) == (86400, seconds)


def test_rows_of_one_gang_are_one_job_that_arrives_with_its_last_member(saved):
    text = f"{JOBS}driver,1,1Gi,0,5,60,,g,q,-3\nworker,2,1Gi,1,9,50,3,g,q,-3\n"
    (job,) = read_jobs(saved(text), ignore).jobs
    assert (job.arrival, job.duration, job.queue, job.priority) == (9, 60, "q", -3)
    assert [each.name for each in job.members] == ["driver", *3 * ["worker"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1, column 1: found no header"),
        (b"PK\x03\x04", "is a workbook"),
        (joined(ROWS[:1]), "line 1: there are no pods"),
        (CLEAN.replace("cpu_milli", "cpu_mili"), "line 1: there is no column cpu_milli or cpu"),
        (CLEAN.replace("gpu_spec", "Name"), "line 1, column 6 (Name): says the same as column 1"),
        ("Title\n\n" + CLEAN.replace("1024", "x"), "line 5, column 3 (memory_mib): 'x' is not a"),
        (CLEAN.replace("1024", "-4"), "line 3, column 3 (memory_mib): '-4' cannot be negative"),
        (CLEAN.replace("1024", "1e99"), "line 3, column 3 (memory_mib): is over the limit"),
        (CLEAN.replace("1024", ""), "line 3, column 3 (memory_mib): is empty"),
        (CLEAN.replace("2,1000", "2,500"), "line 3, column 5 (gpu_milli): must be 1000"),
        (CLEAN.replace("T4|A10", "T4,A10"), "line 2, column 7: has no heading"),
        (CLEAN + "c,1", "line 4, column 3 (memory_mib): the row ends"),
        (CLEAN.replace("T4|A10", '"T4'), "line 2, column 6: a quote is left open"),
        (CLEAN.replace("T4|A10", '"T4') + 'c"', "line 2, column 6 (gpu_spec): has a line break"),
        ("name;cpu;memory\na;1.500;1Gi\n", "line 2, column 2 (cpu): '1.500' could be 1500 or"),
        (f"{JOBS}a,1,16,0,0,1\n", "line 2, column 3 (memory): '16' is a number of bytes"),
        (f"{JOBS}a,1,1Gi,1.5,0,1\n", "line 2, column 4 (gpu): must be a share of one card"),
        (f"{JOBS}a,1,1Gi,0.0001,0,1\n", "line 2, column 4 (gpu): is under a thousandth"),
        (f"{JOBS}a,1,1Gi,0,01/02/2024 10:00,1\n", "line 2, column 5 (arrival): '01/02/2024"),
        (f"{JOBS}a,1,1Gi,0,0,\n", "line 2, column 6 (duration): is empty"),
        (f"{JOBS}a,1,1Gi,0,2025-03-01,1\nb,1,1Gi,0,,1\n", "line 3, column 5 (arrival): is empty"),
        (f"{JOBS}a,1,1Gi,0,0,1,2000000\n", "line 2, column 7 (pods): is over the limit"),
        (f"{JOBS}a,1,1Gi,0,0,1,,g,x\nb,1,1Gi,0,0,1,,g,y\n", "line 3, column 9 (queue): differs"),
    ],
    ids=lambda value: "" if "line " not in str(value) else value,
)
def test_a_wrong_file_is_refused_at_the_line_and_column(saved, content, message):
    with pytest.raises(InputError) as caught:
        read_jobs(saved(content), ignore)
    assert f"in.csv: {message}" in str(caught.value)


def test_two_nodes_of_one_name_are_refused(saved):
    with pytest.raises(InputError, match=r"line 3, column 1 \(name\): an earlier node"):
        read_nodes(saved("name,cpu,memory\na,1,1Gi\na,1,1Gi\n"), ignore)


def test_a_row_of_totals_is_not_a_node(saved):
    warnings = []
    (only,) = read_nodes(saved("name,cpu,memory\na,1,1Gi\nTotal,1,1Gi\n"), warnings.append)
    assert only.name == "a"
    assert "line 3 is left out" in warnings[0]
