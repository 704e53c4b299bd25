"""How long each owner's jobs have lately run."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from moorage.objects.pod import Pod
from moorage.queues import metadata

RUNS_KEPT = 24
_KINDS_KEPT = 1500
"""With `RUNS_KEPT`, this holds what is stored to a third of a ConfigMap."""
_LONGEST_NAME = 100


class JobKind(NamedTuple):
    """Jobs that are taken to run about equally long."""

    namespace: str
    owner: str
    pods: int
    accelerators: float
    """Of one pod."""


class PastRuns(msgspec.Struct, frozen=True, array_like=True):
    """The stored form of one kind's run times."""

    kind: JobKind
    seconds: tuple[int, ...]
    """The oldest first."""


def owner_of(pod: Pod) -> str:
    """The pod's user. Pods that name none are told apart by the queue that they ask for."""
    user = metadata.user_of(pod)
    if user is metadata.NOBODY:
        return f"queue {metadata.requested_queue(pod.labels, pod.annotations)}"[:_LONGEST_NAME]
    return user.name[:_LONGEST_NAME]


class RunTimes:
    """The latest run times of the kinds of job that ended most recently."""

    def __init__(self, stored: Iterable[PastRuns] = ()) -> None:
        self._kinds: dict[JobKind, tuple[int, ...]] = {}
        """The one that ended longest ago comes first."""
        self._by_owner: dict[tuple[str, str], dict[JobKind, None]] = {}
        self.version = 0
        """Changes with each job that is learnt."""
        for runs in stored:
            self._keep(runs.kind, runs.seconds)

    def learn(self, kind: JobKind, seconds: float) -> None:
        self._keep(kind, (*self._kinds.get(kind, ()), max(round(seconds), 1)))
        self.version += 1

    def _keep(self, kind: JobKind, seconds: tuple[int, ...]) -> None:
        self._kinds.pop(kind, None)
        self._kinds[kind] = seconds[-RUNS_KEPT:]
        self._by_owner.setdefault(kind[:2], {})[kind] = None
        if len(self._kinds) > _KINDS_KEPT:
            oldest = next(iter(self._kinds))
            del self._kinds[oldest], self._by_owner[oldest[:2]][oldest]
            if not self._by_owner[oldest[:2]]:
                del self._by_owner[oldest[:2]]

    def longer_than(self, kind: JobKind, ran: float = 0.0) -> Sequence[int]:
        """The runs of this kind that took longer, or else all of its owner's that did."""
        own = [seconds for seconds in self._kinds.get(kind, ()) if seconds > ran]
        if own:
            return own
        others = self._by_owner.get(kind[:2], ())
        return [seconds for other in others for seconds in self._kinds[other] if seconds > ran]

    def stored(self) -> tuple[PastRuns, ...]:
        return tuple(PastRuns(kind, seconds) for kind, seconds in self._kinds.items())
