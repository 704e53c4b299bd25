import io
import sys
from importlib.resources import files

import pytest
import yaml

from moorage.cli._inputs import ProgressLine
from moorage.offline import driver
from tests.support.manifests import manifest, node, pod, queues, write

EXAMPLE = files("moorage") / "examples/cluster.yaml"
GROUPS = "yunikorn.apache.org/task-groups"
SCHEDULER = {"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration"}


def at(clock):
    return f"2025-01-06T{clock}Z"


def in_queue(name):
    return {"queue": f"root.{name}", "applicationId": name}


def limited(name, vcore):
    return {"name": name, "resources": {"max": {"vcore": vcore}}}


def test_the_example_shows_a_gang_a_reclaim_and_two_reasons_to_wait(moorage):
    plan = moorage("plan", EXAMPLE, "-o", "json").json
    assert {plan["placed"][f"research/pretrain-{n}"] for n in (0, 1)} == {"a100-2", "a100-3"}
    assert list(plan["evicted"]) == ["analytics/embed-backfill"]
    assert set(plan["pending"]) == {"research/notebook", "analytics/nightly-etl-2"}
    assert plan["queues"]["root.research"]["used"]["nvidia.com/gpu"] == "16"
    text = moorage("plan", EXAMPLE)
    assert "9 pods placed, 2 pending, 1 evicted." in text.out
    assert (text.code, text.err) == (0, "")


def test_every_pending_pod_is_taken_and_the_older_goes_first(plan):
    result = plan(
        node("n", cpu=2),
        pod("undated"),
        pod("young", meta={"creationTimestamp": at("10:00:00")}, schedulerName="other"),
        pod("old", meta={"creationTimestamp": at("09:00:00")}),
        pod("older", meta={"creationTimestamp": at("08:00:00")}, schedulerName="volcano"),
        pod("done", nodeName="n", status={"phase": "Succeeded"}),
    )
    assert list(result["placed"]) == ["default/older", "default/old"]


@pytest.mark.parametrize("command", ["plan", "explain", "queue"])
def test_a_forgotten_queue_file_is_pointed_out(moorage, tmp_path, command):
    def said(*manifests):
        return moorage(command, write(tmp_path / "in.yaml", node("n"), *manifests)).err

    ours = pod("p", labels=in_queue("a"), schedulerName="moorage")
    assert "pod default/p names queue root.a, but no queues were found" in said(ours)
    assert said(ours, queues({"name": "a"})) == said(pod("p", schedulerName="moorage")) == ""


def test_pods_of_one_age_go_in_the_order_of_the_input(plan):
    assert list(plan(node("n", cpu=2), *map(pod, "cab"))["placed"]) == ["default/c", "default/a"]


@pytest.mark.parametrize(("deadline", "placed"), [("09:00:20", 1), ("07:00:00", 0)])
def test_a_terminating_pod_leaves_unless_it_is_stuck(plan, deadline, placed):
    leaving = pod("leaving", nodeName="n", meta={"deletionTimestamp": at(deadline)})
    result = plan(node("n", cpu=1), leaving, pod("p", meta={"creationTimestamp": at("09:00:00")}))
    assert (len(result["placed"]), result["evicted"]) == (placed, {})


def test_placeholders_hold_room_but_are_not_reported(plan):
    groups = (
        '[{"name": "driver", "minMember": 1, "minResource": {"cpu": "1"}},'
        ' {"name": "executor", "minMember": 3, "minResource": {"cpu": "1"}}]'
    )
    annotations = {GROUPS: groups, "yunikorn.apache.org/task-group-name": "driver"}
    spark = pod("driver", labels=in_queue("a"), meta={"annotations": annotations})
    result = plan(node("n"), queues({"name": "a"}), spark)
    assert (result["placed"], result["pending"]) == ({"default/driver": "n"}, {})
    assert result["queues"]["root.a"]["used"]["cpu"] == "4"


def test_gated_and_rejected_pods_are_pending(plan):
    gated = pod("gated", schedulingGates=[{"name": "review"}], labels=in_queue("a"))
    pending = plan(node("n"), queues({"name": "a"}), gated, pod("lost", labels=in_queue("b")))[
        "pending"
    ]
    assert "review" in pending["default/gated"]
    assert "root.b does not exist" in pending["default/lost"]


def test_another_schedulers_running_pods_use_no_quota(plan):
    theirs = pod("theirs", nodeName="n", labels=in_queue("a"))
    ours = pod("ours", labels=in_queue("a"), schedulerName="yunikorn")
    assert plan(node("n"), queues(limited("a", 1)), theirs, ours)["placed"] == {"default/ours": "n"}


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_queue_file_beats_the_config_map(plan, tmp_path, wrapped):
    roomy = queues(limited("a", 2))
    path = write(
        tmp_path / "q.yaml", roomy if wrapped else yaml.safe_load(roomy["data"]["queues.yaml"])
    )
    cluster = [node("n"), queues(limited("a", 1)), pod("p", cpu=2, labels=in_queue("a"))]
    assert plan(*cluster)["placed"] == {}
    assert plan(*cluster, flags=["--queues", path])["placed"] == {"default/p": "n"}


def test_a_configuration_changes_the_scoring(plan, tmp_path):
    args = {"scoringStrategy": {"type": "MostAllocated"}}
    profiles = [{"pluginConfig": [{"name": "NodeResourcesFit", "args": args}]}]
    config = write(tmp_path / "config.yaml", SCHEDULER | {"profiles": profiles})
    cluster = [node("busy"), node("idle"), pod("r", nodeName="busy"), pod("p")]
    assert plan(*cluster)["placed"] == {"default/p": "idle"}
    assert plan(*cluster, flags=["--config", config])["placed"] == {"default/p": "busy"}


def test_files_folders_and_standard_input_add_up(moorage, tmp_path, monkeypatch):
    (tmp_path / "deep/.git").mkdir(parents=True)
    write(tmp_path / "deep/a.YML", pod("a"))
    (tmp_path / "deep/.git/b.yaml").write_text("[")
    (tmp_path / "README.md").write_text("[")
    stream = io.BufferedReader(io.BytesIO(yaml.dump(node("n")).encode()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
    assert moorage("plan", tmp_path, "-", "-o", "json").json["placed"] == {"default/a": "n"}


POLICY = """
import asyncio, pathlib, moorage

class Policy(moorage.PodPlugin):
    def __init__(self):
        self.both = asyncio.Barrier(2)

    def filter(self, pod, nodes):
        if pod.name == "raises":
            raise ValueError("no")

    async def permit(self, pod, node):
        if pod.name.startswith("pair"):
            await self.both.wait()
        if pod.name == "hangs":
            await asyncio.Event().wait()
        return "not today" if pod.name == "refused" else None

    def pre_bind(self, pod, node):
        raise AssertionError("this would write to the world")

    bind = post_bind = pre_bind

    def close(self):
        with pathlib.Path(__file__).with_suffix(".log").open("a") as log:
            log.write("closed;")
"""


def test_a_policy_runs_up_to_permit_and_is_closed_once(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "PERMIT_PATIENCE_SECONDS", 0.2)
    (tmp_path / "policy.py").write_text(POLICY)
    pods = map(pod, ["pair-0", "raises", "refused", "hangs", "pair-1"])
    result = plan(node("n", cpu=8), *pods, flags=["--plugin", tmp_path / "policy.py"])
    assert set(result["placed"]) == {"default/pair-0", "default/pair-1"}
    assert "ValueError: no" in result["pending"]["default/raises"]
    assert "not today" in result["pending"]["default/refused"]
    assert "no answer within" in result["pending"]["default/hangs"]
    assert (tmp_path / "policy.log").read_text() == "closed;"


@pytest.mark.parametrize("command", ["plan", "explain"])
def test_text_from_the_input_cannot_drive_the_terminal(moorage, tmp_path, command):
    taint = {"taints": [{"key": "\x1b]0;title\x07", "effect": "NoSchedule"}]}
    given = node("n", spec=taint), pod("[bold]\x1b[2J"), manifest("Pod", "x", "\x1b[31m/v1")
    result = moorage(command, write(tmp_path / "in.yaml", *given))
    assert r"[bold]\x1b[2J" in result.out
    assert "\x1b" not in result.out + result.err


def test_long_tables_are_cut_unless_all_is_asked_for(moorage, tmp_path):
    path = write(tmp_path / "in.yaml", node("n", cpu=50), *(pod(f"j-{n}") for n in range(50)))
    assert "and 10 more" in moorage("plan", path).out
    assert "default/j-49" in moorage("plan", path, "--all").out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "give --kubeconfig, or a FILE"),
        (["missing.yaml"], "missing.yaml: cannot read it"),
        (["empty.yaml"], "empty.yaml: empty"),
        (["in.yaml", "--queues", "in.yaml"], "in.yaml"),
        (["in.yaml", "--drain", "node-2"], "there is no node 'node-2'; did you mean node-1?"),
        (["in.yaml", "--drain", "zone=b"], "no node has the labels zone=b"),
        (["in.yaml", "--add-nodes", "node-1:many"], "does not end in a count"),
        (["in.yaml", "--add-nodes", "node-1:999999"], "use a number up to"),
        (["in.yaml", "--how-many", "in.yaml"], "holds no pod"),
    ],
)
def test_bad_input_exits_with_2(moorage, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "in.yaml", node("node-1"))
    (tmp_path / "empty.yaml").write_text("# nothing\n---\n")
    result = moorage("plan", *args)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_progress_is_silent_at_first_and_sparse_in_a_log(capsys):
    times = iter([0, 0.5, 1.5, 2, 7])
    line = ProgressLine(lambda: next(times))
    for text in "abcd":
        line.show(text)
    assert capsys.readouterr().err == "moorage: b\nmoorage: d\n"


def test_input_with_nothing_to_plan_cannot_pass_a_ci_job(moorage, tmp_path):
    refusal = {"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": 403}
    result = moorage("plan", write(tmp_path / "in.yaml", refusal), "--fail-on", "pending")
    assert result.code == 2 and "no node or pod" in result.err


def test_a_wrong_plugin_argument_names_its_file(moorage, tmp_path):
    arguments = {"name": "NodeResourcesFit", "args": {"scoringStrategy": {"type": "Most"}}}
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "profiles": [{"pluginConfig": [arguments]}],
    }
    flags = "--try-config", write(tmp_path / "new.yaml", config)
    result = moorage("plan", write(tmp_path / "in.yaml", node("n")), *flags)
    assert result.code == 2 and "new.yaml: profile" in result.err
