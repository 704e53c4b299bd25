import msgspec
import pytest

from moorage.jobs.conventions import GROUP_KINDS
from moorage.lifetime import Lifetime
from moorage.objects.pod import Pod
from moorage.offline import explaining
from moorage.offline.planning import plan_anew
from moorage.offline.policy import Setup
from tests.support.manifests import gang, manifest, node, pod, pod_spec, queues, workload, write
from tests.support.remedies import key_of
from tests.support.world import why

TAINTED = {"taints": [{"key": "team", "value": "a", "effect": "NoSchedule"}]}
PORT = [{"name": "c", "ports": [{"containerPort": 80, "hostPort": 80}]}]
QUOTA = {"annotations": {"yunikorn.apache.org/namespace.quota": '{"cpu": "1"}'}}
BY_NAMESPACE = [{"name": "tag", "value": "namespace", "create": True}]


def in_queue(name, application="app"):
    return {"queue": f"root.{name}", "applicationId": application}


def limited(vcore, **more):
    return {"name": "a", "resources": {"max": {"vcore": vcore}}, **more}


def in_one_rack(manifests):
    manifests[0]["metadata"]["annotations"] = {"moorage.dev/required-topology": "rack"}
    return manifests


# The pod asked about is default/p, or the gang p. Each row: objects, the cause, the remedies.
SITUATIONS = {
    "too large": ([node("n"), pod("p", cpu=6)], "nodes", ["request at most 4 cpu"]),
    "full": (
        [node("n"), pod("r", cpu=3, nodeName="n"), pod("p", cpu=2)],
        "nodes",
        ["request at most 1 cpu", "add 1 node like n"],
    ),
    "tainted": (
        [node("n", spec=TAINTED), pod("p")],
        "nodes",
        ["tolerate the taint team=a:NoSchedule"],
    ),
    "tainted and full": (
        [node("n", spec=TAINTED), pod("r", cpu=4, nodeName="n"), pod("p")],
        "nodes",
        ["tolerate the taint team=a:NoSchedule, and add 1 node like n"],
    ),
    "cordoned": (
        [node("n", spec={"unschedulable": True}), pod("p")],
        "nodes",
        ["uncordon node n", "add 1 node like n"],
    ),
    "selector": (
        [node("n", labels={"a": "1"}), pod("p", nodeSelector={"a": "1", "b": "2"})],
        "nodes",
        ["remove b from spec.nodeSelector"],
    ),
    "port": (
        [node("n"), pod("r", nodeName="n", containers=PORT), pod("p", containers=PORT)],
        "nodes",
        ["remove spec.containers[].ports[].hostPort", "add 1 node like n"],
    ),
    "gang": (
        [node("n"), *gang("p", 6, cpu=2)],
        "gang",
        ["add 2 nodes like n"],
    ),
    "gang across racks": (
        [
            node("m", labels={"rack": "1"}),
            node("n", labels={"rack": "2"}),
            *in_one_rack(gang("p", 2, cpu=4)),
        ],
        "gang",
        ["only prefer one rack", "request at most 2 cpu"],
    ),
    "quota": (
        [node("n"), queues(limited(1)), pod("p", cpu=2, labels=in_queue("a"))],
        "quota",
        ["request at most 1 cpu", "raise the maximum of queue root.a to 2 cpu"],
    ),
    "quota of the parent too": (
        [
            node("n"),
            queues(limited(1, queues=[limited(1)])),
            pod("r", nodeName="n", labels=in_queue("a.a")),
            pod("p", labels=in_queue("a.a")),
        ],
        "quota",
        [
            (
                "raise the maximum of queue root.a.a to 2 cpu, "
                "and raise the maximum of queue root.a to 2 cpu"
            )
        ],
    ),
    "user's applications": (
        [
            node("n"),
            queues(
                {"name": "a", "limits": [{"limit": "l", "users": ["nobody"], "maxapplications": 1}]}
            ),
            pod("r", nodeName="n", labels=in_queue("a", "first")),
            pod("p", labels=in_queue("a")),
        ],
        "quota",
        ["raise the limit of user nobody in queue root.a to 2 applications"],
    ),
    "namespace quota": (
        [
            node("n"),
            queues(rules=BY_NAMESPACE),
            manifest("Namespace", "default", meta=QUOTA),
            pod("p", cpu=2),
        ],
        "quota",
        ["request at most 1 cpu", "raise the maximum of queue root.default to 2 cpu"],
    ),
    "gate": (
        [node("n"), pod("p", schedulingGates=[{"name": "g"}])],
        "gate",
        ["remove spec.schedulingGates"],
    ),
    "volume": (
        [node("n"), pod("p", volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}])],
        "volume",
        [],
    ),
    "no nodes": ([pod("p")], "nodes", []),
}
# Trials on one state can neither queue a pod anew, nor see what others would take first.
ONLY_IN_PLANS = {
    "others first": (
        [node("n"), *(pod(f"first-{n}", cpu=4) for n in range(3)), pod("p", cpu=4)],
        "nodes",
        ["add 3 nodes like n"],
    ),
    "too many others first": (
        [node("n"), *(pod(f"first-{n}", cpu=4) for n in range(63)), pod("p", cpu=4)],
        "nodes",
        [],
    ),
    "others first in the quota": (
        [
            node("n", cpu=64),
            queues(limited(1)),
            *(pod(name, labels=in_queue("a")) for name in "abcdefgp"),
        ],
        "quota",
        ["raise the maximum of queue root.a to 8 cpu"],
    ),
    "members missing": (
        [node("n"), *gang("p", 3)[:-1]],
        "gang",
        ["lower the minimum of PodGroup default/p to 2"],
    ),
    "acl": (
        [
            node("n"),
            queues({"name": "a"}, {"name": "b", "submitacl": "*"}, acl=""),
            pod("p", labels=in_queue("a")),
        ],
        "acl",
        [
            "add user nobody to the submitacl of queue root.a",
            "submit to queue root.b, with the label yunikorn.apache.org/queue",
        ],
    ),
}


def subject(keys):
    return next(key for key in keys if key in ("default/p", "default/p-0"))


@pytest.mark.parametrize("name", SITUATIONS | ONLY_IN_PLANS)
def test_the_cause_and_the_smallest_remedies(moorage, check_remedies, tmp_path, name):
    manifests, kind, remedies = (SITUATIONS | ONLY_IN_PLANS)[name]
    pods = [key_of(each) for each in manifests if each["kind"] == "Pod"]
    flags = [f"--pod={key}" for key in pods if key.startswith("default/p")]
    found = moorage("explain", write(tmp_path / "in.yaml", *manifests), *flags, "-o", "json").json[
        "why"
    ]
    fate = found[subject(found)]
    assert fate["cause"]["kind"] == kind
    assert [each["description"] for each in fate["remedies"]] == remedies
    check_remedies(manifests, found)


@pytest.mark.parametrize("name", SITUATIONS)
async def test_trials_on_a_running_engine_agree_and_leave_no_trace(read, name):
    manifests, kind, remedies = SITUATIONS[name]
    dump = read(*manifests, kinds=GROUP_KINDS)
    async with Lifetime() as lifetime:
        plan = await plan_anew(lifetime, dump, Setup.read(None, None, []))
        engine, before = plan.engine, plan.outcome()
        nodes = list(engine.view.cluster.table.nodes)
        found = why(engine, dump.of(Pod)[subject(dump.of(Pod))].uid)
        assert (found.cause.kind, [each.description for each in found.remedies]) == (kind, remedies)
        assert msgspec.to_builtins(found)["cause"]["kind"] == kind
        assert (engine.view.recount(), engine.ready) == ([], False)
        assert engine.view.cluster.table.nodes == nodes
        engine._backlog.wake_all()
        await plan.run()
        assert plan.outcome() == before


def test_on_a_large_input_remedies_are_marked_as_trials(moorage, tmp_path, monkeypatch):
    monkeypatch.setattr(explaining, "_SMALL_BUDGET", 0)
    path = write(tmp_path / "in.yaml", *SITUATIONS["too large"][0])
    assert "request at most 4 cpu (if it is next in the queue)" in moorage("explain", path).out


def test_the_nearest_miss_lists_everything_in_the_way(moorage, tmp_path):
    nodes = (
        node("no-gpu", cpu=64),
        node("near", gpu=2, spec=TAINTED),
        node("far", gpu=1, spec=TAINTED),
    )
    path = write(tmp_path / "in.yaml", *nodes, pod("p", gpu=4))
    assert moorage("explain", path, "-o", "json").json["why"]["default/p"]["nearest_miss"] == {
        "node": "near",
        "reasons": ["2 nvidia.com/gpu free of 4 needed", "the taint team=a:NoSchedule"],
    }


def test_a_remedy_says_whom_it_would_displace(moorage, tmp_path):
    gated = pod("p", cpu=4, schedulingGates=[{"name": "g"}])
    path = write(tmp_path / "in.yaml", node("n"), gated, pod("other", cpu=4))
    (remedy,) = moorage("explain", path, "-o", "json").json["why"]["default/p"]["remedies"]
    assert remedy["displaces"] == ["default/other"]


def test_a_job_is_explained_as_a_whole(moorage, tmp_path):
    web = workload("Deployment", "web", replicas=7, template=pod_spec(cpu=2))
    path = write(tmp_path / "in.yaml", node("n"), web, pod("unrelated", cpu=0))
    text = moorage("explain", path, "--job", "default/web").out
    assert "default/web waits (5 pods): not yet" in text
    assert "add 3 nodes like n" in text
    assert "unrelated" not in text


def test_a_placed_pod_shows_scores_and_an_evicted_one_its_preemptor(moorage, tmp_path):
    pods = (
        pod("stays", nodeName="n", priority=9),
        pod("victim", cpu=3, nodeName="n"),
        pod("p", priority=5),
    )
    args = (
        "explain",
        write(tmp_path / "in.yaml", node("n"), *pods),
        "--pod",
        "stays",
        "--pod",
        "victim",
    )
    found = moorage(*args, "-o", "json").json
    assert found["pods"]["default/stays"]["scores"]["n"]["TaintToleration"] == 300
    assert found["why"]["default/victim"]["state"] == "evicted"
    assert "default/p needs the room" in found["why"]["default/victim"]["message"]
    assert "default/stays runs on n" in moorage(*args).out


@pytest.mark.parametrize(
    ("flag", "name", "message"),
    [("--pod", "team/p", "did you mean default/p?"), ("--job", "x", "no pod belongs to")],
)
def test_an_unknown_name_is_bad_input(moorage, tmp_path, flag, name, message):
    result = moorage("explain", write(tmp_path / "in.yaml", pod("p")), flag, name)
    assert result.code == 2
    assert message in result.err
