"""The status that each kind of PodGroup's operators wait for."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from moorage.objects.podgroup import (
    CoschedulingPodGroup,
    KubernetesPodGroup,
    PodGroup,
    VolcanoPodGroup,
)

_SCHEDULED = "PodGroupScheduled"
_ENDED = ("Completed", "Failed", "Finished")


class GangCounts(NamedTuple):
    """The members that exist, each counted once."""

    pending: int = 0
    bound: int = 0
    """On a node, but not yet running."""
    running: int = 0
    succeeded: int = 0
    failed: int = 0


def pod_group_status(
    group: PodGroup, counts: GangCounts, now: float, message: str = ""
) -> dict[str, Any] | None:
    """The fields to merge into the status, or None if it is right or is not ours to write.

    `message` says why the gang waits, if it has been tried.
    """
    if isinstance(group, KubernetesPodGroup):
        return _kubernetes_status(group, counts, now, message)
    if isinstance(group, CoschedulingPodGroup):
        phase = _coscheduling_phase(group, counts)
    elif isinstance(group, VolcanoPodGroup):
        phase = _volcano_phase(group, counts)
    else:
        return None
    before = group.status
    ended = before.phase in _ENDED and not (counts.pending or counts.bound or counts.running)
    if ended and counts.succeeded + counts.failed <= before.succeeded + before.failed:
        return None  # deleting its finished pods does not undo what they did
    wanted = {
        "phase": phase,
        "running": counts.running,
        "succeeded": counts.succeeded,
        "failed": counts.failed,
    }
    differs = any(getattr(group.status, key) != value for key, value in wanted.items())
    return wanted if differs else None


def _coscheduling_phase(group: CoschedulingPodGroup, counts: GangCounts) -> str:
    minimum = max(1, group.spec.min_member)
    if counts.succeeded >= minimum:
        return "Finished"
    if counts.failed and counts.failed + counts.running + counts.succeeded >= minimum:
        return "Running" if counts.running + counts.succeeded >= minimum else "Failed"
    if counts.running + counts.succeeded >= minimum:
        return "Running"
    if sum(counts) >= minimum:
        return "Scheduling"
    return group.status.phase if group.status.phase in ("Finished", "Failed") else "Pending"


def _volcano_phase(group: VolcanoPodGroup, counts: GangCounts) -> str:
    """Never Pending: Volcano's job controller creates no pod until the group has left that."""
    if sum(counts) - counts.pending >= max(1, group.spec.min_member):
        return "Running" if counts.pending or counts.bound or counts.running else "Completed"
    return "Unknown" if counts.running and counts.pending else "Inqueue"


def _kubernetes_status(
    group: KubernetesPodGroup, counts: GangCounts, now: float, message: str
) -> dict[str, Any] | None:
    current = next((c for c in group.status.conditions or () if c.type == _SCHEDULED), None)
    if current and current.status == "True":
        return None  # it records that the gang started, whatever happens later
    gang = group.spec.scheduling_policy.gang
    if sum(counts) - counts.pending >= max(1, gang.min_count if gang else 1):
        status, reason, message = "True", "Scheduled", ""
    elif message and not (current and current.message == message):
        status, reason = "False", "Unschedulable"
    else:
        return None
    condition = {
        "type": _SCHEDULED,
        "status": status,
        "reason": reason,
        "message": message,
        "lastTransitionTime": datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
    }
    return {"conditions": [condition]}
