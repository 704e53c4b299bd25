"""When two jobs would get the same answer, so that only the first need be asked about."""

import math
from collections import Counter

from moorage.engine.placing.placer import Placer
from moorage.engine.placing.slips import slips_of
from moorage.engine.state.backlog import Likeness
from moorage.engine.state.reservations import Purpose, Reservations
from moorage.engine.state.standing import owner_of
from moorage.engine.state.tasks import Gang, Job, Want, priority_of
from moorage.jobs.dependents import depends_on
from moorage.queues.ordering import peers


def likeness(job: Job, want: Want, placer: Placer, reservations: Reservations) -> Likeness | None:
    """All that a decision reads of the job, but its age. None if it is like no other."""
    tasks, lead = want.tasks, want.tasks[0]
    own = want.parts or want.anchors or job.urgent or job.guests or job in reservations.by_job
    if (
        own
        or lead.profile is None
        or lead.profile.extenders
        or not all(step.trusted for step in lead.profile.post_filter)
    ):
        return None
    if lead.ask and lead.ask.application.queue.properties.strict_fifo:
        return None  # those behind its head cost nothing as it is
    moved = (each for each in reservations.by_job.values() if each.purpose is Purpose.MOVE)
    if any(each.standing.owner == owner_of(lead) for each in moved):
        return None
    limits = [task.limit for task in tasks]
    least = min(limits)
    members = Counter(
        (
            placer.shape(task),
            task.pod.size.key,
            task.role if want.roles else "",
            task.pod.spec.preemption_policy,
            limit if limit == math.inf else limit - least,
            limit < math.inf and task.grace,
            task.interruptible,
            task.ask and peers(task.ask, len(tasks)),
        )
        for task, limit in zip(tasks, limits, strict=True)
    )
    kind = (
        frozenset(members.items()),
        (want.count, frozenset(want.roles.items()), want.required, want.preferred),
        (
            priority_of(tasks),
            lead.pod.namespace if lead.pod.critical or (lead.ask and lead.ask.pinned) else "",
        ),
        (type(job), lead.gang is None, lead.placeholder, bool(depends_on(lead.pod))),
        slips_of(lead),
        frozenset(job.undeclared().items()) if isinstance(job, Gang) else _keeper(lead.gang),
    )
    return Likeness(frozenset([kind]), least)  # a set keeps its hash


def _keeper(gang: Gang | None) -> Gang | None:
    """The gang, if it may keep room that only its own later pods can use."""
    return gang if gang and gang.spec and gang.spec.total and not gang.spec.placeholders else None
