"""Tries a remedy on the engine's real state, in a question that leaves no trace."""

from collections.abc import Sequence
from dataclasses import replace

from moorage.engine.causes import SpareMember
from moorage.engine.view import Task, View, Want
from moorage.explain.applying import edit_for
from moorage.explain.changes import (
    AddNodes,
    Annotate,
    Change,
    LimitApplications,
    MovePods,
    OwnApplication,
    RelaxTopology,
    Remove,
    SetMinMember,
    UseQueue,
    edited,
)
from moorage.explain.obstacles import Obstacle, is_offered, try_to_start, want_of
from moorage.explain.remedies import Changes, Started
from moorage.explain.selecting import job_name
from moorage.explain.summary import Summary
from moorage.jobs.conventions import membership_of
from moorage.jobs.conventions.yunikorn_placeholders import TASK_GROUP_NAME
from moorage.objects.node import Node
from moorage.objects.pod import Pod


def try_changes(view: View, tasks: Sequence[Task], changes: Changes) -> Started | Obstacle | None:
    """Whether the pods would start with these changes if they were next in the queue.

    None if only a whole plan can tell.
    """
    if not (is_offered(tasks[0]) or _only_ungated(view, tasks, changes)) or any(
        map(_changes_intake, changes)
    ):
        return None
    want, lead = want_of(tasks), tasks[0]
    stand_ins = {task: view.stand_in(task, edited(task.pod, changes)) for task in want.tasks}
    edit, changed = (
        edit_for(view, want.tasks, changes),
        _regrouped(want.swapped(stand_ins), changes),
    )
    objects = [each for each in edit.objects if isinstance(each, Node | Pod)]
    with view.supposing(objects, edit.bounds, edit.guarantees):
        if (found := try_to_start(view, changed, want.tasks)) is None:
            left_out = changed.count < want.count  # a remedy starts all the pods
            return (
                Obstacle(Summary.of(SpareMember(lead.job.gang_name)))
                if left_out
                else Started("trial")
            )
        # Nobody buys nodes, or moves pods, only to evict others as well.
        may_evict = changed.count == want.count and not any(
            isinstance(each, AddNodes | MovePods) for each in changes
        )
        victims = view.victims(changed, want.tasks) if may_evict else None
    if victims is None:
        return found
    return Started("trial", {task.pod.key: job_name(task.pod, task) for task in victims})


def _only_ungated(view: View, tasks: Sequence[Task], changes: Changes) -> bool:
    """A gated pod has yet to join its queue and its gang, so it must have neither."""
    alone = view.tree is None and membership_of(tasks[0].pod) is None
    return alone and Remove("spec.schedulingGates") in changes


def _changes_intake(change: Change) -> bool:
    """A trial cannot give a pod another queue, application or task group."""
    regroups = isinstance(change, Annotate) and change.key == TASK_GROUP_NAME
    return regroups or isinstance(change, UseQueue | OwnApplication | LimitApplications)


def _regrouped(want: Want, changes: Changes) -> Want:
    for change in changes:
        gang = want.tasks[0].gang
        if isinstance(change, RelaxTopology):
            want = _relaxed(want, change)
        elif isinstance(change, SetMinMember) and gang and gang.spec:
            want = replace(want, count=max(want.count - gang.spec.min_members + change.to, 1))
    return want


def _relaxed(want: Want, change: RelaxTopology) -> Want:
    want = replace(want, parts=[_relaxed(part, change) for part in want.parts])
    if want.required != change.topology:
        return want
    return replace(want, required=change.to, preferred=change.topology)
