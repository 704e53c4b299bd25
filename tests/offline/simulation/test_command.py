"""`moorage simulate` on traces small enough to work out by hand."""

from pathlib import Path
from random import Random

import pytest

from bench.packing import recount
from moorage.offline.simulation.replay import inflated
from moorage.offline.simulation.trace import read_jobs

EXAMPLES = Path(__file__).parents[3] / "examples"
TRACE = EXAMPLES / "traces/nodes.csv", EXAMPLES / "traces/jobs.csv"
ONE_NODE = "name,cpu,memory,gpu,model\nn,16,64Gi,2,T4\n"
JOBS = "name,cpu,memory,gpu,arrival,duration,queue,priority,pods\n"
FIGURES = {"policy", "seed", "gpu_allocation", "cpu_allocation", "fragmentation", "pods"}
FIGURES |= {"unplaced", "fairness", "preemptions", "queues"}
TIMED = {"makespan", "large_jobs", "over_limit", "gpu_hours", "lost_gpu_hours"}
WAITS = {f"{of}_{n}" for of in ("wait", "completion") for n in ("mean", "p50", "p95", "p99", "max")}


def test_shares_are_not_pooled_across_cards(simulate):
    pods = "name,cpu,memory,gpu,model\n" + "a,1,1Gi,0.6,\n" * 3 + "b,1,1Gi,0.1,A10\nc,2,1Gi,0,\n"
    result = simulate(ONE_NODE, pods)
    assert result.placements["default-1"] == [
        ["trace_pod", "node", "cards"],
        ["a", "n", "0"],
        ["a", "n", "1"],
        ["a", "", ""],
        ["b", "", ""],
        ["c", "n", ""],
    ]
    assert set(result.json) == {"runs", "means", "warnings"}
    assert set(result.run) == FIGURES | {"gpu_demand"}
    expected = {"gpu_allocation": 0.6, "gpu_demand": 0.95, "cpu_allocation": 0.25}
    assert (expected | {"fragmentation": 0.4, "unplaced": 2}).items() <= result.run.items()
    assert "no node has the GPU model A10" in result.json["warnings"][0]


def test_waiting_allocation_and_fairness_over_time(simulate):
    run = simulate(ONE_NODE, f"{JOBS}a,8,1Gi,2,1000,100,x\nb,8,1Gi,1,1040,100,y\n").run
    assert set(run) == FIGURES | WAITS | TIMED
    assert (run["makespan"], run["gpu_allocation"], run["cpu_allocation"]) == (200, 0.75, 0.5)
    assert (run["wait_mean"], run["wait_max"], run["queues"]["y"]["wait_mean"]) == (30, 60, 60)
    assert run["fairness"] == pytest.approx((1 + 1 / 1.6) ** 2 / (2 * (1 + 1 / 1.6**2)))


def test_speed_shortens_gaps_and_not_durations(simulate):
    run = simulate(ONE_NODE, f"{JOBS}a,1,1Gi,2,0,100\nb,1,1Gi,2,400,100\n", "--speed", 10).run
    assert (run["wait_max"], run["makespan"]) == (60, 200)


def test_a_gang_starts_whole_or_not_at_all(simulate):
    jobs = f"{JOBS}a,1,1Gi,1,0,100\npair,1,1Gi,1,10,50,,,2\ntrio,1,1Gi,1,500,50,,,3\n"
    result = simulate(ONE_NODE, jobs)
    assert [row[1] for row in result.placements["default-1"][1:]] == ["n", "n", "n", "", "", ""]
    assert (result.run["wait_max"], result.run["unplaced"]) == (90, 3)


def test_a_timed_run_reserves_as_production_does(simulate, tmp_path):
    queues = tmp_path / "queues.yaml"
    queues.write_text(
        "partitions: [{name: default, queues: [{name: root, submitacl: '*', queues: [{name: a}]}]}]"
    )
    stream = "".join(f"s{index},1,1Gi,{25 * index},100,a\n" for index in range(40))
    jobs = f"name,cpu,memory,arrival,duration,queue\nbig,4,1Gi,80,100,a\n{stream}"
    run = simulate("name,cpu,memory\nn,4,64Gi\n", jobs, "--queues", queues).run
    assert run["wait_max"] == 175  # without a reservation, `big` waits for the stream to end


def test_an_evicted_job_starts_again_from_nothing(simulate):
    run = simulate(ONE_NODE, f"{JOBS}low,1,1Gi,2,0,100,,0\nhigh,1,1Gi,0.5,30,20,,9\n").run
    assert (run["preemptions"], run["unplaced"]) == (1, 0)
    assert run["makespan"] == pytest.approx(150, abs=2)  # a pod may have to sit out a backoff


def test_a_queue_waits_at_its_maximum_and_an_unknown_one_is_reported(simulate, tmp_path):
    (queues := tmp_path / "queues.yaml").write_text(
        "partitions: [{name: default, placementrules: [{name: provided}], queues: [{name: root, "
        "submitacl: '*', queues: [{name: x, resources: {max: {nvidia.com/gpu: 1}}}]}]}]"
    )
    jobs = JOBS + "a,1,1Gi,1,0,100,x\n" * 2 + "b,1,1Gi,0,0,100,typo\n"
    assert simulate(ONE_NODE, jobs).run["makespan"] == 100
    result = simulate(ONE_NODE, jobs, "--queues", queues)
    assert (result.run["makespan"], result.run["queues"]["typo"]["unplaced"]) == (200, 1)
    assert result.json["warnings"]


def test_alibabas_timestamps_count_only_when_asked_for(simulate):
    pods = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time\n"
    pods += "a,1000,1024,2,1000,0,10\nb,1000,1024,2,1000,20,30\n"
    assert simulate(ONE_NODE, pods).run["unplaced"] == 1
    assert simulate(ONE_NODE, pods, "--timed").run["unplaced"] == 0


@pytest.mark.parametrize("share", [0.3, 4])
def test_inflating_stops_just_short_of_the_demand(share):
    jobs = read_jobs(TRACE[1], pytest.fail).jobs
    wanted = share * sum(job.gpu_milli for job in jobs)
    chosen = inflated(jobs, wanted, Random(1))
    assert 0 <= wanted - sum(job.gpu_milli for job in chosen) < 16_000
    assert len(set(chosen)) == min(len(chosen), len(jobs))


def test_a_seed_repeats_and_gives_every_policy_the_same_arrivals(simulate):
    flags = "--inflate", 1.3, "--seeds", 2, "--policy", "random", "--policy", "BestFit"
    first, second = simulate(*TRACE, *flags), simulate(*TRACE, *flags)
    assert (first.json, first.placements) == (second.json, second.placements)
    order = {name: [row[0] for row in rows] for name, rows in first.placements.items()}
    assert order["random-1"] == order["best-fit-1"] != order["random-2"]
    shares = [run["gpu_allocation"] for run in first.json["runs"][:2]]
    assert first.json["means"]["random"]["gpu_allocation"] == pytest.approx(sum(shares) / 2)


def test_a_broken_policy_is_reported_with_its_line(simulate, tmp_path):
    (path := tmp_path / "broken.py").write_text(
        "import moorage\nclass B(moorage.PodPlugin):\n  def filter(self, pod, nodes): 1 / 0\n"
    )
    result = simulate(ONE_NODE, f"{JOBS}a,1,1Gi,1,0,100\n", "--policy", path)
    assert result.run["unplaced"] == 1
    assert "division by zero (broken.py, line 3)" in result.json["warnings"][0]


def test_requests_go_through_routing_policies(simulate):
    policies = "default", "random", EXAMPLES / "policies/long_prompts_apart.py"
    flags = [word for each in policies for word in ("--policy", each)]
    result = simulate(None, None, "--requests", EXAMPLES / "traces/requests.jsonl", *flags)
    default, random, example = result.json["runs"]
    assert " ".join(default) == (
        "policy seed requests refused ttft_p50 ttft_p90 ttft_p99 latency_p50 latency_p90 "
        "cache_hit_ratio output_tokens_per_second"
    )
    assert default["cache_hit_ratio"] > random["cache_hit_ratio"] + 0.1
    assert (example["requests"], example["refused"]) == (60, 0)


@pytest.mark.parametrize(
    ("files", "flags", "title"),
    [
        (TRACE, (), "Seconds of waiting"),
        (TRACE, ("--inflate", 1.3), "Fragmentation at the end"),
        ((None, None), ("--requests", EXAMPLES / "traces/requests.jsonl"), "Cache hit ratio"),
    ],
)
def test_a_table_and_a_plot(simulate, tmp_path, files, flags, title):
    result = simulate(*files, *flags, "-o", "text", "--plot", tmp_path / "plot.svg")
    assert result.out.startswith("Simulated")
    assert "%" in result.out.splitlines()[3]
    assert title in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--policy", "bets"), "is none of pack, fgd"),
        (("--policy", "missing.py"), "missing.py"),
        (("--policy", EXAMPLES / "policies/long_prompts_apart.py"), "defines no PodPlugin"),
        (("--inflate", 0), "a number above 0"),
        (("--inflate", 99999), "more pods than the limit"),
        (("--inflate", 1, "--timed"), "leaves out time"),
        (("--seeds", 2, "--placements", "one.csv"), "put {policy} and {seed} in the name"),
        (("--placements", "pods.csv"), "is an input"),
        (("--plot", "plot.bmp"), "must end in"),
        (("--plot", "nowhere/plot.png"), "there is no folder"),
    ],
)
def test_wrong_flags_are_refused_before_any_run(simulate, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    result = simulate(*(each.read_text() for each in TRACE), *flags)
    assert (result.code, result.out, result.placements) == (2, "", {})
    assert message in result.err


def test_pack_beats_the_papers_fgd_on_alibabas_trace(simulate, shared_data, tmp_path):
    nodes = shared_data / "gpu-trace/openb_node_list_gpu_node.csv"
    pods = shared_data / "gpu-trace/openb_pod_list_default.csv"
    run = simulate(nodes, pods, "--inflate", 1.3, "--policy", "pack").run
    assert recount(nodes, pods, tmp_path / "placements-pack-1.csv") == run["gpu_allocation"] > 0.959
    assert run["gpu_demand"] == pytest.approx(1.3, abs=0.002)
