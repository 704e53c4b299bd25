"""Situations in which a full cluster makes the obvious explanation a false one."""

import json
from pathlib import Path

import pytest
import yaml

from tests.plugins.storage import manifests as storage
from tests.support.manifests import gang, manifest, node, pod, queues, write

FILES = Path(__file__).parents[1] / "cases/files"
GPU = "nvidia.com/gpu"
REQUIRED = "moorage.dev/required-topology"


def load(name):
    text = (FILES / name).read_text()
    return json.loads(text)["items"] if name.endswith(".json") else list(yaml.safe_load_all(text))


def queue_file(name):
    return manifest(
        "ConfigMap", "yunikorn-configs", data={"queues.yaml": (FILES / name).read_text()}
    )


@pytest.fixture
def explain(moorage, check_remedies, tmp_path):
    """The JSON for one pod, with `holders` and `text`. Its remedies work, and `plan` agrees."""

    def explain(key, *manifests, job=""):
        path = tmp_path / "explained.json"
        path.write_text(json.dumps(manifests))
        args = "explain", path, *(["--job", job] if job else [])
        found = moorage(*args, "-o", "json").json
        check_remedies(manifests, found["why"])
        why = found["why"][key]
        assert moorage("plan", path, "-o", "json").json["pending"][key] == why["cause"]["message"]
        said = [each["description"] for each in why["remedies"]]
        more = {"holders": found["holders"][why["job"]], "text": moorage(*args).out, "said": said}
        return why | why["cause"] | more

    return explain


def test_a_gang_that_is_wider_than_any_rack_can_never_start(explain):
    wide = explain("default/wide-0", *load("toowide.json"), job="wide")
    assert (wide["outlook"], wide["details"]) == ("never", ["gang_too_large"])
    assert "no rack is that large" in wide["message"]
    assert "Insufficient" not in wide["text"]
    assert wide["first_steps"][0]["description"] == "only prefer one rack"
    assert all(each.startswith("only prefer one rack") for each in wide["said"])


def test_a_gang_beyond_its_guarantee_cannot_reclaim(explain):
    new = explain("team-a/new-0", *load("noreclaim.json"), queue_file("q-ab.yaml"))
    assert new["outlook"] == "not_yet"
    assert f"cannot reclaim: its 24 {GPU} exceed the guarantee of 16" in new["message"]
    assert [each["queue"] for each in new["holders"]] == ["root.team-b"] * 3
    assert new["said"] == [
        "add 3 nodes like n0",
        f"raise the guarantee of queue root.team-a to 24 {GPU}",
    ]
    assert len(new["remedies"][1]["displaces_jobs"]) == 3


def test_victims_are_protected_by_a_minimum_run_time_until_a_given_time(explain):
    new = explain("team-a/new-0", *load("minrun.json"), queue_file("q-minrun.yaml"))
    protected = "protected by a minimum run time until 2026-12-21T08:30:00Z"
    assert protected in new["message"]
    assert [each["why"] for each in new["holders"]] == [protected] * 2


def test_idle_room_is_reserved_and_for_whom(explain):
    small = explain("default/small", *load("reserved.json"))
    assert small["outlook"] == "not_its_turn"
    assert small["message"] == "there is room for it, but that is reserved for gang default/train."
    assert [(each["job"], each["reserving"]) for each in small["holders"]] == [
        ("default/train", True)
    ]


def test_pods_that_give_no_application_id_each_get_the_queue_that_they_name(plan):
    assert len(plan(*load("twoqueues.json"), queue_file("q-two.yaml"))["placed"]) == 2


@pytest.mark.parametrize(
    ("labels", "rules", "why", "remedy"),
    [
        ({"applicationId": "one"}, None, "its application's first pod decides", "give it an app"),
        ({}, [{"name": "fixed", "value": "small"}], "the placement rules decide", "raise the max"),
        (
            {"queue": "root.bigg"},
            [{"name": "provided"}, {"name": "fixed", "value": "small"}],
            "there is no such queue",
            "submit to queue root.big,",
        ),
    ],
)
def test_a_queue_label_that_was_overruled_is_named(explain, labels, rules, why, remedy):
    tree = queues({"name": "small", "resources": {"max": {GPU: 8}}}, {"name": "big"}, rules=rules)
    first = pod("a", gpu=8, labels={"queue": "root.small", "applicationId": "one"})
    second = pod("b", gpu=8, labels={"queue": "root.big"} | labels)
    found = explain("default/b", node("n", gpu=16), tree, first, second)
    named = second["metadata"]["labels"]["queue"]
    assert f"It names queue {named}, but is in root.small: {why}" in found["message"]
    assert found["said"][0].startswith(remedy)


def test_a_job_that_starts_by_evicting_says_whom(moorage):
    args = "explain", FILES / "victim-gang9.json", "--queues", FILES / "q-ab.yaml"
    assert moorage(*args, "-o", "json").json["evicts"] == {"team-a/new": ["team-b/scratch"]}
    assert "evicts team-b/scratch" in moorage(*args).out


@pytest.mark.parametrize("rack", [False, True])
def test_a_gangs_nearest_miss_is_how_many_members_fit(explain, rack):
    nodes = [node(f"n{n}", gpu=8, labels={"rack": f"r{n // 3}"}) for n in range(3 + rack)]
    train = gang("train", 3, gpu=8)
    train[0]["metadata"]["annotations"] = {REQUIRED: "rack"} if rack else {}
    found = explain("default/train-0", *nodes, pod("busy", gpu=5, nodeName="n2"), *train)
    fit = "2 of its 3 members fit" + " in rack r0" * rack
    assert found["nearest_miss"] == {"node": "n2", "reasons": [f"3 {GPU} free of 8 needed", fit]}
    assert [each["job"] for each in found["holders"]] == ["default/busy"]
    assert not any("request" in each for each in found["said"])  # a rank cannot do with 3 GPUs


def test_an_idle_node_is_never_said_to_have_nothing_free(explain):
    found = explain("default/train-0", node("m", gpu=8), node("n", gpu=8), *gang("train", 3, gpu=8))
    assert found["nearest_miss"]["reasons"] == ["2 of its 3 members fit"]


def test_nobody_is_told_to_buy_nodes_for_the_whole_backlog(explain):
    nodes = [node(f"n{n}", gpu=8) for n in range(3)]
    backlog = [each for n in range(21) for each in gang(f"ahead-{n}", 3, gpu=8)]
    assert (
        explain("default/last-0", *nodes, *backlog, *gang("last", 3, gpu=8), job="last")["said"]
        == []
    )


@pytest.mark.parametrize(
    ("members", "remedy"), [(12, "only prefer one rack"), (6, "add 6 nodes like n0, in a new rack")]
)
def test_a_rack_is_not_made_larger_than_racks_are(explain, members, remedy):
    nodes = [node(f"n{n}", gpu=8, labels={"rack": f"r{n // 10}"}) for n in range(20)]
    busy = [
        pod(f"busy-{n}", gpu=8, nodeName=f"n{n}") for n in range(20) if n % 10 < 5 and members < 10
    ]
    train = gang("train", members, gpu=8)
    train[0]["metadata"]["annotations"] = {REQUIRED: "rack"}
    found = explain("default/train-0", *nodes, *busy, *train)
    added = [c for each in found["remedies"] for c in each["changes"] if c["type"] == "add_nodes"]
    assert all(each["in_new"] == "rack" and each["count"] <= 10 for each in added)
    assert remedy in [each.replace("n5", "n0") for each in found["said"]]


def by_affinity(key, value):
    terms = [{"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"affinity": {"nodeAffinity": required}}


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"nodeSelector": {"model": "h10O"}}, "model=h10O, whose values are a100, h100"),
        (by_affinity("model", "H100"), "model=H100, whose values are a100, h100"),
        ({"nodeSelector": {"modle": "h100"}}, "none has the label modle"),
    ],
)
def test_a_misspelt_selector_is_corrected_and_not_dropped(explain, spec, said):
    nodes = node("a", labels={"model": "a100"}), node("h", labels={"model": "h100"})
    found = explain("default/p", *nodes, pod("p", **spec))
    assert (found["outlook"], said in found["message"]) == ("never", True)
    assert found["said"] == ["select nodes by the label model=h100"]


def spark(number, role, name, **spec):
    labels = {"spark-app-selector": f"app-{number}", "spark-role": role, "queue": "root.spark"}
    return pod(f"app-{number}-{name}", labels=labels, **spec)


@pytest.mark.parametrize("drivers", [10, 9])
def test_drivers_that_fill_their_queue_need_maxapplications(explain, drivers):
    tree = queues({"name": "spark", "resources": {"max": {"vcore": 10}}})
    running = [spark(n, "driver", "driver", nodeName="n") for n in range(drivers)]
    executors = [spark(n, "executor", f"exec-{e}") for n in range(drivers) for e in range(2)]
    found = explain(
        "default/app-0-exec-1", node("n", cpu=64), tree, *running, *executors, job="app-0"
    )
    assert ("no executor can start" in found["message"]) == (drivers == 10)
    if drivers == 10:
        assert "maxapplications" in found["message"]
        assert found["said"][0].startswith(
            "set maxapplications of queue root.spark to 3, and resubmit"
        )


def test_a_misspelt_task_group_is_named(explain):
    tree = queues({"name": "small", "resources": {"max": {"vcore": 9}}})
    found = explain("default/exec-0", node("n", cpu=64), tree, *load("wrong-task-group.yaml"))
    assert (
        "task-group-name, executor, is none of its gang's task groups (drv, exe)"
        in found["message"]
    )
    assert found["said"][0] == 'annotate its pods with yunikorn.apache.org/task-group-name: "exe"'


def test_a_drain_that_breaks_a_gang_says_so(moorage):
    args = "plan", FILES / "draingang.json", "--drain", "n0"
    (job,) = moorage(*args, "-o", "json").json["difference"]["jobs"]
    assert (job["job"], job["effect"], job["requests"][GPU]) == ("default/train", "breaks", 32)
    assert (
        f"Would break\n  default/train  4 pods  32 {GPU}  loses 1 pod from n0" in moorage(*args).out
    )
    (job,) = moorage(*args, "--add-nodes", "n1", "-o", "json").json["difference"]["jobs"]
    assert (job["effect"], job["left"], job["nodes"]) == ("restarts", ["n0"], ["n1-new-1"])


def test_a_what_if_says_which_jobs_start_and_which_go(plan, tmp_path):
    owned = {"ownerReferences": [{"kind": "ReplicaSet", "name": "web", "controller": True}]}
    web = [pod(f"web-{n}", cpu=2, nodeName=on, meta=owned) for n, on in enumerate("cd")]
    old = gang("old", 2, cpu=4)
    old[1]["spec"]["nodeName"], old[2]["spec"]["nodeName"] = "a", "b"
    more = write(tmp_path / "more.yaml", *gang("new", 3, cpu=4, priority=9), pod("huge", cpu=99))
    nodes = [node(name, cpu=2 if name == "d" else 4) for name in "abcd"]
    jobs = plan(*nodes, *web, *old, flags=["--add", more])["difference"]["jobs"]
    assert [(each["job"], each["effect"], each["evicted_by"]) for each in jobs] == [
        ("default/old", "evicted", ["default/new"]),
        ("default/web", "shrinks", ["default/new"]),
        ("default/new", "starts", []),
        ("default/huge", "waits", []),
    ]
    assert sorted(jobs[2]["evicts"]) == ["default/old", "default/web"]
    assert jobs[3]["cause"]["outlook"] == "never"


def test_a_drained_driver_breaks_its_application(plan):
    pods = spark(0, "driver", "driver", nodeName="m"), spark(0, "executor", "exec", nodeName="n")
    (job,) = plan(node("m"), node("n"), *pods, flags=["--drain", "m"])["difference"]["jobs"]
    assert (job["job"], job["effect"]) == ("default/app-0", "breaks")


def test_a_plan_has_a_line_for_each_job_and_none_of_upstreams_noise(moorage, tmp_path):
    backlog = [each for n in range(23) for each in gang(f"g{n}", 8, cpu=0.5)]
    path = write(
        tmp_path / "in.yaml", node("n"), pod("busy", cpu=4, nodeName="n"), *backlog, pod("p")
    )
    text = moorage("plan", path).out
    assert [text.count(f"default/g{n} ") for n in range(23)] == [1] * 23
    assert len(text.splitlines()) < 30
    assert "deallocate" not in text + moorage("explain", path, "--pod", "p").out


def test_members_that_a_gang_can_spare_have_the_gangs_cause(explain, plan):
    elastic = gang("g", 3, cpu=2)
    elastic[0]["spec"]["minMember"] = 2
    cluster = node("n"), pod("busy", cpu=3, nodeName="n"), *elastic
    for member in range(3):
        assert "needs 2 pods at once" in explain(f"default/g-{member}", *cluster)["message"]
    assert [each["job"] for each in plan(*cluster)["jobs"]] == ["default/g"]


def test_the_page_of_a_plan_gives_the_same_cause(moorage, tmp_path):
    args = FILES / "noreclaim.json", "--queues", FILES / "q-ab.yaml", "-o", "json"
    pending = moorage("plan", *args, "--html", tmp_path / "plan.html").json["pending"]
    assert pending["team-a/new-0"] in (tmp_path / "plan.html").read_text()


@pytest.mark.parametrize(("cpu", "outlook"), [("4", "never"), ("3", "not_yet")])
def test_room_that_daemon_sets_take_never_comes_free(explain, cpu, outlook):
    owner = {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "name": "d",
        "uid": "d",
        "controller": True,
    }
    agent = pod("agent", cpu="500m", nodeName="n", meta={"ownerReferences": [owner]})
    cluster = node("n"), agent, pod("busy", nodeName="n")
    big = explain("default/big", *cluster, pod("big", cpu=cpu))
    assert big["outlook"] == outlook
    if outlook == "never":
        assert big["details"] == ["beside_daemons"] and "may use has 3500m" in big["message"]
        assert [each["description"] for each in big["first_steps"]] == ["request at most 3500m cpu"]


@pytest.mark.parametrize(("zone", "outlook"), [("b", "never"), ("a", "not_yet")])
def test_a_volume_that_no_large_enough_node_can_reach(explain, zone, outlook):
    nodes = storage.node("n1", "a", cpu="4"), storage.node("n3", "b", cpu="1")
    pods = storage.pod("busy", on="n1", cpu="4"), storage.pod("reader", "data", cpu="2")
    reader = explain("case/reader", *nodes, *storage.bound("data", zone), *pods)
    assert reader["outlook"] == outlook
    assert ("volume_out_of_reach" in reader["details"]) == (outlook == "never")
