"""What the scheduler knows of the past, and cannot read off the cluster's objects.

These types are also its stored form, in the ConfigMap `USAGE_MAP`. A change to them needs a new
`VERSION`, and `decode` must go on reading the earlier ones.
"""

from typing import Annotated, NamedTuple

import msgspec

from moorage.objects.errors import MoorageError
from moorage.queues.run_times import PastRuns

USAGE_MAP = "moorage-usage"
VERSION = 1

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


class TooNew(MoorageError):
    """A later release stored it, so it must be left as it is."""


class _Versioned(msgspec.Struct):
    version: int


def encode(memory: Memory) -> str:
    fields = {"at": memory.at, "usage": memory.usage, "runTimes": memory.run_times}
    return msgspec.json.encode({"version": VERSION, **fields}).decode()


def decode(text: str) -> Memory:
    """Raises TooNew, or ValueError if it is damaged."""
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) > VERSION:
            raise TooNew(f"it has version {version}, and this release knows only {VERSION}")
        return msgspec.json.decode(text, type=Memory)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is damaged: {error}") from None
