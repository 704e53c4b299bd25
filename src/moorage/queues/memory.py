"""What the scheduler knows of the past, and cannot read off the cluster's objects."""

import msgspec

from moorage.queues.run_times import PastRuns


class Memory(msgspec.Struct, frozen=True, rename="camel"):
    """A copy that an engine hands out, and that another can be given."""

    at: float = 0.0
    """It accounts for all that happened up to this time, and for nothing later."""
    run_times: tuple[PastRuns, ...] = ()
