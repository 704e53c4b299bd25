"""How long a pod may run, by what it says itself."""

import math
from collections.abc import Mapping

from moorage.objects.pod import Pod

KUEUE_MAXIMUM = "kueue.x-k8s.io/max-exec-time-seconds"
_LONGEST = 2**40


def own_limit(pod: Pod) -> float:
    """In seconds from its start. Infinite if it states none."""
    deadline, labels = pod.spec.active_deadline_seconds, pod.metadata.labels
    limit = math.inf if deadline is None else min(max(deadline, 0), _LONGEST)
    return min(limit, kueue_maximum(labels)) if KUEUE_MAXIMUM in labels else limit


def kueue_maximum(labels: Mapping[str, str]) -> float:
    """Kueue enforces only a positive 32-bit integer."""
    text = labels.get(KUEUE_MAXIMUM, "")
    valid = text.isascii() and text.isdigit() and len(text) <= 10 and 0 < int(text) < 2**31
    return int(text) if valid else math.inf
