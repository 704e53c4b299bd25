"""Tries a remedy on the engine's real state, in a question that leaves no trace."""

from collections.abc import Sequence

from moorage.engine.view import Task, View
from moorage.explain.applying import edit_for
from moorage.explain.changes import edited
from moorage.explain.obstacles import Obstacle, try_to_start, want_of
from moorage.explain.remedies import Changes, Started
from moorage.explain.summary import Summary
from moorage.jobs.conventions import membership_of
from moorage.objects.node import Node
from moorage.objects.pod import Pod

_CANNOT_TELL = Obstacle(Summary("error", "only a whole plan can try this"))


def try_changes(view: View, tasks: Sequence[Task], changes: Changes) -> Started | Obstacle:
    """Whether the pods would start with these changes if they were next in the queue."""
    lead, gang = tasks[0], tasks[0].gang
    outside = (view.tree is not None and lead.ask is None) or (membership_of(lead.pod) and not gang)
    gathering = gang and not gang.pending and (gang.spec is None or not gang.under_way)
    if outside or (gathering and view.cause(lead).kind in ("gang", "quota")) or lead.barred:
        return _CANNOT_TELL
    want = want_of(tasks)
    stand_ins = [view.stand_in(task, edited(task.pod, changes)) for task in want.tasks]
    if any(task.pod.spec.scheduling_gates for task in stand_ins):
        return _CANNOT_TELL
    edit = edit_for(view, want.tasks, changes)
    with view.supposing(
        [each for each in edit.objects if isinstance(each, Node | Pod)], edit.bounds
    ):
        found = try_to_start(
            view, want.swapped(dict(zip(want.tasks, stand_ins, strict=True))), lifted=want.tasks
        )
    return found or Started("trial")
