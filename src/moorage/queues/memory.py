"""What the scheduler knows of the past, and cannot read off the cluster's objects.

These types are also the stored form. A change that an older release could not read needs a new
version in `kube/stored_usage.py`.
"""

from typing import Annotated, NamedTuple

import msgspec

from moorage.queues.run_times import PastRuns

_Amount = Annotated[float, msgspec.Meta(ge=0)]


class PastUse(NamedTuple):
    queue: str
    user: str
    """Empty for the queue as a whole."""
    half_life: Annotated[float, msgspec.Meta(ge=1)]
    used: dict[str, _Amount]
    """By resource, amounts times seconds, faded up to `Memory.at`."""


class Memory(msgspec.Struct, frozen=True, rename="camel"):
    """A copy that an engine hands out, and that another can be given."""

    at: float = 0.0
    """It accounts for all that happened up to this time, and for nothing later."""
    run_times: tuple[PastRuns, ...] = ()
    usage: tuple[PastUse, ...] = ()
