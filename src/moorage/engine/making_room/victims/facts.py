"""How much it would cost to lose a pod, and when it will end by itself."""

from moorage.engine.state.tasks import Task

# The facts kept of each pod. Its requests follow them.
STATE, PRIORITY, RANK, STARTED, ENDS, STAYS, LEAF, BUDGET, REQUESTS = range(9)
NEVER = 1e11
"""Later than any time."""
_CLASS = 2**33
_MEANT_TO_STAY = frozenset(
    ("DaemonSet", "Node", "ReplicaSet", "ReplicationController", "StatefulSet")
)


def rank(task: Task) -> float:
    """Priority; and above that, under queues, having opted out and having started one's job."""
    ask, priority = task.ask, task.pod.priority
    if ask is None:
        return priority
    return priority + _CLASS * (2 * (not ask.preemptible) + ask.is_originator)


def pinned_rank(task: Task) -> float:
    """The same as a DaemonSet's pod sees it, for which a job's first pod goes last."""
    ask, priority = task.ask, task.pod.priority
    if ask is None:
        return priority
    return priority + _CLASS * (2 if ask.is_originator else not ask.preemptible)


def started(task: Task) -> float:
    time = task.pod.status.start_time
    return time.timestamp() if time else NEVER


def ends(task: Task, now: float) -> float:
    """The latest that a pod can end, counting from `now` if it has not started."""
    spec = task.pod.spec
    if spec.active_deadline_seconds is None:
        return NEVER
    lasts = min(spec.active_deadline_seconds + spec.termination_grace_period_seconds, NEVER)
    return min(min(started(task), now) + lasts, NEVER)


def meant_to_stay(task: Task) -> bool:
    controller = task.pod.controller
    return controller is not None and controller.kind in _MEANT_TO_STAY
