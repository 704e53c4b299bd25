"""What a job needs, whichever convention declares it: a tree of groups, each with a minimum."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, Protocol

from moorage.objects.pod import Pod
from moorage.objects.quantity import ResourceList, parse_amount
from moorage.objects.resources import Resources

REQUIRED_TOPOLOGY = "moorage.dev/required-topology"
PREFERRED_TOPOLOGY = "moorage.dev/preferred-topology"
DISRUPTION = "moorage.dev/disruption"
MIN_MEMBER = "moorage.dev/min-member"
NOT_MADE = "moorage.dev/not-made"
"""On a pod that only a plan has: why its controller would not have created it yet."""
INTERRUPTIBLE = "moorage.dev/interruptible"
GOES_WHOLE = "moorage.dev/GangEvicted"
"""The condition that every member of a gang gets before any of them is evicted with the rest."""
STARTS_WITH = "moorage.dev/starts-with"
"""Set by each member's Binding, to the UID of the next member in the same plan. The last names the
first, so if any was left unbound, a bound member names a pending one."""


class JobError(Exception):
    """A job's declaration cannot be used, so its pods wait. The message names the field."""


class MissingGroup(JobError):
    """The object that declares the job does not exist, perhaps only not yet."""


class Disruption(StrEnum):
    """What evicting a member does to the others, once the job has started."""

    ALL = "all"
    """If it would fall below its minimum, it goes whole."""
    SINGLE = "single"
    """Nothing: it may lose any member."""


@dataclass(frozen=True, slots=True)
class Group:
    """Some of a job's pods. A pod's role is the name of its group, or of none: then the root's."""

    name: str = ""
    min_members: int = 0
    """Counting those of the groups below."""
    groups: tuple["Group", ...] = ()
    required_topology: str = ""
    preferred_topology: str = ""
    """Node labels, of which all its members must, or should, share one value."""
    min_groups: int | None = None
    """How many of `groups` must have their minimums. None is all."""

    def walk(self) -> Iterator["Group"]:
        """This group and those below it, parents first."""
        yield self
        for group in self.groups:
            yield from group.walk()

    @property
    def least(self) -> int:
        """The fewest members with which it stands."""
        below = sorted(group.least for group in self.groups)[: self.min_groups]
        return max(self.min_members, sum(below))

    def count(self, members: Mapping[str, int], fallen: list["Group"]) -> int | None:
        """Its members in groups that stand, or None if it does not. `fallen` gets those."""
        counts = [n for group in self.groups if (n := group.count(members, fallen)) is not None]
        total = members.get(self.name, 0) + sum(counts)
        needed = len(self.groups) if self.min_groups is None else self.min_groups
        if total >= self.min_members and len(counts) >= needed:
            return total
        fallen.append(self)
        return None


@dataclass(frozen=True, slots=True)
class JobSettings:
    """What the scheduler's configuration says of jobs. An id of 0 is unset."""

    disable_gang_scheduling: bool = False
    generate_unique_app_id: bool = False
    placeholder_image: str = "registry.k8s.io/pause:3.7"
    placeholder_run_as_user: int = 0
    placeholder_run_as_group: int = 0
    placeholder_fs_group: int = 0


class Placeholder(Protocol):
    """A pod that keeps the room of a member that does not exist yet."""

    def manifest(
        self, owner: Pod, job: str, queue: str, settings: JobSettings, suffix: str
    ) -> dict[str, Any]: ...


@dataclass(frozen=True)
class JobSpec:
    root: Group
    total: Resources = field(default_factory=dict)
    """What the job declares that it needs in all, if it does."""
    disruption: Disruption = Disruption.ALL
    placeholders: Mapping[str, Placeholder] = field(default_factory=dict)
    """By role. A job that has these starts before all its members exist."""
    hard: bool = True
    """Whether it is never to go on pod by pod."""
    timeout: float = 900.0
    """How many seconds it may hold room without being complete."""
    role_of: Mapping[str, str] = field(default_factory=dict)
    """By name, the roles of pods that do not state their own."""
    warnings: tuple[str, ...] = ()
    between_stages: bool = False
    """Its next pods were no part of its start, so they take their turn like a new job."""
    by_presence: bool = False
    """Its minimums rest on which pods exist, so they hold only once no more are arriving."""

    @cached_property
    def min_members(self) -> int:
        return self.root.least

    @cached_property
    def paths(self) -> dict[str, tuple[Group, ...]]:
        """By role, its group and those above it, the root first."""
        found: dict[str, tuple[Group, ...]] = {"": (self.root,)}
        for parent in self.root.walk():
            found.update((each.name, (*found[parent.name], each)) for each in parent.groups)
        return found

    @cached_property
    def has_topology(self) -> bool:
        return any(each.required_topology or each.preferred_topology for each in self.root.walk())

    def fallen(self, roles: Iterable[str]) -> list[Group]:
        """The groups that members with these roles leave below their minimums, the root last."""
        fallen: list[Group] = []
        self.root.count(Counter(role if role in self.paths else "" for role in roles), fallen)
        return fallen

    def stands_with(self, roles: Iterable[str]) -> bool:
        fallen = self.fallen(roles)
        return not fallen or fallen[-1] is not self.root


def job_spec(
    min_members: int,
    groups: Sequence[Group] = (),
    total: ResourceList | None = None,
    min_groups: int | None = None,
    **topology: str,
) -> JobSpec:
    """A job of at least one member, and of at least what its groups need. Raises JobError."""
    below = [each for group in groups for each in group.walk()]
    root = Group("", max(1, min_members), tuple(groups), min_groups=min_groups, **topology)
    if min_members < 0 or any(min(g.min_members, g.min_groups or 0) < 0 for g in root.walk()):
        raise JobError("a minimum number of members is negative")
    if len({"", *(each.name for each in below)}) <= len(below):
        raise JobError("each of its groups needs a name of its own")
    try:
        amounts = {name: parse_amount(name, quantity) for name, quantity in (total or {}).items()}
    except ValueError as error:
        raise JobError(f"spec.minResources: {error}") from None
    return JobSpec(root, {name: amount for name, amount in amounts.items() if amount > 0})
