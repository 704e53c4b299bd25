"""`moorage queue`, on files, on a cluster and on a running scheduler."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from moorage.cli import main
from moorage.explain.forecast.forking import on_a_copy
from moorage.jobs.limits import KUEUE_MAXIMUM
from moorage.web import forecasts
from tests.support import manifests, sandbox
from tests.support.builders import in_queue, pod
from tests.support.readers import serving, two_teams


def on_files(capfd, *args):
    with pytest.raises(SystemExit) as stopped:
        main(["queue", *map(str, args)])
    return stopped.value.code or 0, "".join(capfd.readouterr())


def test_on_files(tmp_path, capfd):
    status = {"phase": "Running", "startTime": "2026-01-05T08:00:00Z"}
    path = manifests.write(
        tmp_path / "dump.yaml",
        manifests.node("a"),
        manifests.pod("busy", cpu=4, nodeName="a", activeDeadlineSeconds=3600, status=status),
        *manifests.gang("train", 2, cpu=2),
        manifests.pod("last", cpu=4),
    )
    train, last = json.loads(on_files(capfd, path, "-o", "json")[1])["jobs"]
    expected = {"job": "default/train", "position": 1, "pods": 2, "basis": "limits"}
    assert train.items() >= (expected | {"expected_start": "2026-01-05T09:00:00Z"}).items()
    assert (last["job"], last["expected_start"], last["basis"]) == ("default/last", None, None)
    code, text = on_files(capfd, path)
    assert code == 0 and "default/train  2     2026-01-05 09:00 (in 1h00m)  limits" in text
    assert on_files(capfd)[0] == on_files(capfd, path, "--server", "127.0.0.1:1")[0] == 2


def running_job(name, meta=None, **spec):
    """The Job began at 8, and its pod at half past."""
    status = {"startTime": "2026-01-05T08:00:00Z"}
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "controller": True}
    running = {"phase": "Running", "startTime": "2026-01-05T08:30:00Z"}
    return (
        manifests.workload("Job", name, meta=meta, status=status, **spec),
        manifests.pod(
            "busy", cpu=4, nodeName="a", status=running, meta={"ownerReferences": [owner]}
        ),
    )


@pytest.mark.parametrize(
    "said",
    [
        {"activeDeadlineSeconds": 3600},
        {"meta": {"labels": {KUEUE_MAXIMUM: "3600"}}},
        {"meta": {"labels": {KUEUE_MAXIMUM: "3600"}}, "activeDeadlineSeconds": 9999},
    ],
)
def test_a_jobs_limit_runs_from_the_jobs_own_start(tmp_path, capfd, said):
    hasty = manifests.workload("Job", "hasty", activeDeadlineSeconds=60)
    patient = manifests.workload("Job", "patient", activeDeadlineSeconds=7200)
    objects = manifests.node("a"), *running_job("old", **said), hasty, patient
    found = json.loads(
        on_files(capfd, manifests.write(tmp_path / "f.yaml", *objects), "-o", "json")[1]
    )
    assert [(job["expected_start"], job["expected_end"]) for job in found["jobs"]] == [
        (None, None),
        ("2026-01-05T09:00:00Z", "2026-01-05T10:30:00Z"),
    ]
    assert "default/hasty-0: the Job's deadline comes before its start" in found["warnings"][-1]


@pytest.mark.parametrize(
    ("labels", "policy"), [({KUEUE_MAXIMUM: "60"}, {}), ({}, {"activeDeadlineSeconds": 60})]
)
def test_a_training_jobs_limit_is_that_of_its_pods(tmp_path, capfd, labels, policy):
    workers = {"Worker": {"replicas": 2, "template": {"spec": manifests.pod_spec()}}}
    spec = {"pytorchReplicaSpecs": workers, "runPolicy": policy}
    job = manifests.manifest(
        "PyTorchJob", "t", "kubeflow.org/v1", meta={"labels": labels}, spec=spec
    )
    path = manifests.write(tmp_path / "f.yaml", manifests.node("a"), job)
    (found,) = json.loads(on_files(capfd, path, "-o", "json")[1])["jobs"]
    assert (found["pods"], found["expected_end"]) == (2, "2025-01-01T00:01:00Z")


async def test_many_viewers_cost_one_forecast_and_nobody_costs_none(monkeypatch):
    copies, real = [], forecasts.on_a_copy
    monkeypatch.setattr(forecasts, "on_a_copy", lambda *args: copies.append(1) or real(*args))
    monkeypatch.setattr(forecasts, "_LEAST_KEPT_SECONDS", 3600)
    world = two_teams().add(pod("free", labels=in_queue("b"), at=5))
    async with serving(world) as site:
        await site.json("/ws/v1/partitions")
        assert copies == []
        answers = await asyncio.gather(*(site.json("/moorage/v1/queue") for _ in range(20)))
        answers.append(await site.json("/moorage/v1/queue"))
    assert copies == [1] and all(each == answers[0] for each in answers)
    jobs = {job["job"]: (job["queue"], job["basis"]) for job in answers[0]["jobs"]}
    assert jobs == {"default/free": ("root.b", "limits"), "default/tune": ("root.a", None)}
    assert "free" not in world.placed


async def test_a_failed_forecast_is_an_error_and_the_scheduler_goes_on(monkeypatch, caplog):
    monkeypatch.setattr(forecasts, "Forecasting", None)
    async with serving(two_teams()) as site:
        answer = await site.ask("/moorage/v1/queue")
        assert answer.status == 500 and "the forecast failed" in await answer.text()
        assert "TypeError" in caplog.text and await site.json("/ws/v1/partitions")


@pytest.mark.parametrize(("limit", "status"), [("max", 200), (2**40, 200), (2**20, 500)])
async def test_no_copy_is_made_that_could_run_the_container_out_of_memory(
    monkeypatch, tmp_path, limit, status
):
    (path := tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr("moorage.explain.forecast.forking._MEMORY_LIMIT", path)
    async with serving(two_teams()) as site:
        answer = await site.ask("/moorage/v1/queue")
        assert (answer.status, "memory limit" in await answer.text()) == (status, status == 500)


async def test_a_cluster_and_its_scheduler_give_one_answer(cluster):
    async def queue(*flags):
        command = [sys.executable, "-m", "moorage", "queue", "-o", "json", *flags]
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        return json.loads((await process.communicate())[0])

    await cluster.apply(sandbox.node("n1", cpu="2"))
    await cluster.start_kubelet()
    moorage = await cluster.run_moorage()
    await cluster.apply(sandbox.pod("busy", "2", activeDeadlineSeconds=3600))

    async def started():
        return (await cluster.pods())["default/busy"].status.start_time

    start = await sandbox.eventually(started)
    await cluster.apply(sandbox.pod("next", "2"))
    await cluster.wait_unscheduled("default/next")
    for source in (("--server", moorage.url), ("--kubeconfig", cluster.write_kubeconfig())):
        (job,) = (await queue(*source))["jobs"]
        expected = type(start).fromisoformat(job["expected_start"])
        assert job["job"] == "default/next" and abs((expected - start).total_seconds() - 3600) <= 1
    await cluster.delete_pod("default/busy")
    await cluster.wait_bound("default/next")


async def test_a_copy_outlives_the_threads_of_a_plugins_grpc():
    server = grpc.server(ThreadPoolExecutor(1))
    with grpc.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}") as channel:
        server.start()
        grpc.channel_ready_future(channel).result(10)
        answers = [await on_a_copy(lambda: b"%d" % sum(range(10**6))) for _ in range(40)]
    server.stop(0)
    assert answers == [b"499999500000"] * 40
