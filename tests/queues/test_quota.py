import pytest

from tests.queues.harness import GPU, Harness, namespace, pod, queue

BY_NAMESPACE = [{"name": "tag", "value": "namespace", "create": True}]


def test_a_parents_maximum_binds_its_children_together():
    world = Harness(queue("ml", queue("a"), queue("b"), most={GPU: 4}), queue("web"))
    world.running("busy", "root.ml.a", requests={GPU: 3})
    world.add("waits", "root.ml.b", requests={GPU: 2})
    world.add("no-gpu", "root.ml.b")
    world.add("elsewhere", "web", requests={GPU: 2})
    assert sorted(world.run()) == ["elsewhere", "no-gpu"]
    blocked = world.blocked["waits"]
    assert (blocked.kind, blocked.needed, blocked.used, blocked.limit) == ("queue", 2, 3, 4)
    assert blocked.message == (
        "over quota: 2 more nvidia.com/gpu would take queue root.ml past its maximum of 4"
    )
    world.remove("busy")
    assert world.run() == ["waits"]


@pytest.mark.parametrize(
    ("most", "starts"),
    [
        ({"cpu": 1}, True),
        ({"vcore": 0, "memory": 0}, True),
        ({GPU: 0}, False),
        ({GPU: 0, "pods": 9}, False),
        ({"vcore": "1999m"}, False),
    ],
)
def test_what_a_maximum_bounds(most, starts):
    world = Harness(queue("q", most=most))
    world.add("p", "q", cpu=2, requests={GPU: 1})
    assert bool(world.run()) == starts
    assert starts or world.blocked["p"].never


def test_a_group_is_judged_together_and_charged_members_only_once():
    world = Harness(queue("q", most={"vcore": 3}, maxapplications=3))
    tree = world.tree
    gang = [world.add(f"m{n}", "q", app="gang") for n in range(4)]
    assert tree.blocked(gang).needed == 4000
    tree.charge(gang[0])
    assert tree.blocked(gang[:3]) is None
    assert tree.blocked(gang).needed == 3000
    assert tree.exceeds_max(gang[0].application, {"cpu": 3000}) is None
    assert "needs 4 cpu, but queue root.q has a maximum of 3" in (
        tree.exceeds_max(gang[0].application, {"cpu": 4000}).message
    )
    singles = [world.add(f"s{n}", "q", cpu="1m") for n in range(3)]
    assert tree.blocked(singles[:2]) is None
    assert tree.blocked(singles).resource == "applications"


def test_bound_and_grown_pods_are_booked_beyond_the_quota():
    world = Harness(queue("q", most={"vcore": 2}))
    ask = world.running("p", "q", cpu=3)
    world.tree.update_pod(ask, pod("p", cpu=5), 0)
    assert world.tree.root.used["cpu"] == 5000
    world.add("next", "q")
    assert world.run() == []
    world.tree.update_pod(ask, pod("p", cpu=1), 0)
    assert world.run() == ["next"]


def test_a_release_costs_one_try_however_many_are_held():
    world = Harness(queue("top", *map(queue, "abcd"), most={"vcore": 4}))
    for n in range(400):
        world.add(f"p{n}", f"root.top.{'abcd'[n % 4]}")
    assert world.run() == ["p0", "p1", "p2", "p3"]
    world.tries = 0
    world.remove("p2")
    assert (world.run(), world.tries) == (["p6"], 1)


def test_freed_quota_passes_on_when_the_first_held_ask_finds_no_node():
    world = Harness(queue("q", most={"vcore": 1}))
    for name in "abc":
        world.add(name, "q")
    world.run()
    world.remove("a")
    assert world.tree.next() is world.asks["b"]
    assert world.run() == ["c"]


def test_an_application_keeps_its_place_until_it_has_no_pods():
    world = Harness(queue("q", maxapplications=1))
    world.add("first-1", "q", app="first")
    world.add("second-1", "q", app="second")
    world.add("second-2", "q", app="second")
    assert world.run() == ["first-1"]
    assert "maximum of 1 running applications" in world.blocked["second-1"].message
    world.add("first-2", "q", app="first")
    world.remove("first-1")
    assert world.run() == ["first-2"]
    world.remove("first-2")
    assert world.run() == ["second-1", "second-2"]
    world.add("first-3", "q", app="first")
    assert world.run() == []


def started_by(limits, *users):
    """How many of five one-core applications start for each of these users and groups."""
    world = Harness(queue("top", queue("q"), limits=limits))
    counts = []
    for user, *groups in map(str.split, users):
        for n in range(5):
            world.add(f"{user}{n}", "root.top.q", user=user, groups=groups)
        counts.append(len(world.run()))
    return counts


def limit(kind, name, cores):
    return {kind: [name], "maxresources": {"vcore": cores}}


def test_each_user_has_a_limit_of_their_own():
    limits = [limit("users", "sue", 3), {"users": ["*"], "maxapplications": 2}]
    assert started_by(limits, "sue", "bob", "eve") == [3, 2, 2]


def test_a_group_shares_one_limit_and_an_application_has_one_group():
    limits = [limit("groups", "dev", 6), limit("groups", "ops", 2), limit("groups", "*", 7)]
    users = "sue ops dev", "bob dev", "ops", "eve other", "joe more"
    assert started_by(limits, *users) == [5, 1, 2, 5, 2]


def test_a_group_chosen_at_the_leaf_is_bound_at_every_level():
    leaves = (queue(name, limits=[limit("groups", "dev", 2)]) for name in "ab")
    world = Harness(*leaves, limits=[limit("groups", "dev", 3)])
    for n in range(6):
        world.add(f"p{n}", "ab"[n % 2], user="sue", groups=["dev"])
    assert len(world.run()) == 3
    assert "group dev in queue root past its limit of 3" in str(
        [each.message for each in world.blocked.values()]
    )


def in_namespace(**annotations):
    template = {"maxapplications": 4, "resources": {"max": {"vcore": 3}}}
    world = Harness(queue("fixed"), root={"childtemplate": template}, placementrules=BY_NAMESPACE)
    for name in ("ml", "fixed"):
        world.namespaces[name] = namespace(name, **annotations)
    for n in range(6):
        world.add(f"p{n}", ns="ml")
    return world


@pytest.mark.parametrize(
    ("annotations", "started"),
    [
        ({}, 3),
        ({"namespace.quota": '{"cpu": "1500m"}', "namespace.max.cpu": "2"}, 1),
        ({"namespace.max.cpu": "2"}, 2),
        ({"namespace.guaranteed": '{"cpu": "1"}'}, 3),
        ({"namespace.maxApps": "2"}, 2),
        ({"namespace.guaranteed": "lots"}, 3),
        ({"namespace.quota": '{"cpu": "x"}'}, 0),
        ({"namespace.quota": '{"cpu": "-1"}'}, 0),
        ({"namespace.quota": '{"nvidia.com/gpu": null}'}, 0),
        ({"namespace.max.memory": "4 GB"}, 0),
        ({"namespace.maxApps": "-1"}, 0),
    ],
)
def test_namespace_annotations_replace_the_template_of_a_dynamic_queue(annotations, started):
    world = in_namespace(**annotations)
    assert len(world.run()) == started
    assert world.add("managed", ns="fixed").application.queue.max == {}


def test_editing_a_namespace_takes_effect_at_once():
    world = in_namespace(**{"namespace.max.cpu": "1"})
    assert world.run() == ["p0"]
    world.tree.update_namespace(namespace("ml", **{"namespace.max.cpu": "2"}))
    assert world.run() == ["p1"]
    world.tree.update_namespace(namespace("ml"))
    assert world.run() == ["p2"]


def test_a_typo_in_a_namespaces_quota_leaves_the_old_one_in_force():
    world = in_namespace(**{"namespace.quota": '{"cpu":"1"}'})
    (problem,) = world.tree.update_namespace(namespace("ml", **{"namespace.quota": '{"cpu":"1",}'}))
    assert "namespace.quota of ml: is not a JSON object" in problem
    assert world.run() == ["p0"]


def test_a_guest_from_another_namespace_does_not_replace_a_queues_quota():
    world = Harness(placementrules=[{"name": "provided", "create": True}])
    for name, cpus in (("small", "1"), ("large", "9")):
        world.namespaces[name] = namespace(name, **{"namespace.max.cpu": cpus})
    world.add("own", "root.small", ns="small")
    assert world.add("guest", "root.small", ns="large").application.queue.max == {"cpu": 1000}
