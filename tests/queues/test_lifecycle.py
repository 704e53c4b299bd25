import pytest

from moorage.objects.errors import InputError
from moorage.queues import Rejected, State
from tests.queues.harness import Harness, queue

CREATING = [{"name": "provided", "create": True}]


def test_an_application_completes_after_thirty_empty_seconds_and_takes_its_queues_along():
    world = Harness(placementrules=CREATING)
    application = world.add("p", "root.a.b", app="job").application
    assert application.state is State.ACCEPTED
    world.run()
    assert application.state is State.RUNNING
    world.remove("p")
    world.wait(29)
    assert (application.state, world.tree.next_time()) == (State.COMPLETING, 30)
    assert world.add("again", app="job").application.state is State.RUNNING
    world.remove("again")
    world.wait(30)
    assert application.state is State.COMPLETED
    assert (list(world.tree.finished), list(world.tree.queues)) == ([application], ["root"])


def test_a_failed_application_refuses_pods_until_its_own_are_gone():
    world = Harness(queue("q"))
    application = world.add("p", "q", app="job").application
    world.tree.fail(application, 0)
    with pytest.raises(Rejected, match="job has failed"):
        world.add("late", "q", app="job")
    world.remove("p")
    assert application.state is State.FAILED
    assert world.add("retry", "q", app="job").application is not application


def test_a_reload_keeps_usage_and_lets_through_what_now_fits():
    world = Harness(queue("q", most={"vcore": 1}))
    for name in "abcd":
        world.add(name, "q", user="sue")
    assert world.run() == ["a"]
    world.reconfigure(queue("q", most={"vcore": 2}))
    assert world.run() == ["b"]
    world.reconfigure(queue("q", limits=[{"users": ["sue"], "maxapplications": 3}]))
    assert world.run() == ["c"]


def test_a_dropped_queue_drains():
    world = Harness(queue("top", queue("q")), queue("idle"))
    world.running("p", "root.top.q", app="job")
    world.reconfigure()
    assert list(world.tree.queues) == ["root", "root.top", "root.top.q"]
    with pytest.raises(Rejected, match="draining"):
        world.add("new", "root.top.q")
    world.add("more", app="job")
    assert world.run() == ["more"]
    world.reconfigure(queue("top", queue("q")))
    world.add("new", "root.top.q")
    world.reconfigure()
    world.remove("p", "more", "new")
    world.wait(30)
    assert list(world.tree.queues) == ["root"]


def test_an_occupied_leaf_cannot_become_a_parent():
    world = Harness(queue("q"), queue("other"))
    world.running("p", "q")
    before = world.tree.config
    with pytest.raises(InputError, match=r"queue root\.q: cannot become a parent while"):
        world.reconfigure(queue("q", queue("child")))
    assert world.tree.config is before and "root.other" in world.tree.queues
    world.remove("p")
    world.reconfigure(queue("q", queue("child")))
    world.add("p", "root.q.child")
    with pytest.raises(InputError, match="cannot become a leaf"):
        world.reconfigure(queue("q"))


def test_a_template_edit_reaches_live_queues_and_a_dynamic_queue_can_become_managed():
    def top(cores, *children):
        template = {"resources": {"max": {"vcore": cores}}}
        fair = {"application.sort.policy": "fair"}
        return queue("top", *children, parent=True, childtemplate=template, properties=fair)

    world = Harness(top(1), placementrules=CREATING)
    early = world.add("early", "root.top.deep.early").application.queue
    world.reconfigure(top(2), placementrules=CREATING)
    late = world.add("late", "root.top.deep.late").application.queue
    assert (early.max, late.max, late.parent.max) == ({"cpu": 2000}, {"cpu": 2000}, {})
    assert not late.properties.fair
    world.reconfigure(top(2, queue("deep", queue("late"))))
    assert (late.max, late.properties.fair) == ({}, True)


def test_which_properties_pass_to_children():
    def child_of(properties):
        world = Harness(queue("a", queue("b"), properties=properties))
        return world.tree.queues["root.a.b"].written_properties

    own = {"priority.offset": "1", "priority.policy": "fence", "moorage.dev/weight": "2"}
    passed = {"preemption.delay": "1s", "unknown": "x", "preemption.policy": "disabled"}
    assert child_of(own | passed) == passed
    assert child_of({"preemption.policy": "fence"}) == {}
