"""Nothing in one namespace joins, fails or bills a job in another, and no limit slips."""

import json

import pytest
from msgspec.structs import replace

from moorage.engine import actions
from moorage.engine.gangs import Gangs
from moorage.objects.kinds import Namespace
from moorage.objects.meta import OwnerReference
from moorage.queues import QueueTree
from tests.support.builders import (
    in_queue,
    make,
    members,
    node,
    pod,
    pod_group,
    queues,
    task_group_member,
)
from tests.support.world import World

YK = "yunikorn.apache.org/"


def capped(name, cpus, **fields):
    return {"name": name, "resources": {"max": {"vcore": cpus}}, **fields}


def as_user(name):
    return {YK + "user.info": json.dumps({"user": name})}


def each_user(cpus):
    return {"limits": [{"users": ["*"], "maxresources": {"vcore": cpus}}]}


def used(world, queue):
    return world.engine.tree.queues[f"root.{queue}"].used.get("cpu", 0) / 1000


def reasons(world):
    told = {each.pod.name: each.reason for each in world.of(actions.SetCondition)}
    return {name: told[name] for name in world.pods if name in told and name not in world.placed}


def test_namesakes_in_two_namespaces_are_billed_apart():
    pods = [pod("rich", namespace="a", labels=in_queue("rich", "train"))]
    pods += [pod(f"poor{n}", namespace="b", labels=in_queue("poor", "train")) for n in range(4)]
    world = World(node("n", 16), *pods, queues=queues(capped("rich", 16), capped("poor", 2))).run()
    assert (used(world, "rich"), used(world, "poor")) == (1, 2)
    assert sorted(world.engine.tree.applications) == ["train", "train.b"]


@pytest.mark.parametrize("config", [None, queues({"name": "default"})])
def test_one_teams_timeout_fails_no_pod_of_another(config):
    policy = "gangSchedulingStyle=Hard placeholderTimeoutInSeconds=10"
    doomed = task_group_member("doomed", "train", "w", {"w": (2, 1)}, policy, namespace="a")
    other = task_group_member("other", "train", "w", {"w": (1, 1)}, namespace="b")
    world = World(node("n"), doomed, other, queues=config)
    world.answering = False
    for _ in range(30):
        for action in world.run(1).actions:
            if isinstance(action, actions.CreatePod):
                world.engine.write_failed(action, "forbidden")
            else:
                world.carry_out(action)
        world.actions.clear()
    assert world.pods["doomed"].finished
    assert list(world.placed) == ["other"]


@pytest.mark.parametrize("app", [{}, {"applicationId": "yunikorn-default-autogen"}])
def test_pods_with_no_application_id_keep_their_own_queue_and_user(app):
    config = queues({"name": "prod"}, {"name": "dev", **each_user(1)})
    pods = [pod("sue", labels={"queue": "prod", **app}, annotations=as_user("sue"))]
    for user in ("bob", "ann"):
        labels = {"queue": "dev", **app}
        pods += [pod(f"{user}{n}", labels=labels, annotations=as_user(user)) for n in range(3)]
    world = World(node("n", 16), *pods, queues=config).run()
    assert sorted(world.placed) == ["ann0", "bob0", "sue"]
    assert used(world, "prod") == 1


def test_pods_with_no_id_are_kept_apart_where_the_webhook_cuts_their_id_at_a_dash():
    namespace = "n" * 53
    labels = {"applicationId": f"yunikorn-{namespace}"}
    pods = [pod(name, namespace=namespace, labels={"queue": name, **labels}) for name in "ab"]
    world = World(node("n"), *pods, queues=queues({"name": "a"}, {"name": "b"})).run(3)
    assert used(world, "a") == used(world, "b") == 1


def test_another_persons_placeholder_takes_no_pod_past_its_users_limit():
    def member(user):
        bare = task_group_member(user, "train", "w", {"w": (2, 1)})
        annotations, labels = bare.annotations | as_user(user), bare.labels | {"queue": "prod"}
        return replace(
            bare, metadata=replace(bare.metadata, annotations=annotations, labels=labels)
        )

    full = pod("full", 2, labels={"queue": "prod"}, annotations=as_user("bob"))
    config = queues({"name": "prod", **each_user(2)})
    world = World(node("n", 16), full, member("sue"), queues=config).run(5)
    (slot,) = world.placeholders
    world.add(member("bob")).run(1)
    assert not world.pods[slot].terminating
    assert sorted(world.placed) == ["full", "sue", slot]


def test_naming_another_persons_application_does_not_borrow_their_access():
    config = queues({"name": "prod", **each_user(2)})
    labels = in_queue("prod", "train")
    sue = pod("sue", 2, labels=labels, annotations=as_user("sue"))
    bob = pod("bob", labels=labels, annotations=as_user("bob"))
    helper = pod("helper", labels=labels, annotations=as_user("system:serviceaccount:default:job"))
    world = World(node("n", 16), sue, bob, helper, queues=config).run()
    assert sorted(world.placed) == ["bob", "sue"]
    assert "user sue" in world.why("helper")


def test_a_pod_made_by_a_driver_is_billed_to_that_drivers_user():
    labels = in_queue("q", "train")
    pods = [pod(user, labels=labels, annotations=as_user(user)) for user in ("sue", "bob")]
    executor = pod("executor", labels=labels)
    owners = (OwnerReference("v1", "Pod", "bob", "uid-bob"),)
    executor = replace(executor, metadata=replace(executor.metadata, owner_references=owners))
    world = World(node("n"), *pods, executor, queues=queues({"name": "q", **each_user(1)})).run()
    assert "user bob" in world.why("executor")


def test_the_username_label_names_the_user_unless_the_annotation_does():
    labels = {"queue": "q", YK + "username": "bob"}
    pods = [pod("a", labels=labels), pod("b", labels=labels)]
    pods.append(pod("c", labels=labels, annotations=as_user("sue")))
    world = World(node("n"), *pods, queues=queues({"name": "q", **each_user(1)})).run()
    assert sorted(world.placed) == ["a", "c"]
    assert "user bob" in world.why("b")


def test_only_running_pods_are_booked_in_the_recovery_queue_and_only_until_theirs_is_back():
    labels = in_queue("small", "job")
    pods = [pod("driver", 8, on="n", labels=labels), pod("executor", 6, labels=labels)]
    world = World(node("n", 32), *pods, queues=queues(capped("renamed", 10))).run()
    assert (used(world, "@recovery@"), reasons(world)) == (8, {"executor": "ApplicationRejected"})
    world.engine.configure(world.engine.profiles, queues(capped("small", 10)))
    assert (used(world.run(), "small"), reasons(world)) == (8, {"executor": "QuotaExceeded"})


def test_a_rejected_pod_waits_and_starts_once_a_queue_takes_it():
    pods = pod("p", labels=in_queue("new")), pod("typo", labels=in_queue("odl"))
    world = World(node("a"), *pods, queues=queues({"name": "old"})).run(1000)
    assert "queue root.new does not exist" in world.why("p")
    assert [type(each) for each in world.actions] == [actions.SetCondition] * 2
    world.engine.configure(world.engine.profiles, queues({"name": "old"}, {"name": "new"}))
    assert list(world.run().placed) == ["p"]
    assert len(world.edit("typo", metadata={"labels": in_queue("old")}).run().placed) == 2


def test_pods_wait_under_a_quota_that_has_never_been_valid():
    def team(quota):
        return make(Namespace, "default", annotations={YK + "namespace.quota": quota})

    config = queues(placementrules=[{"name": "tag", "value": "namespace", "create": True}])
    world = World(node("n"), team('{"cpu":"1",}'), pod("a"), pod("b"), queues=config).run()
    assert not world.placed and "namespace.quota of default" in world.why("a")
    assert [each.reason for each in world.of(actions.Record)] == ["InvalidQuota"]
    assert list(world.add(team('{"cpu":"1"}')).run().placed) == ["a"]


@pytest.mark.parametrize(
    "bound",
    [capped("q", 10), {"name": "q", **each_user(10)}, {"name": "q", "maxapplications": 2}],
    ids=["max", "user limit", "maxapplications"],
)
def test_autoscalers_are_asked_only_for_nodes_that_quota_would_let_us_use(bound):
    pods = [pod(f"p{n}", 4, labels=in_queue("q", f"p{n}")) for n in range(8)]
    filler = pod("filler", 4, on="n", labels=in_queue("other"))
    world = World(node("n"), filler, *pods, queues=queues(bound, {"name": "other"})).run()
    assert list(reasons(world).values()) == 2 * ["Unschedulable"] + 6 * ["QuotaExceeded"]
    world.finish("p0").run()
    assert list(reasons(world).values()) == 2 * ["Unschedulable"] + 5 * ["QuotaExceeded"]
    world.add(node("new", 4)).run(20)
    assert list(reasons(world).values()) == ["Unschedulable"] + 5 * ["QuotaExceeded"]


def test_spare_members_and_pods_that_no_node_matches_ask_for_nodes_last():
    typo = pod("typo", 4, labels=in_queue("q"), nodeSelector={"disk": "sdd"})
    gang = members("g", 3, cpu=4, labels=in_queue("q", "g"))
    filler = pod("filler", 4, on="n", labels=in_queue("other"))
    config = queues(capped("q", 10), {"name": "other"})
    world = World(node("n"), filler, typo, pod_group("g", 2), *gang, queues=config).run()
    assert [name for name, why in reasons(world).items() if why == "Unschedulable"] == [
        "g-0",
        "g-1",
    ]


@pytest.mark.parametrize(
    ("target", "method", "odd"),
    [
        (QueueTree, "add_pod", [pod("odd", labels=in_queue("q"))]),
        (QueueTree, "add_pod", [pod("odd", on="n", labels=in_queue("q"))]),
        (QueueTree, "update_namespace", [make(Namespace, "odd")]),
        (Gangs, "_review", [pod_group("odd", 1), *members("odd", 1, labels=in_queue("q"))]),
    ],
)
def test_an_error_of_ours_fails_only_the_object_that_met_it(target, method, odd, monkeypatch):
    real = getattr(target, method)

    def failing(self, first, *rest):
        if "odd" in first.name:
            raise KeyError("planted")
        return real(self, first, *rest)

    monkeypatch.setattr(target, method, failing)
    world = World(node("n"), *odd, pod("plain", labels=in_queue("q")), queues=queues({"name": "q"}))
    told = world.engine.step()
    assert [each.pod.name for each in told if isinstance(each, actions.Bind)] == ["plain"]
    assert any(
        "planted" in getattr(each, "note", "") + getattr(each, "message", "") for each in told
    )
    assert "odd" in world.engine.outbox.defects[0].__notes__[0]
