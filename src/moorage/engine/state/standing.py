"""Where a waiting job stands beside another, which decides who may pass whose reservation."""

from typing import NamedTuple

from moorage.engine.state.tasks import Job, Task, Want, may_preempt, priority_of
from moorage.jobs.dependents import depends_on
from moorage.objects.node import HOSTNAME
from moorage.queues import Queue
from moorage.queues.meter import Meter
from moorage.queues.ordering import application_rank, used_less
from moorage.queues.preemption import guarantor
from moorage.queues.ranking import Rank


class Standing(NamedTuple):
    """What decides which reservations a job may pass."""

    job: Job
    priority: int
    leaf: Queue | None
    guarantor: Queue | None
    """The queue whose guarantee covers it, if any does."""
    turn: Rank
    """Its place in its leaf."""
    share: Meter | None
    """Its user's past use. That changes while it waits, so `turn` leaves it out."""
    lasts: float
    interruptible: bool
    evicts: bool
    exempt: bool
    """Some of its members are on nodes and need the rest, or it has one node to run on."""
    continues: bool
    """A running pod needs it, and may be among those that a reservation waits for."""
    owner: str

    @classmethod
    def of(cls, job: Job, want: Want) -> "Standing":
        tasks, lead = want.tasks, want.tasks[0]
        asks = [task.ask for task in want.cheapest() if task.ask]
        application = asks[0].application if asks else None
        first = min(task.serial for task in tasks)
        return cls(
            job,
            priority_of(tasks),
            application.queue if application else None,
            guarantor(asks, job.to_come) if asks else None,
            (application_rank(asks[0].application, lead.ask) if asks else (), first),
            application.share if application else None,
            max(task.lasts for task in tasks),
            all(task.interruptible for task in tasks),
            may_preempt(tasks),
            bool(lead.ask and lead.ask.admitted and HOSTNAME in lead.pod.spec.node_selector)
            or bool(job is lead and lead.ask and lead.ask.pinned)
            or job.incomplete,
            not lead.placeholder and bool(depends_on(lead.pod)),
            owner_of(lead),
        )


def owner_of(task: Task) -> str:
    """What a pod has in common with the one that replaces it."""
    controller = task.pod.controller
    return f"{task.pod.namespace}/{controller.uid}" if controller else task.pod.key


def displaces(one: Standing, other: Standing) -> bool:
    """Unlike `outranks` this has no cycles, so jobs cannot oust each other for ever."""
    falls = one.priority == other.priority and other.guarantor and not one.guarantor
    return outranks(one, other) and not (falls or outranks(other, one))


def outranks(one: Standing, other: Standing) -> bool:
    """By priority, guarantee, past use or its leaf's order. Two jobs can each outrank the other."""
    if one.priority > other.priority:
        return True
    if one.leaf is other.leaf:
        if one.priority == other.priority and one.share and other.share:
            return (one.share.rank, one.turn) < (other.share.rank, other.turn)
        return one.priority == other.priority and one.turn < other.turn
    if one.priority == other.priority and (one.guarantor is None) == (other.guarantor is None):
        return bool(one.leaf and other.leaf and used_less(one.leaf, other.leaf))
    beyond = other.guarantor is None and other.leaf is not None
    return bool(one.guarantor and other.leaf and beyond and one.guarantor not in other.leaf.lineage)
