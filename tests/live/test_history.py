"""Usage and history on a real API server, through crashes and a database that is down."""

import asyncio
import json
import signal
import time

import msgspec
import pytest

from moorage.history.database import Database
from moorage.history.questions import ask_history, ask_usage
from moorage.live.remembering import read_memory
from moorage.objects.errors import MoorageError
from moorage.objects.kinds import ConfigMap
from moorage.sandbox.nodes import RUN_SECONDS
from tests.support.live import SHORT_LEASE, metric, wait_metric
from tests.support.postgres import PASSWORD
from tests.support.sandbox import eventually, node, pod, priority_class

GPU = "nvidia.com/gpu"
# Pods are timed here by when we see them bound, on a machine that may stall.
SLACK_SECONDS = 4


def job(name, gpus=1, **fields):
    labels = {"queue": "root.all", "yunikorn.apache.org/username": name.partition("-")[0]}
    return pod(name, labels=labels, resources={GPU: str(gpus)}, **fields)


@pytest.fixture
async def queues(cluster, tmp_path):
    properties = {"moorage.dev/usage-half-life": "7d", "moorage.dev/priority-preemption": "true"}
    leaf = {"name": "all", "properties": properties | {"preemption.delay": "1ms"}}
    root = {"name": "root", "submitacl": "*", "queues": [leaf]}
    path = tmp_path / "queues.yaml"
    path.write_text(json.dumps({"partitions": [{"name": "default", "queues": [root]}]}))
    await cluster.apply(node("n", resources={GPU: "3"}))
    await cluster.start_kubelet()
    return "--queues", path


def read(url, question, **words):
    try:
        database = Database(url)
        try:
            return msgspec.to_builtins(question(words, time.time())(database))
        finally:
            database.close()
    except MoorageError as error:
        raise AssertionError(error) from None


def states(url):
    return {story["job"][8:]: story["state"] for story in read(url, ask_history)["jobs"]}


def recorded_seconds(url):
    return {
        use["name"]: use["hours"][GPU] * 3600 for use in read(url, ask_usage, by="user")["usage"]
    }


async def stored_seconds(cluster, after):
    async def written():
        memory = await read_memory(cluster.client, "default", "moorage")
        return memory if memory and memory.at > after else None

    memory = await eventually(written)
    return memory.at, {use.user: use.used[GPU] for use in memory.usage if use.user}


async def test_a_crash_loses_seconds_at_most(cluster, queues, tmp_path):
    url = f"sqlite:///{tmp_path}/history.db"
    flags = *queues, "--history", url
    first = await cluster.run_moorage(*flags)
    await cluster.apply(job("stays"), job("gone"), job("ends", annotations={RUN_SECONDS: "9"}))
    await cluster.wait_bound("default/stays", "default/gone", "default/ends")
    began = time.time()
    await stored_seconds(cluster, after=began + 5)
    await cluster.kill(first)
    killed = time.time()
    await cluster.delete_pod("default/gone")

    async def ended():
        return (await cluster.pods())["default/ends"].finished

    await eventually(ended)
    await cluster.run_moorage(*flags)
    at, stored = await stored_seconds(cluster, after=time.time() + 2)
    expected = {"stays": at - began, "gone": killed - began, "ends": 9}
    assert stored == pytest.approx(expected, abs=SLACK_SECONDS)
    assert recorded_seconds(url) == pytest.approx(expected, abs=SLACK_SECONDS)
    assert states(url) == {"stays": "running", "gone": "deleted", "ends": "succeeded"}

    await cluster.apply(job("gone-again", 3), job("newcomer", 3))
    await cluster.wait_unscheduled("default/newcomer")
    await cluster.delete_pod("default/stays")
    await cluster.wait_bound("default/newcomer")


async def test_a_failover_counts_nothing_twice(cluster, queues, postgres):
    url = postgres.new_database()
    flags = *queues, *SHORT_LEASE, "--history", url
    leader = await cluster.run_moorage(*flags)
    await cluster.apply(priority_class("high", 9), job("stays"), job("low", 2))
    await cluster.wait_bound("default/stays", "default/low")
    began = time.time()
    standby = await cluster.run_moorage(*flags)
    await stored_seconds(cluster, after=began + 5)
    await cluster.apply(job("urgent", 2, priorityClassName="high"))
    await cluster.wait_bound("default/urgent")
    swapped = time.time()
    await eventually(lambda: states(url).get("urgent") == "running")
    await leader.stop(signal.SIGKILL)
    await asyncio.sleep(SLACK_SECONDS + 1)  # use that only the standby sees
    await cluster.delete_pod("default/urgent")
    deleted = time.time()

    at, stored = await stored_seconds(cluster, after=deleted)
    await eventually(lambda: states(url)["urgent"] == "deleted")
    expected = {
        "stays": at - began,
        "low": 2 * (swapped - began),
        "urgent": 2 * (deleted - swapped),
    }
    assert stored == pytest.approx(expected, abs=SLACK_SECONDS)
    assert recorded_seconds(url) == pytest.approx(expected, abs=SLACK_SECONDS)
    (low,) = json.loads((await standby.get("/moorage/v1/history?job=default/low"))[1])["jobs"]
    assert [eviction["displaced_by"] for eviction in low["evictions"]] == ["default/urgent"]
    assert (low["state"], len(low["runs"])) == ("evicted", 1)


async def test_scheduling_goes_on_while_the_database_is_down(cluster, queues, postgres):
    url = postgres.new_database()
    postgres.stop()
    try:
        moorage = await cluster.run_moorage(*queues, "--history", url)
        await cluster.apply(job("brief", annotations={RUN_SECONDS: "0"}), job("stays"))
        await cluster.wait_bound("default/brief", "default/stays")
        await wait_metric(moorage, "moorage_history_up", 0)
        await wait_metric(moorage, "moorage_history_backlog", 2)
        status, page = await moorage.get("/moorage/v1/usage")
        assert status == 503 and PASSWORD not in page
    finally:
        postgres.start()
    await eventually(lambda: states(url) == {"brief": "succeeded", "stays": "running"})
    await wait_metric(moorage, "moorage_history_up", 1)
    assert await metric(moorage, "moorage_history_dropped_total") == 0
    assert PASSWORD not in moorage.process.log()


async def test_without_a_database_it_serves_the_recent_past(cluster, queues):
    stored = {"moorage.json": '{"version": 2}'}
    metadata = {"name": "moorage-usage", "namespace": "default"}
    await cluster.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": stored}
    )
    moorage = await cluster.run_moorage(*queues)
    await cluster.apply(job("ann", 2), job("bob", 2))
    await cluster.wait_unscheduled("default/bob")

    async def asked(*args):
        process = cluster.start_moorage(*args, "--server", moorage.url, "-o", "json")
        assert await process.wait() == 0
        return json.loads(process.log())

    jobs = await asked("history")
    assert {story["job"]: story["state"] for story in jobs["jobs"]} == {
        "default/ann": "running",
        "default/bob": "waiting",
    }
    usage = await asked("usage", "--step", "1h")
    assert usage["complete_since"] and len(usage["buckets"]) == 24
    assert [use["name"] for use in usage["usage"]] == ["root.all"]
    assert (await moorage.get("/moorage/v1/usage?since=soon"))[0] == 400
    assert await moorage.stop() == 0
    assert "it has version 2" in moorage.process.log()
    assert (await cluster.client.get(ConfigMap, "moorage-usage", "default")).data == stored
