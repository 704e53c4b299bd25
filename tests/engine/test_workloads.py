"""Gangs and terms that come from a pod's owner or group, as objects arrive in any order."""

import msgspec
import pytest

from moorage.jobs.conventions.jobset import JobSet
from moorage.jobs.conventions.kubeflow import PyTorchJob
from moorage.jobs.conventions.volcano import VolcanoPodGroup
from moorage.jobs.conventions.volcano_topology import HyperNode
from moorage.objects.kinds import Job, PriorityClass
from tests.support import workloads
from tests.support.builders import GPU, make, node, pod, queues
from tests.support.world import World

IN_GROUP = {"scheduling.k8s.io/group-name": "g"}


def nodes(count):
    return [node(f"n{n}", gpu=8) for n in range(count)]


def owned_by(kind, version):
    return {
        "ownerReferences": [
            {"apiVersion": version, "kind": kind, "name": "job", "controller": True}
        ]
    }


def pytorch_job(workers):
    (manifest,) = workloads.pytorch_job(workers, meta={"namespace": "default"})
    return msgspec.convert(manifest, PyTorchJob)


def member(name, **fields):
    role = name.rstrip("0123456789")
    labels, meta = (
        {"training.kubeflow.org/replica-type": role},
        owned_by("PyTorchJob", "kubeflow.org/v1"),
    )
    return pod(name, gpu=8 if role == "worker" else None, labels=labels, meta=meta, **fields)


def test_a_derived_gang_waits_for_pods_that_are_slow_to_come():
    world = World(*nodes(2), pytorch_job(2), member("master"), member("worker0")).run(60)
    assert "has 2 of the 3 pods" in world.why("master")
    assert len(world.add(member("worker1")).run().placed) == 3


def test_pods_that_come_before_their_workload_wait_for_it():
    world = World(*nodes(2), member("master"), member("worker0")).run(1)
    assert not world.add(pytorch_job(2)).run(60).placed


@pytest.mark.parametrize(("count", "placed"), [(1, 0), (2, 3)])
def test_without_their_workload_the_pods_that_exist_are_the_gang(count, placed):
    world = World(*nodes(count), member("master"), member("worker0"), member("worker1")).run(5)
    assert len(world.placed) == placed


def test_a_replacement_does_not_wait_for_members_that_finished_and_were_deleted():
    world = World(*nodes(2), pytorch_job(2), *map(member, ("master", "worker0", "worker1"))).run()
    world.finish("worker0", "worker1").run().add(member("worker2")).run(5)
    assert world.placed.keys() == {"master", "worker2"}


def test_a_derived_gang_is_evicted_whole():
    world = World(*nodes(2), pytorch_job(2), *map(member, ("master", "worker0", "worker1"))).run()
    assert world.add(pod("urgent", gpu=8, priority=9)).run().evicted == [
        "master",
        "worker0",
        "worker1",
    ]


def test_an_annotation_on_a_job_reaches_pods_that_came_first():
    pods = [pod(f"p{n}", gpu=8, meta=owned_by("Job", "batch/v1")) for n in range(2)]
    job = make(Job, "job", annotations={"moorage.dev/min-member": "all"}, spec={"parallelism": 2})
    world = World(*nodes(1), *pods, job).run(5)
    assert not world.placed
    assert len(world.add(make(Job, "job", spec={"parallelism": 2})).run().placed) == 1


def test_any_owners_pods_are_a_gang_by_their_template():
    said, meta = {"moorage.dev/min-member": "2"}, owned_by("Workflow", "example.com/v1")
    world = World(*nodes(2), pod("a", annotations=said, meta=meta)).run(5)
    assert not world.placed
    assert len(world.add(pod("b", annotations=said, meta=meta)).run().placed) == 2


def test_a_pod_that_is_annotated_later_joins_its_group():
    world = World(make(VolcanoPodGroup, "g", spec={"minMember": 2}), pod("a", gpu=8)).run()
    world.edit("a", metadata={"annotations": IN_GROUP}).add(*nodes(1)).run(5)
    assert "has 1 of the 2 pods" in world.why("a")


def test_a_groups_priority_follows_the_group_and_its_class():
    group = make(VolcanoPodGroup, "g", spec={"minMember": 1, "priorityClassName": "high"})
    waiting = pod("new", gpu=8, annotations=IN_GROUP)
    world = World(*nodes(1), pod("old", gpu=8, on="n0", priority=5), waiting, group).run(5)
    assert not world.evicted
    assert world.add(make(PriorityClass, "high", value=9)).run(5).evicted == ["old"]
    world.finish("old").run().add(pod("later", gpu=8, priority=7)).run(5)
    assert world.evicted == ["old"]
    assert world.add(make(VolcanoPodGroup, "g", spec={"minMember": 1})).run(5).evicted == [
        "new",
        "old",
    ]


def test_a_waiting_pod_follows_its_groups_queue_and_a_running_one_stays():
    def group(queue):
        return make(VolcanoPodGroup, "g", spec={"minMember": 1, "queue": queue})

    tree = queues({"name": "a", "resources": {"max": {GPU: 4}}}, {"name": "b"}, {"name": "default"})
    waiting = pod("p", gpu=8, annotations=IN_GROUP)
    world = World(*nodes(1), waiting, queues=tree).run(5).add(group("a")).run(5)
    assert "root.a" in world.why("p")
    assert world.add(group("b")).run(5).placed
    world.add(group("nowhere")).run(5)
    assert world.engine.view.tree.queues["root.b"].used[GPU] == 8


def test_hyper_nodes_that_come_or_change_later_count():
    def switch(*names):
        members = [{"type": "Node", "selector": {"exactMatch": {"name": n}}} for n in names]
        return make(HyperNode, "s", spec={"tier": 1, "members": members})

    spec = {"minMember": 2, "networkTopology": {"highestTierAllowed": 1}}
    pods = [pod(name, gpu=8, annotations=IN_GROUP) for name in "ab"]
    world = World(*nodes(4), make(VolcanoPodGroup, "g", spec=spec), *pods).run(5)
    assert "needs a HyperNode" in world.why("a")
    assert not world.add(switch("n0")).run(5).placed
    assert set(world.add(switch("n2", "n3")).run(5).placed.values()) == {"n2", "n3"}


def test_a_derived_gang_does_not_wait_for_pods_that_are_another_schedulers():
    master = member("master", on="n0", schedulerName="other")
    world = World(
        *nodes(2), pytorch_job(2), master, member("worker0"), also_ours=["default-scheduler"]
    ).run(60)
    assert world.placed.keys() == {"master"}
    assert len(world.add(member("worker1")).run().placed) == 3


def test_a_later_stage_starts_together_and_does_not_jump_the_line():
    def of_job(name, role, **fields):
        labels = {JobSet.NAME_LABEL: "job", JobSet.ROLE_LABELS[0]: role}
        return pod(name, labels=labels, **fields)

    order = {"startupPolicyOrder": "InOrder"}
    (manifest,) = workloads.jobset(2, meta={"namespace": "default"}, startupPolicy=order)
    world = World(*nodes(2), msgspec.convert(manifest, JobSet), of_job("driver", "driver")).run()
    assert world.add(of_job("w0", "workers", gpu=8)).run(60).placed.keys() == {"driver"}
    world.add(of_job("w1", "workers", gpu=8), pod("high", gpu=8, priority=1)).run(5)
    assert world.placed.keys() == {"driver", "high"} and not world.evicted
    assert len(world.finish("high").run().placed) == 3


def test_an_owner_that_never_comes_delays_only_its_first_pod():
    def owned(name):
        return pod(name, meta=owned_by("Job", "batch/v1"), schedulerName="moorage")

    profile = {"schedulerName": "moorage"}
    world = World(*nodes(1), owned("a"), take_all=False, profile=profile).run()
    assert not world.placed and "a" in world.run(1).placed
    assert "b" in world.finish("a").add(owned("b")).run().placed


@pytest.mark.parametrize(("succeeded", "starts"), [(0, False), (4, True)])
def test_a_jobs_last_pod_does_not_wait_for_those_that_ended_and_were_deleted(succeeded, starts):
    spec, said = {"parallelism": 3, "completions": 5}, {"moorage.dev/min-member": "all"}
    job = make(Job, "job", annotations=said, spec=spec, status={"succeeded": succeeded})
    world = World(*nodes(3), job, pod("last", meta=owned_by("Job", "batch/v1"))).run(5)
    assert bool(world.placed) == starts


@pytest.mark.parametrize(("succeeded", "placed"), [(0, 0), (1, 2)])
def test_nor_does_a_jobset_wait_for_a_job_that_has_succeeded(succeeded, placed):
    (manifest,) = workloads.jobset(2, meta={"namespace": "default"})
    manifest["status"] = {"replicatedJobsStatus": [{"name": "driver", "succeeded": succeeded}]}
    labels = {JobSet.NAME_LABEL: "job", JobSet.ROLE_LABELS[0]: "workers"}
    pods = [pod(f"w{n}", gpu=8, labels=labels) for n in range(2)]
    assert len(World(*nodes(2), msgspec.convert(manifest, JobSet), *pods).run(5).placed) == placed
