"""Which of a job's pending pods must be placed together, given those that already count."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import Generic, Protocol, TypeVar

from moorage.jobs.model import Group, JobSpec
from moorage.objects.pod import Pod
from moorage.objects.size import accelerators

_MAX_CHOICES = 256


class Member(Protocol):
    pod: Pod
    role: str


M = TypeVar("M", bound=Member)


@dataclass(slots=True)
class Wanted(Generic[M]):
    """Pods, the preferred first, and how many of them must be placed together."""

    tasks: Sequence[M]
    count: int = 1
    roles: Mapping[str, int] = field(default_factory=dict)
    """How many of those outside `parts` must have each role."""
    parts: Sequence["Wanted[M]"] = ()
    """Groups among them that have a topology of their own, or that it can do without."""
    min_parts: int = 0
    required: str = ""
    preferred: str = ""
    anchors: Sequence[str] = ()
    """The nodes of members that are placed already, which fix the domains."""

    @property
    def loose(self) -> Sequence[M]:
        """The pods that are in none of its parts."""
        inside = {task for part in self.parts for task in part.tasks}
        return [task for task in self.tasks if task not in inside] if inside else self.tasks

    @property
    def missing(self) -> int:
        """How many more pods would have to exist."""
        have = Counter(task.role for task in self.loose)
        parts = sorted(part.missing for part in self.parts)[: self.min_parts]
        absent = self.min_parts - len(parts)
        lacking = (Counter(self.roles) - have).total() + sum(parts) + absent
        return max(lacking, self.count - len(self.tasks))

    def cheapest(self) -> Sequence[M]:
        """Enough of the pods to meet the minimum, for asking the quota before planning."""
        if len(self.tasks) == self.count:
            return self.tasks
        chosen: list[M] = []
        loose = sorted(self.loose, key=lambda task: _size([task]))
        parts = sorted((part.cheapest() for part in self.parts), key=_size)
        for number, part in enumerate(parts):
            if number < self.min_parts or len(chosen) + len(loose) < self.count:
                chosen += part
        return chosen + _enough(loose, self.count - len(chosen), self.roles)

    def choices(self, kind_of: Callable[[M], Hashable]) -> Iterator["Wanted[M]"]:
        """Different ways to meet the minimum with no pod to spare, the preferred pods first.

        The pods of its parts, if it has any, are not chosen among.
        """
        if self.parts or len(self.tasks) == self.count:
            yield self
            return
        alike: dict[Hashable, list[M]] = {}
        for task in self.tasks:
            alike.setdefault((kind_of(task), self.roles.get(task.role) and task.role), []).append(
                task
            )
        ways = [_enough(self.tasks, self.count, self.roles), self.cheapest()]
        groups = list(alike.values())
        ranges = [range(min(len(each), self.count), -1, -1) for each in groups[:-1]]
        for numbers in islice(product(*ranges), _MAX_CHOICES):
            if (rest := self.count - sum(numbers)) in range(len(groups[-1]) + 1):
                ways.append(
                    [t for g, n in zip(groups, (*numbers, rest), strict=True) for t in g[:n]]
                )
        seen = set()
        for way in ways:
            chosen = frozenset(way)
            if chosen not in seen and not Counter(self.roles) - Counter(t.role for t in way):
                seen.add(chosen)
                yield replace(self, tasks=[task for task in self.tasks if task in chosen])

    def swapped(self, others: Mapping[M, M]) -> "Wanted[M]":
        """The same, with other pods in the places of these."""
        parts = [part.swapped(others) for part in self.parts]
        return replace(self, tasks=[others[task] for task in self.tasks], parts=parts)


def _size(tasks: Iterable[Member]) -> tuple[float, int]:
    requests = [task.pod.requests for task in tasks]
    return sum(map(accelerators, requests)), sum(sum(each.values()) for each in requests)


def _enough(tasks: Iterable[M], count: int, roles: Mapping[str, int]) -> list[M]:
    left, chosen = dict(roles), []
    others = max(0, count - sum(left.values()))
    for task in tasks:
        if left.get(task.role):
            left[task.role] -= 1
        elif others:
            others -= 1
        else:
            continue
        chosen.append(task)
    return chosen


class Roster(Generic[M]):
    """A job's members by group. `counted` has the role and node of each that runs or succeeded."""

    def __init__(
        self, spec: JobSpec, counted: Iterable[tuple[str, str]], pending: Sequence[M]
    ) -> None:
        self._spec = spec
        self._order = {task: number for number, task in enumerate(pending)}
        self._have: Counter[str] = Counter()
        self._anchors: dict[str, list[str]] = {}
        self._pending: dict[str, list[M]] = {}
        for (role, node), count in Counter(counted).items():
            for group in self._path(role):
                self._have[group.name] += count
                if node:
                    self._anchors.setdefault(group.name, []).append(node)
        for task in pending:
            for group in self._path(task.role):
                self._pending.setdefault(group.name, []).append(task)

    def _path(self, role: str) -> tuple[Group, ...]:
        return self._spec.paths.get(role) or (self._spec.root,)

    def to_start(self) -> Wanted[M]:
        return self._want(self._spec.root)

    def to_grow(self) -> tuple[Wanted[M] | None, list[M]]:
        """For a job that runs: a further group that can start whole, and the pods that go alone."""
        wants = {name: self._want(path[-1]) for name, path in self._spec.paths.items() if name}
        alone, further = [], None
        for task in self._order:
            path = self._path(task.role)
            depth = next((n for n in range(1, len(path)) if wants[path[n].name].count > 1), 0)
            if not depth:
                alone.append(task)
            elif further is None and not (want := wants[path[depth].name]).missing:
                further = self._inside(path[:depth], want)
        return further, alone

    def to_add(self, task: M) -> Wanted[M]:
        """One more pod, where its fellows are."""
        return self._inside(self._path(task.role), Wanted((task,)))

    def _inside(self, path: Sequence[Group], want: Wanted[M]) -> Wanted[M]:
        for group in reversed(path):
            if group.required_topology or group.preferred_topology:
                if want.required or want.preferred:
                    want = Wanted(want.tasks, want.count, parts=[want], min_parts=1)
                want = self._placed_as(group, want)
        return want

    def _placed_as(self, group: Group, want: Wanted[M]) -> Wanted[M]:
        want.required, want.preferred = group.required_topology, group.preferred_topology
        want.anchors = self._anchors.get(group.name, ())
        return want

    def _want(self, group: Group, at_least: int = 0) -> Wanted[M]:
        count = max(group.min_members - self._have[group.name], at_least)
        tasks = self._pending.get(group.name, [])
        optional = group.min_groups is not None and group.min_groups < len(group.groups)
        roles: dict[str, int] = {}
        apart: list[tuple[Group, Wanted[M]]] = []
        for child in group.groups:
            want = self._want(child)
            if want.required or want.preferred or child.groups or (optional and want.count):
                apart.append((child, want))
            elif want.count:
                roles[child.name] = want.count
        inside = {task for child, _ in apart for task in self._pending.get(child.name, ())}
        loose = [task for task in tasks if task not in inside]
        parts = [want for _, want in apart]
        min_parts = sum(bool(want.count) for want in parts)
        if optional:
            min_parts = max(0, min_parts - len(group.groups) + (group.min_groups or 0))
            parts.sort(key=lambda want: want.missing)
            parts = [want for want in parts if want.count]
            parts = [want for n, want in enumerate(parts) if n < min_parts or not want.missing]
        else:
            parts = self._with_extra(apart, count - len(loose))
            min_parts = len(parts)
        least = sum(roles.values()) + sum(sorted(want.count for want in parts)[:min_parts])
        tasks = sorted(
            [*loose, *(t for each in parts for t in each.tasks)], key=self._order.__getitem__
        )
        return self._placed_as(group, Wanted(tasks, max(count, least), roles, parts, min_parts))

    def _with_extra(self, apart: list[tuple[Group, Wanted[M]]], needed: int) -> list[Wanted[M]]:
        """The groups' wants, raised until they add up to what their parent needs of them."""
        extra = needed - sum(want.count for _, want in apart)
        parts = []
        for child, want in apart:
            if (more := min(extra, len(self._pending.get(child.name, ())) - want.count)) > 0:
                extra -= more
                want = self._want(child, want.count + more)
            parts += [want] if want.count else []
        return parts
