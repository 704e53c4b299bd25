"""`simulate --forecast`."""

import csv
import json
import os
import random

import pytest

SEEDS = int(os.environ.get("MOORAGE_FORECAST_SEEDS", "9"))
ONE_NODE = "name,cpu,memory,gpu\nn,8,8Gi,8\n"


@pytest.fixture
def forecasts(simulate, tmp_path):
    def forecasts(nodes, pods, *flags):
        result = simulate(nodes, pods, "--forecast", "--jobs-out", tmp_path / "jobs.csv", *flags)
        assert result.code == 0, result.err
        return list(csv.DictReader((tmp_path / "jobs.csv").read_text().splitlines()))

    return forecasts


def random_queue(rng, name, gpus):
    choices = {
        "moorage.dev/strict-fifo": "true",
        "moorage.dev/interruptible": "true",
        "moorage.dev/priority-preemption": "true",
        "moorage.dev/min-run-time": "5m",
        "application.sort.policy": "fair",
    }
    bounds = {"guaranteed": gpus // 4, "max": gpus * 3 // 4}
    return {
        "name": name,
        "properties": {key: value for key, value in choices.items() if rng.random() < 0.25},
        "resources": {k: {"nvidia.com/gpu": n} for k, n in bounds.items() if rng.random() < 0.6},
    }


@pytest.mark.parametrize("seed", range(SEEDS))
def test_with_true_limits_and_no_later_arrivals_each_forecast_comes_true(forecasts, tmp_path, seed):
    rng, flags, last = random.Random(seed), [], 900
    count = rng.randint(4, 24)
    nodes = "name,cpu,memory,gpu\n" + "".join(f"n{n},64,512Gi,8\n" for n in range(count))
    pods = "name,arrival,duration,limit,queue,priority,pods,cpu,memory,gpu\n"
    for number in range(60):
        arrival = rng.choice([0, 300, 600]) if number < 30 else last
        seconds = rng.choice([600, 1200, rng.randint(60, 4000)])
        size, gpus = rng.choice([1, 1, 1, 2, 3, 4]), rng.choice([1, 2, 4, 8, 8])
        job = arrival, seconds, seconds, rng.choice("abc"), rng.choice([0, 0, 0, 5]), size
        pods += f"j{number},{','.join(map(str, job))},{rng.randint(1, 40)},8Gi,{gpus}\n"
    if seed % 3:
        children = [random_queue(rng, name, 8 * count) for name in "abc"]
        root = {"name": "root", "submitacl": "*", "queues": children}
        flags = ["--queues", tmp_path / "queues.yaml"]
        flags[1].write_text(json.dumps({"partitions": [{"name": "default", "queues": [root]}]}))
    rows = forecasts(nodes, pods, *flags)
    # `start` is that of a job's last run, and the forecast is of its first.
    judged = [row for row in rows if row["arrival"] == str(last) and row["evictions"] == "0"]
    assert [row["expected_start"] for row in judged] == [row["start"] for row in judged]
    assert len({row["start"] for row in judged}) > 2


def test_it_knows_limits_and_past_runs_but_no_duration(forecasts):
    pods = """name,arrival,duration,limit,user,cpu,memory,gpu
first,0,100,,ann,1,1Gi,8
nothing-known,10,50,500,bob,1,1Gi,8
by-limit,110,700,,ann,1,1Gi,8
by-past-runs,200,10,,bob,1,1Gi,8
"""
    rows = forecasts(ONE_NODE, pods)
    assert [(row["start"], row["expected_start"]) for row in rows] == [
        ("0", "0"),
        ("100", ""),
        ("150", "600"),
        ("850", "250"),
    ]


def test_it_needs_the_file_that_it_fills(simulate):
    result = simulate(ONE_NODE, "name,duration,cpu,memory,gpu\nj,1,1,1Gi,1\n", "--forecast")
    assert result.code == 2 and "--jobs-out" in result.err
