"""What a reader of one project's way of declaring jobs has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from moorage.jobs.model import JobSettings, JobSpec
from moorage.objects.meta import Object
from moorage.objects.pod import Pod

T = TypeVar("T", bound=Object)

Lookup = Callable[[type[Any], str], Any]
"""Gives the cluster-wide object of a kind and name, or None."""


class Membership(NamedTuple):
    """A pod's place in a gang."""

    convention: "Convention[Any]"
    namespace: str
    name: str
    """Of the object that declares the gang, if one does."""
    role: str = ""
    part: tuple[str, ...] = ()
    """Which gang, if the object declares several."""

    @property
    def gang(self) -> "Membership":
        """The same for all the members of one gang."""
        return self._replace(role="") if self.role else self

    @property
    def key(self) -> str:
        return "/".join(filter(None, (self.namespace, self.name, *self.part)))


class MemberCounts(NamedTuple):
    """The members that exist, each counted once."""

    pending: int = 0
    bound: int = 0
    """On a node, but not yet running."""
    running: int = 0
    succeeded: int = 0
    failed: int = 0

    @property
    def unfinished(self) -> int:
        return self.pending + self.bound + self.running


class Convention(ABC, Generic[T]):
    """One way of saying that pods form a gang. `T` is the kind of object that declares it."""

    kind: type[T] | None = None
    """None if the pods themselves do."""
    declares_several = False
    """Whether one object declares several gangs, told apart by `Membership.part`."""
    joined_by: tuple[str, ...] = ()
    """If given, only a pod with one of these labels or annotations can be a member."""
    related: tuple[type[Object], ...] = ()
    """Other kinds that its objects refer to. A change to one has its gangs read again."""
    scheduler_name = ""
    """Whoever serves this name owns all the objects of the kind, even those with no pods."""

    @abstractmethod
    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        """Called for every pod, so it must be quick."""

    @abstractmethod
    def read(self, group: T, gang: Membership, pods: Sequence[Pod]) -> JobSpec | None:
        """None if the pods are to be scheduled one by one. Raises JobError.

        `group` is the declaring object, or the oldest pod if the convention has no kind.
        """

    def resolved(self, group: T, get: Lookup) -> T:
        """The object with what it refers to filled in, for `read`. Raises JobError."""
        return group

    def status(self, group: T, counts: MemberCounts, now: float, message: str) -> dict[str, Any]:
        """The fields to merge into the object's status. `message` says why the gang waits."""
        return {}

    def statuses_inside(
        self, group: T, spec: JobSpec, started: Iterable[str], now: float, message: str
    ) -> Iterable[tuple[Object, dict[str, Any]]]:
        """Like `status`, for a gang of several objects. `started` has each bound member's role."""
        return ()

    def with_minimum(self, group: T, members: int) -> T:
        """The object as a person would edit it, for trying a remedy."""
        declared: Any = group
        return replace(group, spec=replace(declared.spec, min_member=members))
