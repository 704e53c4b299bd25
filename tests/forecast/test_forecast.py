"""When waiting jobs are expected to start, and on what basis."""

import os
import signal
import time

import msgspec
import pytest
from msgspec.structs import replace

from moorage import PodPlugin
from moorage.cli._queue_output import print_text
from moorage.explain.forecast.building import Forecasting
from moorage.explain.forecast.forking import on_a_copy
from moorage.objects.errors import MoorageError
from tests.support.builders import (
    GPU,
    START,
    in_queue,
    members,
    node,
    pod,
    pod_group,
    queues,
    stamp,
)
from tests.support.world import Waits, World


def forecast(world):
    forecasting = Forecasting(world.engine)
    for _ in forecasting.steps():
        pass
    return forecasting.result()


def seconds(moment):
    return moment and moment.timestamp() - START


def starts(world):
    found = forecast(world)
    assert found.warnings == []
    return {job.job.removeprefix("default/"): seconds(job.expected_start) for job in found.jobs}


def limited(name, limit, cpu=4, **more):
    return pod(name, cpu, activeDeadlineSeconds=limit, **more)


def gang(name, size, limit, minimum=None, **more):
    pods = members(name, size, cpu=4, activeDeadlineSeconds=limit, **more)
    return pod_group(name, minimum or size), *pods


def test_each_job_starts_when_the_limits_of_those_before_it_are_up():
    world = World(
        node("a"),
        node("b"),
        limited("short", 100, on="a"),
        limited("long", 1000, on="b"),
        *gang("wide", 2, 500, at=1),
        limited("too-long", 2000, at=2),
        limited("filler", 300, at=3),
    )
    found = forecast(world.run())
    assert [
        (job.position, job.job, job.pods, seconds(job.expected_start), seconds(job.expected_end))
        for job in found.jobs
    ] == [
        (1, "default/wide", 2, 1000, 1500),
        (2, "default/too-long", 1, 1500, 3500),
        (3, "default/filler", 1, 100, 400),
    ]
    wide = found.jobs[0]
    assert (wide.basis, wide.reserved, sorted(wide.nodes)) == ("limits", True, ["a", "b"])
    assert wide.requests == {"cpu": 8000} and "Insufficient cpu" in wide.reason
    ends = {job.job: seconds(job.expected_end) for job in found.running}
    assert ends == {"default/short": 100, "default/long": 1000}


def test_no_time_is_given_behind_a_pod_of_which_nothing_is_known():
    world = World(node("a"), limited("busy", 100, on="a"), pod("endless", 4), pod("last", 4, at=1))
    endless, last = forecast(world).jobs
    assert (seconds(endless.expected_start), endless.expected_end) == (100, None)
    assert (last.expected_start, last.basis, last.nodes) == (None, None, [])


@pytest.mark.parametrize(("now", "start"), [(90, 100), (110, 130), (500, None)])
def test_a_pod_that_has_outlived_its_limit_and_its_grace_has_no_known_end(now, start):
    world = World(node("a"), limited("busy", 100, on="a"), pod("next", 4), now=now)
    assert starts(world) == {"next": start}


def test_a_pod_that_is_being_deleted_leaves_on_time():
    going = pod("going", 4, on="a", meta={"deletionTimestamp": "2023-11-14T22:14:00Z"})
    assert starts(World(node("a"), going, pod("next", 4))) == {"next": 40}


def test_a_job_that_is_too_long_to_end_before_a_window_starts_after_it():
    said = {"moorage.dev/reserved-from": stamp(1000), "moorage.dev/reserved-until": stamp(2000)}
    booked = replace(node("a"), metadata=replace(node("a").metadata, annotations=said))
    found = forecast(World(booked, limited("long", 5000), limited("short", 500, at=1)))
    assert [seconds(job.expected_start) for job in found.jobs] == [2000, 10]
    assert [(each.nodes, seconds(each.end)) for each in found.windows] == [(["a"], 2000)]


def test_a_pod_with_no_limit_is_taken_to_last_as_its_owners_did():
    world = World(node("a"), pod("earlier", 4)).run(300).finish("earlier")
    stranger = pod("stranger", 4, at=310, namespace="other")
    world.add(pod("busy", 4, at=308), limited("next", 50, at=309), stranger, pod("last", 4, at=310))
    found = forecast(world.run(100))
    assert [(job.basis, seconds(job.expected_end)) for job in found.running] == [("past_runs", 610)]
    assert [(seconds(job.expected_start), job.basis, job.end_basis) for job in found.jobs] == [
        (610, "past_runs", "limits"),
        (660, "past_runs", None),
        (None, None, None),
    ]


def test_quota_is_waited_for_like_nodes():
    team = {"name": "team", "resources": {"max": {"vcore": 4}}}
    jobs = [limited(f"p{n}", 100, at=n, labels=in_queue("team", f"p{n}")) for n in range(3)]
    world = World(node("a", 64), *jobs, queues=queues(team))
    assert starts(world) == {"p0": 10, "p1": 110, "p2": 210}


def test_queues_take_turns_in_the_line():
    def job(name, at):
        return pod(name, 4, at=at, labels=in_queue(name[0], name))

    jobs = [job(name, at) for at, name in enumerate(("a1", "a2", "a3", "b1", "b2"))]
    busy = pod("busy", 4, on="n", labels=in_queue("a"))
    world = World(node("n"), busy, *jobs, queues=queues({"name": "a"}, {"name": "b"})).run()
    assert list(starts(world)) == ["b1", "a1", "b2", "a2", "a3"]
    assert world.engine.view.recount() == []


def test_priority_orders_the_line_and_gated_pods_come_last():
    gated = pod("gated", schedulingGates=[{"name": "wait"}], priority=9)
    world = World(
        node("a"),
        pod("busy", 4, on="a", priority=9),
        gated,
        pod("low", at=1),
        pod("high", at=2, priority=5),
    )
    assert list(starts(world)) == ["high", "low", "gated"]


@pytest.mark.parametrize(("owner", "start"), [("Job", 1140), (None, 140)])
def test_an_evicted_pod_comes_back_if_it_has_a_controller(owner, start):
    world = World(
        node("a"),
        limited("victim", 1000, on="a", priority=5, owner=owner),
        limited("urgent", 100, priority=9),
        pod("patient", 4),
    )
    assert starts(world) == {"urgent": 40, "patient": start}


def test_members_that_have_ended_count_towards_the_minimum_of_the_rest():
    world = World(node("a"), node("b"), *gang("g", 3, 100, minimum=2), pod("after", 4, at=1))
    assert starts(world) == {"g": 10, "after": 110}


def test_what_is_under_way_is_taken_to_succeed():
    world = World(node("a"), limited("first", 100), pod("second", 4, at=1), plugins=[Waits])
    world.answering = False
    assert starts(world.run()) == {"second": 110}


def test_a_plugin_filters_but_hears_of_no_placement_and_cannot_keep_it_going():
    heard = []

    class Picky(PodPlugin):
        def filter(self, pod, nodes):
            if pod.name == "broken":
                raise ValueError("a bug")

        def reserve(self, pod, node):
            heard.append(pod.name)

    world = World(node("a"), pod("broken"), pod("fine"), plugins=[Picky])
    assert (starts(world), heard) == ({"broken": None, "fine": 10}, [])


def test_a_pod_that_cannot_be_read_fails_only_itself():
    found = forecast(World(node("a", gpu=1), pod("odd", "lots"), pod("fine", gpu=1, at=1)))
    assert [(job.job, job.requests.get(GPU), job.basis) for job in found.jobs] == [
        ("default/fine", 1, "limits"),
        ("default/odd", None, None),
    ]


def test_a_forecast_that_is_cut_short_says_so():
    world = World(node("a"), *(limited(f"p{n}", 100, at=n) for n in range(3)))
    forecasting = Forecasting(world.engine)
    next(started for started in forecasting.steps() if started == 2)
    found = forecasting.result()
    assert [seconds(job.expected_start) for job in found.jobs] == [10, 110, None]
    assert "cut short" in found.warnings[0]


async def test_a_copy_changes_nothing_and_cannot_write_to_our_files(tmp_path):
    world = World(node("a"), limited("busy", 100, on="a"), pod("next", 4)).run()

    def work():
        os.write(file.fileno(), b"from the copy")
        return msgspec.json.encode(starts(world))

    with (tmp_path / "ours").open("wb") as file:
        assert msgspec.json.decode(await on_a_copy(work)) == {"next": 100}
    assert (tmp_path / "ours").read_bytes() == b""
    assert world.engine.now == START + 10 and list(world.run().placed) == ["busy"]


@pytest.mark.parametrize(
    ("work", "said"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: os._exit(3), "exit status 3"),
        (lambda: time.sleep(60), "took longer than 2 s"),
    ],
)
async def test_a_copy_that_fails_or_hangs_is_an_error(work, said):
    with pytest.raises(MoorageError, match=said):
        await on_a_copy(work, 2 if "longer" in said else None)


@pytest.mark.parametrize("properties", [{}, {"moorage.dev/usage-half-life": "1d"}])
def test_an_engine_that_has_taken_no_step_gives_the_same_order(properties):
    def order(stepped):
        teams = queues(*({"name": name, "properties": properties} for name in "ab"))
        running = [limited(f"r{n}", 900, 1, on="n", labels=in_queue("a")) for n in range(4)]
        pods = [limited(f"{q}{n}", 50, 1, labels=in_queue(q)) for q in "ab" for n in range(6)]
        world = World(node("n"), *running, *pods, queues=teams)
        return [job.job for job in forecast(world.run() if stepped else world).jobs]

    assert order(stepped=False) == order(stepped=True)
    assert order(stepped=False)[:4] == [f"default/b{n}" for n in range(4)]


async def test_a_plugin_that_ignores_children_fails_the_forecast_alone():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with pytest.raises(MoorageError, match="SIGCHLD"):
            await on_a_copy(bytes)
    finally:
        signal.signal(signal.SIGCHLD, before)


@pytest.mark.parametrize("grace", [0, 30])
def test_a_job_that_starts_by_evicting_names_its_victims(grace, capsys):
    running = gang("low", 2, 1000, on=["a", "b"], terminationGracePeriodSeconds=grace)
    found = forecast(World(node("a"), node("b"), *running, pod("high", 4, priority=9)))
    [job] = found.jobs
    assert (job.evicts, seconds(job.expected_start)) == (["default/low"], 10 + grace)
    print_text(found, False)
    said = "is expected to evict default/low" if grace else "starts now, by evicting default/low"
    assert said in " ".join(capsys.readouterr().out.split())


def test_a_job_that_can_never_start_is_last_in_the_line(capsys):
    world = World(node("a"), limited("runs", 100, on="a"), pod("vast", 9), pod("next", 4, at=1))
    found = forecast(world.run())
    assert [(job.position, job.job) for job in found.jobs] == [
        (1, "default/next"),
        (2, "default/vast"),
    ]
    print_text(found, False)
    out = " ".join(capsys.readouterr().out.split())
    assert "1 can never start" in out and "default/vast 1 never" in out
    assert "has no time" not in out
