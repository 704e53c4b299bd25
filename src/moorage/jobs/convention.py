"""What a reader of one project's way of declaring jobs has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from moorage.jobs.model import JobSettings, JobSpec
from moorage.jobs.terms import NO_TERMS, Terms
from moorage.jobs.topology import NO_LEVELS, Levels
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod

T = TypeVar("T", bound=Object)


class Lookup(Protocol):
    """The cluster's other objects."""

    def get(self, kind: type[Any], name: str, namespace: str = "") -> Any: ...

    def all(self, kind: type[Any]) -> Iterable[Any]: ...


class Listed(NamedTuple):
    """A `Lookup` over objects by kind and key."""

    objects: Mapping[type[Object], Mapping[str, Any]] = {}

    def get(self, kind: type[Any], name: str, namespace: str = "") -> Any:
        return self.objects.get(kind, {}).get(f"{namespace}/{name}" if namespace else name)

    def all(self, kind: type[Any]) -> Iterable[Any]:
        return self.objects.get(kind, {}).values()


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
    owned_by = ""
    """Or one whose controller is of this kind."""
    marked_by: tuple[str, ...] = ()
    """The labels and annotations that `marks` and `levels` read, on any pod, group or owner."""
    derived = False
    """Whether its object is a workload rather than a group. Such a gang can do without it."""
    related: tuple[type[Object], ...] = ()
    """Other kinds that its objects refer to. A change to one has its gangs read again."""
    scheduler_name = ""
    """Whoever serves this name owns all the objects of the kind, even those with no pods."""
    has_status_subresource = True
    describes_nodes: type[Object] | None = None
    """A kind whose objects `node_labels` reads."""

    @abstractmethod
    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        """Called for every pod, so it must be quick."""

    @abstractmethod
    def read(
        self, group: T, gang: Membership, pods: Sequence[Pod], objects: Lookup
    ) -> JobSpec | None:
        """None if the pods are to be scheduled one by one. Raises JobError.

        `group` is the declaring object, or the oldest pod if the convention has no kind.
        """

    def without_object(self, pods: Sequence[Pod]) -> JobSpec | None:
        """What to go by while the declaring object is missing. With None the gang waits for it."""
        return None

    def carriers(self, group: T, objects: Lookup) -> Sequence[Object]:
        """The objects whose labels and annotations speak for the gang, the outermost first."""
        return (group,)

    def terms(self, group: T) -> Terms:
        """What the object's fields say of each member."""
        return NO_TERMS

    def marks(self, obj: Object, pod: Pod) -> Terms:
        """What the labels and annotations of a pod, or of its group or owner, say of that pod."""
        return NO_TERMS

    def looked_up(self, terms: Terms, pod: Pod, objects: Lookup) -> Terms:
        """What other objects say of a marked pod, given all else that is said of it."""
        return NO_TERMS

    def levels(self, said: Mapping[str, str], objects: Lookup) -> Levels:
        """What annotations say of topology, in another convention's gang. Raises JobError."""
        return NO_LEVELS

    def node_labels(self, objects: Lookup) -> Callable[[Node], Node]:
        """Gives nodes a label for each level of a topology that is kept in other objects."""
        return lambda node: node

    def status(self, group: T, counts: MemberCounts, now: float, message: str) -> dict[str, Any]:
        """The fields to merge into the object's status. `message` says why the gang waits."""
        return {}

    def statuses_inside(
        self, group: T, spec: JobSpec, started: Iterable[str], now: float, message: str
    ) -> Iterable[tuple[Object, dict[str, Any]]]:
        """Like `status`, for a gang of several objects. `started` has each bound member's role."""
        return ()

    def with_minimum(self, group: T, members: int) -> T:
        """The object as a person would edit it for a remedy, if a lower minimum can be one."""
        return group

    def with_smaller_members(self, pod: Pod, resource: str, most: int) -> Mapping[str, str]:
        """The annotations that must change along with a member's request, for trying a remedy."""
        return {}

    def copy_of_group(self, group: T, suffix: str) -> T:
        """The object of another job like it, for counting how many would fit."""
        meta = group.metadata
        return replace(
            group, metadata=replace(meta, name=meta.name + suffix, uid=meta.uid + suffix)
        )

    def copy_of_member(self, pod: Pod, gang: Membership, suffix: str) -> Pod:
        """A member of that job. Keys that do not name the gang may be there for selectors."""

        def renamed(marks: dict[str, str]) -> dict[str, str]:
            return marks | {
                k: gang.name + suffix for k in self.joined_by if marks.get(k) == gang.name
            }

        owners = tuple(
            replace(each, name=each.name + suffix)
            if self.derived and each.name == gang.name
            else each
            for each in pod.metadata.owner_references
        )
        labels, annotations = renamed(pod.labels), renamed(pod.annotations)
        meta = replace(
            pod.metadata, labels=labels, annotations=annotations, owner_references=owners
        )
        return replace(pod, metadata=meta)


class WithMinMember(Convention[T]):
    """For a kind that has `spec.minMember`."""

    def with_minimum(self, group: T, members: int) -> T:
        declared: Any = group
        return replace(group, spec=replace(declared.spec, min_member=members))
