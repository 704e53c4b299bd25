"""`shortest-first`: each job takes its turn as if it had come later, the more so the more work.

That is all the ageing that it needs. A job that has waited out its delay goes before everything
that comes afterwards, and no rank has to change as time passes.
"""

import math

from moorage.objects.resources import Resources
from moorage.objects.size import accelerators

DELAY_PER_GPU_SECOND = 4.0
LONGEST_DELAY_SECONDS = 3 * 86400.0
_MILLICORES_LIKE_A_GPU = 8000


def size_of(requests: Resources) -> float:
    """In accelerators. A job with none is measured by its CPUs, of which it has at least one."""
    return accelerators(requests) or max(requests.get("cpu", 0), 1000) / _MILLICORES_LIKE_A_GPU


def delay(work: float) -> float:
    """In proportion at first. It nears the longest delay, but more work always means more."""
    if work == math.inf:
        return LONGEST_DELAY_SECONDS
    seconds = DELAY_PER_GPU_SECOND * work
    return seconds / math.hypot(1, seconds / LONGEST_DELAY_SECONDS)
