"""Queues from end to end, through `moorage plan`."""

import json
import re
from pathlib import Path

import msgspec
import pytest

from moorage.cli import main
from tests.queues.harness import GPU, YK, document, pod, queue
from tests.support import manifests

OPEN = document(
    placementrules=[{"name": "provided", "create": True}, {"name": "user", "create": True}]
)


def node(name, cpu):
    return manifests.node(name, cpu=cpu, memory="256Gi", gpu=4)


def pods(prefix, count, path=None, **fields):
    made = (pod(f"{prefix}{n}", path, **{"created": 100 + n, **fields}) for n in range(count))
    return [{"apiVersion": "v1", "kind": "Pod", **msgspec.to_builtins(each)} for each in made]


def running(prefix, count, path, **fields):
    return pods(prefix, count, path, nodeName="n", **fields)


@pytest.fixture
def plan(tmp_path, capsys):
    """Gives the names of the pods placed and evicted, and the reasons of those pending."""

    def run(queues, *manifests, files=(), cpu=4):
        listed = {"apiVersion": "v1", "kind": "List", "items": [node("n", cpu), *manifests]}
        (tmp_path / "cluster.json").write_text(json.dumps(listed))
        (tmp_path / "queues.yaml").write_text(queues or "")
        flags = ["--queues", tmp_path / "queues.yaml"] if queues else []
        with pytest.raises(SystemExit) as ended:
            main([*map(str, ["plan", tmp_path / "cluster.json", *files, *flags, "-o", "json"])])
        printed = capsys.readouterr()
        assert ended.value.code == 0, printed.err
        result = json.loads(printed.out)
        placed, evicted, pending = (
            {key.partition("/")[2]: value for key, value in result[part].items()}
            for part in ("placed", "evicted", "pending")
        )
        return sorted(placed), sorted(evicted), pending

    return run


def test_a_full_cluster_is_shared_by_weight(plan):
    queues = document(queue("a", properties={"moorage.dev/weight": 3}), queue("b"))
    placed, _, _ = plan(queues, *pods("b", 8, "b"), *pods("a", 8, "a"), cpu=8)
    assert placed == ["a0", "a1", "a2", "a3", "a4", "a5", "b0", "b1"]


def test_quota_limits_and_acls_say_why(plan):
    limits = [{"users": ["*"], "maxapplications": 1}]
    queues = document(queue("a", most={"vcore": 1}), queue("b", limits=limits))
    placed, _, pending = plan(
        queues, *pods("a", 2, "a"), *pods("b", 2, "b", user="sue"), *pods("lost", 1, "absent")
    )
    assert placed == ["a0", "b0"]
    assert "queue root.a past its maximum of 1" in pending["a1"]
    assert "user sue in queue root.b is at its limit" in pending["b1"]
    assert "queue root.absent does not exist" in pending["lost0"]


def test_a_namespaces_annotation_is_its_queues_maximum(plan):
    metadata = {"name": "ml", "annotations": {YK + "namespace.quota": '{"cpu": "2"}'}}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
    built_in = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "yunikorn-configs"}}
    assert plan(None, namespace, built_in, *pods("p", 3, ns="ml"))[0] == ["p0", "p1"]


@pytest.mark.parametrize(("cpu", "placed"), [(4, []), (5, ["small0"])])
def test_strict_fifo_waits_only_for_what_a_node_could_hold(plan, cpu, placed):
    queues = document(queue("q", properties={"moorage.dev/strict-fifo": True}))
    waiting = *pods("big", 1, "q", cpu=cpu), *pods("small", 1, "q", created=200)
    assert plan(queues, *running("busy", 1, "q"), *waiting)[0] == placed


def test_reclaim_stops_at_both_guarantees(plan):
    queues = document(queue("a", guaranteed={"vcore": 3}), queue("b", guaranteed={"vcore": 2}))
    placed, evicted, _ = plan(queues, *running("b", 4, "b"), *pods("a", 4, "a"))
    assert (placed, evicted) == (["a0", "a1"], ["b2", "b3"])


@pytest.mark.parametrize("owner", ["a", "root.t.a"])
def test_a_borrower_is_not_started_only_to_be_evicted(plan, owner):
    guaranteed = queue("a", guaranteed={"vcore": 2})
    queues = document(queue("b"), guaranteed if owner == "a" else queue("t", guaranteed))
    waiting = *pods("b", 4, "b"), *pods("a", 2, owner, created=200)
    assert plan(queues, *waiting)[:2] == (["a0", "a1", "b0", "b1"], [])
    large = running("large", 1, "b", cpu=4)
    assert plan(queues, *large, *waiting)[:2] == (["a0", "a1", "b0", "b1"], ["large0"])


def test_a_guarantee_of_gpus_gives_no_precedence_to_pods_without_them(plan):
    queues = document(queue("a", guaranteed={GPU: 2}), queue("b"))
    assert plan(queues, *pods("a", 4, "a"), *pods("b", 4, "b"))[0] == ["a0", "a1", "b0", "b1"]


def test_between_equal_queues_the_older_pod_goes_first(plan):
    waiting = *pods("a", 1, "a", cpu=4, created=200), *pods("b", 1, "b", cpu=4)
    assert plan(document(queue("a"), queue("b")), *waiting)[0] == ["b0"]


def test_reclaim_frees_a_parents_quota_on_a_cluster_with_room(plan):
    top = queue("t", queue("a", guaranteed={"vcore": 1}), queue("b"), most={"vcore": 2})
    busy = *running("b", 2, "root.t.b"), *running("other", 1, "other")
    placed, evicted, _ = plan(document(top, queue("other")), *busy, *pods("a", 2, "root.t.a"))
    assert (placed, evicted) == (["a0"], ["b1"])


@pytest.mark.parametrize(("opted_in", "evicted"), [(False, []), (True, ["low3"])])
def test_priority_alone_evicts_only_where_a_leaf_opts_in(plan, opted_in, evicted):
    queues = document(queue("q", properties={"moorage.dev/priority-preemption": opted_in}))
    assert plan(queues, *running("low", 4, "q"), *pods("high", 1, "q", priority=9))[1] == evicted


@pytest.mark.parametrize(("least", "evicted"), [("1s", ["b3"]), ("5h", [])])
def test_a_plan_does_not_wait_out_a_minimum_run_time(plan, least, evicted):
    protected = queue("b", properties={"moorage.dev/min-run-time": least})
    queues = document(queue("a", guaranteed={"vcore": 1}), protected)
    assert plan(queues, *running("b", 4, "b"), *pods("a", 1, "a"))[1] == evicted


@pytest.mark.parametrize("standing", [{"created": 100}, {"created": 300, "priority": 9}])
def test_a_driver_keeps_its_turn_while_its_placeholders_are_made(plan, standing):
    groups = json.dumps([{"name": "all", "minMember": 2, "minResource": {"cpu": "2"}}])
    annotations = {YK + "task-groups": groups, YK + "task-group-name": "all"}
    driver = pods("driver", 1, cpu=2, annotations=annotations, **standing)
    assert plan(None, *driver, *pods("rival", 1, cpu=2, created=200))[:2] == (["driver0"], [])


@pytest.mark.parametrize(("racks", "started"), [("aaab", 0), ("aaaab", 4)])
def test_the_manuals_gang(plan, tmp_path, racks, started):
    page = (Path(__file__).parents[2] / "docs/gangs.md").read_text()
    (tmp_path / "job.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    machines = [node(f"m{n}", 8) for n in range(len(racks))]
    for machine, rack in zip(machines, racks, strict=True):
        machine["metadata"]["labels"] = {"example.com/rack": rack}
        machine["status"]["allocatable"][GPU] = 8
    assert len(plan(None, *machines, files=[tmp_path / "job.yaml"])[0]) == started


def test_a_lowered_maximum_evicts_the_newest(plan):
    over = queue("q", most={"vcore": 2}, properties={"quota.preemption.delay": "1m"})
    queues = document(over, preemption={"quotapreemptionenabled": True})
    busy = running("p", 4, "q", schedulerName="yunikorn")
    assert plan(queues, *busy) == ([], ["p2", "p3"], {})


def test_a_plan_ends_although_no_pod_is_small_enough_for_the_excess(plan):
    over = queue("q", most={"vcore": 2}, properties={"quota.preemption.delay": "1m"})
    queues = document(over, preemption={"quotapreemptionenabled": True})
    assert plan(queues, *running("p", 1, "q", cpu=4, schedulerName="yunikorn")) == ([], [], {})


@pytest.mark.parametrize(
    ("workload", "config_map", "count"),
    [
        ("acl-users", None, 2),
        ("gang-job-hard", None, 4),
        ("gang-job-soft", None, 2),
        ("mpijob", None, 3),
        ("preemption-high", "preemption", 10),
        ("preemption-normal", "preemption", 10),
        ("preemption-priorityclass", "preemption", 10),
        ("rule-username", None, 2),
        ("sleep-job", None, 50),
        ("sleep-pods", None, 3),
        ("tfjob", None, 6),
        ("user-info", None, 5),
    ],
)
def test_yunikorns_own_workloads_schedule(plan, shared_data, workload, config_map, count):
    folder = shared_data / "queues/valid"
    files = [folder / f"workloads/{workload}.yaml"]
    files += [folder / f"configmaps/{config_map}.yaml"] if config_map else []
    placed, _, pending = plan(None if config_map else OPEN, files=files, cpu=64)
    assert (len(placed), pending) == (count, {})
