"""Kubernetes' CompositePodGroup, from 1.37: a gang of PodGroups and of other composites."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from moorage.jobs.convention import Convention, Lookup, Membership
from moorage.jobs.conventions.kubernetes import GroupSpec, KubernetesPodGroup, PodGroupStatus
from moorage.jobs.model import Disruption, Group, JobError, JobSettings, JobSpec, job_spec
from moorage.objects.errors import printable
from moorage.objects.meta import Int32, Object, Part
from moorage.objects.pod import Pod

_MAX_DEPTH = 4


class CompositeGangPolicy(Part, frozen=True):
    min_group_count: Int32 = 0


class CompositePolicy(Part, frozen=True):
    gang: CompositeGangPolicy | None = None


class CompositeSpec(GroupSpec, frozen=True):
    scheduling_policy: CompositePolicy = CompositePolicy()

    @property
    def ties_its_groups(self) -> bool:
        return bool(self.scheduling_policy.gang or self.scheduling_constraints.topology)


class CompositePodGroup(Object, frozen=True):
    API_VERSION = "scheduling.k8s.io/v1alpha3"
    KIND = "CompositePodGroup"
    PLURAL = "compositepodgroups"

    spec: CompositeSpec = CompositeSpec()
    status: PodGroupStatus = PodGroupStatus()

    @property
    def condition_type(self) -> str:
        return "CompositePodGroupInitiallyScheduled"


Nested = KubernetesPodGroup | CompositePodGroup
_Key = tuple[type[Object] | None, str, str]
"""A kind, a namespace and a name."""


class Tree(CompositePodGroup, frozen=True):
    """A composite with its groups, which are PodGroups and other trees."""

    groups: tuple["KubernetesPodGroup | Tree", ...] = ()

    def walk(self) -> Iterator[Nested]:
        yield self
        for each in self.groups:
            yield from each.walk() if isinstance(each, Tree) else (each,)

    def as_group(self, name: str) -> Group:
        groups = []
        for each in self.groups:
            try:
                source = each if isinstance(each, Tree) else each.spec
                groups.append(source.as_group(_role(each)))
            except JobError as error:
                raise JobError(f"{each.KIND} {each.name}: {error}") from None
        policy = self.spec.scheduling_policy.gang
        needed = max(1, policy.min_group_count if policy else 1)
        if (absent := needed - len(groups)) > 0:
            groups.append(Group(f"groups that {self.name} lacks", absent))
        return Group(name, 0, tuple(groups), self.spec.topology_key, "", min(needed, len(groups)))


def _role(group: Nested) -> str:
    return f"composite {group.name}" if isinstance(group, CompositePodGroup) else group.name


class Composites(Convention[CompositePodGroup]):
    kind = CompositePodGroup

    def membership(self, pod: Pod, settings: JobSettings) -> None:
        """Pods name only their PodGroup, from which `Nesting.top` leads here."""

    def read(
        self, group: CompositePodGroup, gang: Membership, pods: Sequence[Pod], objects: Lookup
    ) -> JobSpec:
        if not isinstance(group, Tree):
            raise JobError("its parents form a cycle")
        root = group.as_group("")
        roles = {each.name for each in root.walk()}
        for pod in pods:
            if (own := pod.spec.scheduling_group) and own.pod_group_name not in roles:
                name = printable(own.pod_group_name)
                raise JobError(f"PodGroup {name} is over {_MAX_DEPTH} levels below it")
        spec = job_spec(
            1, root.groups, min_groups=root.min_groups, required_topology=root.required_topology
        )
        single = all(each.spec.is_disrupted_singly for each in group.walk())
        return replace(spec, disruption=Disruption.SINGLE) if single else spec

    def statuses_inside(
        self,
        group: CompositePodGroup,
        spec: JobSpec,
        started: Iterable[str],
        now: float,
        message: str,
    ) -> Iterator[tuple[Object, dict[str, Any]]]:
        fallen = {each.name for each in spec.fallen(started)}
        for each in group.walk() if isinstance(group, Tree) else ():
            stands = ("" if each is group else _role(each)) not in fallen
            if status := each.status.changes(each.condition_type, stands, now, message):
                yield each, status

    def copy_of_group(self, group: CompositePodGroup, suffix: str) -> CompositePodGroup:
        meta = super().copy_of_group(group, suffix).metadata
        return CompositePodGroup(meta, group.spec.under_copy(suffix), group.status)


COMPOSITES = Composites()


class Nesting:
    """Which groups are in which composites. Their objects may come in any order."""

    def __init__(self) -> None:
        self._groups: dict[_Key, Nested] = {}
        self._inside: dict[_Key, dict[_Key, None]] = {}

    def update(self, group: Object, present: bool) -> bool:
        """Whether `top` may now answer otherwise."""
        if not isinstance(group, Nested):
            return False
        key = type(group), group.namespace, group.name
        if (old := self._groups.pop(key, None)) and (parent := _parent(old)):
            del self._inside[parent][key]
            if not self._inside[parent]:
                del self._inside[parent]
        if present:
            self._groups[key] = group
            if parent := _parent(group):
                self._inside.setdefault(parent, {})[key] = None
        return not (present and old and old.spec == group.spec)

    def top(self, ref: Membership) -> Membership:
        """The highest composite that ties this group to others, or may, since it is absent."""
        above = self._ancestors((ref.convention.kind, ref.namespace, ref.name))
        ties = above if len(above) > _MAX_DEPTH else list(filter(self._ties, above))
        return Membership(COMPOSITES, ref.namespace, ties[-1][2], ref.name) if ties else ref

    def whole(self, group: Object) -> Object:
        """A composite as a `Tree`, unless it is its own ancestor. Any other object as it is."""
        key = type(group), group.namespace, group.name
        if isinstance(group, CompositePodGroup) and key not in self._ancestors(key):
            return self._tree(group, _MAX_DEPTH)
        return group

    def _ancestors(self, key: _Key) -> list[_Key]:
        """The nearest first, up to one more than there may be."""
        found: list[_Key] = []
        while len(found) <= _MAX_DEPTH and (group := self._groups.get(key)):
            if (parent := _parent(group)) is None:
                break
            found.append(key := parent)
        return found

    def _ties(self, key: _Key) -> bool:
        found = self._groups.get(key)
        return not isinstance(found, CompositePodGroup) or found.spec.ties_its_groups

    def _tree(self, composite: CompositePodGroup, depth: int) -> Tree:
        keys = self._inside.get((CompositePodGroup, composite.namespace, composite.name), ())
        inside = sorted((self._groups[key] for key in keys), key=_role) if depth else []
        groups = (
            self._tree(each, depth - 1) if isinstance(each, CompositePodGroup) else each
            for each in inside
        )
        return Tree(composite.metadata, composite.spec, composite.status, tuple(groups))


def _parent(group: Nested) -> _Key | None:
    name = group.spec.parent_composite_pod_group_name
    return (CompositePodGroup, group.namespace, name) if name else None
