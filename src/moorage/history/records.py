"""What is kept of each pod, and what can be asked of the place that keeps it."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from enum import StrEnum
from functools import lru_cache
from typing import Literal, NamedTuple, Protocol

import msgspec

from moorage.objects.resources import Resources

Outcome = Literal["", "succeeded", "failed", "evicted", "deleted"]


class PodRecord(msgspec.Struct, gc=False):
    """Times are Unix seconds."""

    uid: str
    namespace: str
    pod: str
    """With its namespace, as `job` is."""
    created: float
    job: str = ""
    """Its gang; or else its controller, unless that runs a service; or else itself."""
    job_uid: str = ""
    """Tells the job from its namesakes. Empty for a gang, which need have no object."""
    queue: str = ""
    user: str = ""
    priority: int = 0
    time_limit: float | None = None
    requests: str = "{}"
    """JSON with sorted keys, so that a database can group by it."""
    node: str = ""
    started: float | None = None
    ended: float | None = None
    outcome: Outcome = ""
    evicted: float | None = None
    displaced_by: str = ""
    """The job that needed its room."""
    reason: str = ""


class By(StrEnum):
    QUEUE = "queue"
    USER = "user"
    NAMESPACE = "namespace"


class Selection(msgspec.Struct, frozen=True):
    """What is empty selects all."""

    since: float
    until: float
    queue: str = ""
    """With those below it."""
    user: str = ""
    job: str = ""
    """Or one of its pods."""

    def is_of(self, record: PodRecord) -> bool:
        """Whether it is of the queue and the user."""
        in_queue = not self.queue or f"{record.queue}.".startswith(f"{self.queue}.")
        return in_queue and self.user in ("", record.user)


class Stretch(NamedTuple):
    """Runs of one size and owner that start in one bucket and end in one. Times are from the
    first bucket's start, and cut off at the selection's."""

    name: str
    requests: str
    first: int
    last: int
    runs: int
    sum_of_starts: float
    sum_of_ends: float


class Source(Protocol):
    """Its methods may block, and raise MoorageError."""

    @property
    def complete_since(self) -> float | None:
        """If it has only the recent past, when that begins."""

    def jobs(self, selection: Selection, most: int | None) -> list[PodRecord]:
        """All pods of the newest jobs, counted by name, of which the selection has a pod."""

    def stretches(
        self, selection: Selection, by: By, origin: float, step: float
    ) -> Iterable[Stretch]: ...


def encode_requests(requests: Resources) -> str:
    return msgspec.json.encode({n: a for n, a in requests.items() if a}, order="sorted").decode()


@lru_cache(maxsize=4096)
def decode_requests(text: str) -> Resources:
    return msgspec.json.decode(text, type=dict[str, int])


def in_units(amounts: Mapping[str, float]) -> dict[str, float]:
    return {name: round(amount / unit_of(name), 6) for name, amount in sorted(amounts.items())}


def unit_of(resource: str) -> int:
    """People count cores and GiB."""
    if resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-"):
        return 2**30
    return 1000 if resource == "cpu" else 1


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds), UTC)
