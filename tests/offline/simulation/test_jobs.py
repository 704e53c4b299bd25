"""Users, limits, and what a timed run says of each job."""

import json

import pytest

NODES = "name,cpu,memory,gpu\na,8,8Gi,2\nb,8,8Gi,2\n"
HEADER = "name,cpu,memory,gpu,pods,priority,arrival,duration,limit,user\n"


def test_each_job_is_written_and_measured(simulate, tmp_path):
    jobs = (
        "low,1,1Gi,2,2,0,1000,3600,,ann\n"
        "urgent,1,1Gi,1,1,9,2800,500,100,bob\n"
        "=never,1,1Gi,4,1,0,2900,5,UNLIMITED,\n"
    )
    run = simulate(NODES, HEADER + jobs, "--jobs-out", out := tmp_path / "jobs.csv").run
    assert out.read_text().splitlines() == [
        "job,queue,gpus,arrival,start,end,evictions,expected_start",
        "low,,4,1000,2900,6500,1,",
        "urgent,,1,2800,2800,2900,0,",
        "'=never,,4,2900,,,0,",
    ]
    assert (run["completion_mean"], run["completion_max"]) == (2800, 5500)
    assert (run["large_jobs"], run["large_wait_max"], run["over_limit"]) == (2, 1900, 1)
    assert run["lost_gpu_hours"] == 2
    assert run["gpu_hours"] == pytest.approx(6 + 100 / 3600)


def test_a_users_limit_applies(simulate, tmp_path):
    limit = {"limit": "each", "users": ["*"], "maxresources": {"nvidia.com/gpu": 1}}
    root = {"name": "root", "submitacl": "*", "queues": [{"name": "default", "limits": [limit]}]}
    queues = tmp_path / "queues.yaml"
    queues.write_text(json.dumps({"partitions": [{"name": "default", "queues": [root]}]}))
    jobs = "".join(f"j,1,1Gi,1,1,0,0,90,1h,{user}\n" for user in ("ann", "ann", "bob"))
    assert simulate(NODES, HEADER + jobs, "--queues", queues).run["wait_mean"] == 30


@pytest.mark.parametrize(
    ("pods", "problem"),
    [
        (HEADER + "j,1,1Gi,1,1,0,0,9,soon,ann\n", "column 9 (limit): 'soon' is not a time"),
        (HEADER + "j,1,1Gi,1,1,0,0,9,-5,ann\n", "column 9 (limit): '-5' cannot be negative"),
        ("name,cpu,memory\nj,1,1Gi\n", "--jobs-out needs a timed run"),
    ],
)
def test_bad_input(simulate, tmp_path, pods, problem):
    result = simulate(NODES, pods, "--jobs-out", tmp_path / "jobs.csv")
    assert result.code == 2
    assert problem in result.err
