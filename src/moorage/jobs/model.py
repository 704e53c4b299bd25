"""What a job needs, whichever convention declares it: a tree of groups, each with a minimum."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Protocol

from moorage.objects.meta import Object
from moorage.objects.pod import Pod
from moorage.objects.quantity import ResourceList, parse_amount
from moorage.objects.resources import Resources

REQUIRED_TOPOLOGY = "moorage.dev/required-topology"
PREFERRED_TOPOLOGY = "moorage.dev/preferred-topology"
STARTS_WITH = "moorage.dev/starts-with"
"""Set by each member's Binding, to the UID of the next member in the same plan. The last names the
first, so if any was left unbound, a bound member names a pending one."""


class JobError(Exception):
    """A job's declaration cannot be used, so its pods wait. The message names the field."""


class Disruption(StrEnum):
    """What evicting a member does to the others, once the job has started."""

    ALL = "all"
    """If it would fall below its minimum, it goes whole."""
    SINGLE = "single"
    """Nothing: it may lose any member."""


@dataclass(frozen=True, slots=True)
class Group:
    """Some of a job's pods. A pod's role is the name of the group at a leaf."""

    name: str = ""
    min_members: int = 0
    """Counting those of the groups below."""
    groups: tuple["Group", ...] = ()
    required_topology: str = ""
    preferred_topology: str = ""
    """Node labels, of which all its members must, or should, share one value."""

    def walk(self) -> Iterator["Group"]:
        """This group and those below it, parents first."""
        yield self
        for group in self.groups:
            yield from group.walk()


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
    warnings: tuple[str, ...] = ()

    @property
    def min_members(self) -> int:
        return self.root.min_members

    @cached_property
    def roles(self) -> dict[str, int]:
        """The minimum of each role that has one."""
        below = (leaf for group in self.root.groups for leaf in group.walk() if not leaf.groups)
        return {leaf.name: leaf.min_members for leaf in below if leaf.min_members}

    def shortfall(self, roles: Iterable[str]) -> tuple[int, Counter[str]]:
        """How many more members it needs than some with these roles, and how many in each role."""
        have = Counter(roles)
        lacking = Counter(self.roles) - have
        return max(lacking.total(), self.min_members - have.total()), lacking

    def annotated_by(self, obj: Object) -> "JobSpec":
        """Our annotations, on a member or on its group, beat the convention's own fields."""
        required = obj.annotations.get(REQUIRED_TOPOLOGY, "").strip()
        preferred = obj.annotations.get(PREFERRED_TOPOLOGY, "").strip()
        if not (required or preferred):
            return self
        root = replace(
            self.root,
            required_topology=required or self.root.required_topology,
            preferred_topology=preferred or self.root.preferred_topology,
        )
        return replace(self, root=root)


def job_spec(
    min_members: int,
    groups: Sequence[Group] = (),
    total: ResourceList | None = None,
    **topology: str,
) -> JobSpec:
    """A job of at least one member, and of at least what its groups need. Raises JobError."""
    below = [each for group in groups for each in group.walk()]
    if min(min_members, *(each.min_members for each in below), 0) < 0:
        raise JobError("a minimum number of members is negative")
    try:
        amounts = {name: parse_amount(name, quantity) for name, quantity in (total or {}).items()}
    except ValueError as error:
        raise JobError(f"spec.minResources: {error}") from None
    minimum = max(1, min_members, sum(each.min_members for each in below if not each.groups))
    root = Group("", minimum, tuple(groups), **topology)
    return JobSpec(root, {name: amount for name, amount in amounts.items() if amount > 0})
