from itertools import permutations

import pytest

from moorage.jobs.conventions import membership_of, read_job
from moorage.jobs.conventions.kubernetes_composite import COMPOSITES, CompositePodGroup, Nesting
from moorage.jobs.model import Disruption, JobError
from tests.support.composites import composite, members, pod_group

SERVING = [
    composite("top", 2, topology="zone"),
    pod_group("router", 1, "top"),
    composite("decode", 1, "top"),
    pod_group("a", 2, "decode", "rack"),
    pod_group("b", 2, "decode"),
]
SINGLE = {"disruptionMode": {"single": {}}}


def read(objects, leaf="a"):
    """The key of the gang that a member of `leaf` is in, its object, and what it needs."""
    nesting, pods = Nesting(), members(leaf, 1)
    for each in objects:
        nesting.update(each, present=True)
    top = nesting.top(membership_of(pods[0]))
    if top.convention.kind is not CompositePodGroup:
        return top.key, None, None
    found = (o for o in objects if isinstance(o, CompositePodGroup) and o.name == top.name)
    tree = next(map(nesting.whole, found), None)
    return top.key, tree, read_job(top.gang, tree, pods)


def test_a_tree_reads_alike_in_any_order():
    key, _, spec = read(SERVING)
    assert all(read(order)[2] == spec for order in permutations(SERVING))
    assert (key, spec.min_members) == ("default/top", 3)
    assert [each.required_topology for each in spec.paths["a"]] == ["zone", "", "rack"]
    assert spec.stands_with(["router", "b", "b"])
    assert not spec.stands_with(["router", "a", "b"])
    assert not spec.stands_with(["a", "a", "b", "b"])


def test_a_basic_composite_ties_its_groups_only_by_a_topology_or_through_its_parent():
    leaf = pod_group("a", 2, "basic")
    assert read([leaf, composite("basic")])[0] == "default/a"
    assert read([leaf, composite("basic", topology="rack")])[0] == "default/basic"
    assert read([leaf, composite("basic", parent="top"), composite("top", 1)])[0] == "default/top"


def test_groups_that_do_not_exist_yet_are_missing_however_many():
    spec = read([composite("top", 2**31 - 1), pod_group("a", 1, "top")])[2]
    assert not spec.stands_with(["a"])


def test_a_composite_may_have_the_name_of_its_group():
    objects = [composite("top", 1), composite("a", 1, "top"), pod_group("a", 2, "a")]
    assert read(objects)[2].min_members == 2


@pytest.mark.parametrize(
    ("mode", "expected"), [("single", Disruption.SINGLE), ("all", Disruption.ALL)]
)
def test_it_may_lose_single_pods_only_if_every_group_may(mode, expected):
    objects = [composite("top", 1, **SINGLE), pod_group("a", 2, "top", disruptionMode={mode: {}})]
    assert read(objects)[2].disruption is expected


@pytest.mark.parametrize(
    ("above", "message"),
    [
        ([], "waiting for CompositePodGroup default/0 to exist"),
        ([composite("0", parent="1")], "waiting for CompositePodGroup default/1 to exist"),
        ([composite("0", parent="1"), composite("1", parent="0")], "form a cycle"),
        ([composite(f"{n}", 1, f"{n + 1}") for n in range(9)], "PodGroup a is over 4 levels"),
        (
            [composite("0", 1), pod_group("b", 1, "0", resourceClaims=[{"name": "c"}])],
            "PodGroup b: spec.resourceClaims",
        ),
    ],
)
def test_what_keeps_it_waiting_is_named(above, message):
    with pytest.raises(JobError, match=message):
        read([pod_group("a", 1, "0"), *above])


def test_each_object_gets_its_own_condition():
    _, tree, spec = read(SERVING)
    written = {
        each.name: (status["conditions"][0]["type"], status["conditions"][0]["status"])
        for each, status in COMPOSITES.statuses_inside(tree, spec, ["router", "b", "b"], 0, "")
    }
    assert written == {
        **dict.fromkeys(["top", "decode"], ("CompositePodGroupInitiallyScheduled", "True")),
        **dict.fromkeys(["router", "b"], ("PodGroupInitiallyScheduled", "True")),
    }
