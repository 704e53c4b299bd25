"""How long a pod may run, by what it and its job say."""

import math
from collections.abc import Iterable, Mapping

from moorage.jobs.terms import Terms
from moorage.objects.kinds import Job
from moorage.objects.meta import Object
from moorage.objects.pod import Pod

KUEUE_MAXIMUM = "kueue.x-k8s.io/max-exec-time-seconds"
_LONGEST = 2**40


def own_limit(pod: Pod) -> float:
    """In seconds from its start. Infinite if it states none."""
    return _least(pod.spec.active_deadline_seconds, pod.metadata.labels)


def with_limits(terms: Terms, pod: Pod, owners: Iterable[Object]) -> Terms:
    """With the limits of the pod's Job, and of the workloads above that."""
    for owner in owners:
        seconds = owner.spec.active_deadline_seconds if isinstance(owner, Job) else terms.limit
        if (limit := _least(seconds, owner.labels)) == math.inf:
            continue
        terms = terms._replace(limit=limit if terms.limit is None else min(limit, terms.limit))
        if isinstance(owner, Job):  # its time runs while its pods wait, and none is older than it
            start = owner.start.start_time
            terms = terms._replace(deadline=(start.timestamp() if start else pod.created) + limit)
    return terms


def _least(deadline: float | None, labels: Mapping[str, str]) -> float:
    limit = math.inf if deadline is None else min(max(deadline, 0), _LONGEST)
    if (text := labels.get(KUEUE_MAXIMUM)) is None:
        return limit
    # Kueue enforces only a positive 32-bit integer.
    valid = text.isascii() and text.isdigit() and len(text) <= 10 and 0 < int(text) < 2**31
    return min(limit, int(text)) if valid else limit
