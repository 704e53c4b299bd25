"""An object that makes pods, read as sets of replicas.

The same sets give the gang that its pods form, and the pods that `plan` makes for it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from moorage.jobs.convention import Convention, Lookup, Membership
from moorage.jobs.model import (
    MIN_MEMBER,
    Disruption,
    Group,
    JobError,
    JobSettings,
    JobSpec,
    job_spec,
)
from moorage.jobs.terms import NO_TERMS, Terms
from moorage.jobs.topology import count_in
from moorage.objects.defaults import default_pod_spec
from moorage.objects.meta import Object, ObjectMeta, OwnerReference, Part
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodSpec
from moorage.objects.resources import add

KAI_MINIMUM = "kai.scheduler/batch-min-member"
MINIMUM_KEYS = MIN_MEMBER, "scheduling.volcano.sh/group-min-member", KAI_MINIMUM
_ENDED = ("Complete", "Completed", "Succeeded", "Failed", "SuccessCriteriaMet", "FailureTarget")


class PodTemplate(Part, frozen=True):
    metadata: ObjectMeta = ObjectMeta()
    spec: PodSpec = PodSpec()


class Condition(Part, frozen=True):
    type: str = ""
    status: str = ""


class Conditions(Part, frozen=True):
    conditions: tuple[Condition, ...] = ()

    @property
    def ended(self) -> bool:
        return any(each.type in _ENDED and each.status == "True" for each in self.conditions)


class Replica(NamedTuple):
    """What a controller gives one pod, besides its template."""

    name: str
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}
    spec: PodSpec | None = None


@dataclass(frozen=True)
class Replicas:
    """The pods that are made from one template."""

    role: str
    path: str
    """Of the template, for errors."""
    template: PodTemplate
    count: int
    nth: Callable[[int], Replica]
    minimum: int | None = None
    """How many must start together. None is all."""
    leads: bool = False
    """The others are of no use without these, however low the job's minimum is."""
    after: tuple[str, ...] = ()
    """The roles that must run before its controller makes these pods."""
    needs_room: int = 0
    """The earlier pods are of no use without this many, so they start only if those have room."""
    unit: int = 0
    """If given, so many pods form one whole, such as a Job of a JobSet."""
    unit_annotations: Mapping[str, str] = field(default_factory=dict)
    """What is said of each such whole."""


class Workload(Object, frozen=True):
    NAME_LABEL: ClassVar[str] = ""
    """The label by which its pods name it."""
    ROLE_LABELS: ClassVar[tuple[str, ...]] = ()
    MINIMUM_KEYS: ClassVar[tuple[str, ...]] = MINIMUM_KEYS
    """The annotations that count all its pods."""
    PART_LABEL: ClassVar[str] = ""
    """The label that tells its gangs apart, if it has several."""
    DISRUPTION: ClassVar[Disruption] = Disruption.ALL
    ELASTIC: ClassVar[bool] = False
    """Whether, if we cannot read its minimum, it is likely to outlive the loss of a pod."""
    POD_OWNER: ClassVar[str] = ""
    """The kind through which it owns its pods, where that tells how long they run."""

    @classmethod
    def named_by(cls, pod: Pod) -> str:
        """The name of the object of this kind that the pod is of, if any."""
        owner = pod.controller
        if owner and owner.kind == cls.KIND and (cls.KIND != "Job" or "." in owner.api_version):
            return owner.name
        return pod.labels.get(cls.NAME_LABEL, "")

    @classmethod
    def role_of(cls, pod: Pod) -> str:
        return next(filter(None, map(pod.labels.get, cls.ROLE_LABELS)), "")

    @property
    def parts(self) -> int:
        """How many gangs it has. `PART_LABEL` numbers them from 0."""
        return 1

    def replica_sets(self, part: str = "0", pods: Sequence[Pod] = ()) -> Iterable[Replicas]:
        """Of one gang, given the pods that it has. Raises JobError."""
        return ()

    def inner(self, objects: Lookup) -> "Workload | None":
        """The workload that it makes instead of pods. Raises JobError."""
        return None

    @property
    def minimum(self) -> int | None:
        """If the user wrote one."""
        return None

    @property
    def terms(self) -> Terms:
        return NO_TERMS

    def refined(self, spec: JobSpec, pods: Sequence[Pod], objects: Lookup) -> JobSpec:
        """Its gang, with whatever else the kind can say. Raises JobError."""
        return spec

    @property
    def suspended(self) -> bool:
        return False

    @property
    def ended(self) -> bool:
        return False


class Derived(Convention[Workload]):
    """The gang of one kind of workload, which needs no PodGroup and no annotation."""

    derived = True
    kind: type[Workload]

    def __init__(self, kind: type[Workload], *related: type[Object]) -> None:
        self.kind, self.related, self.owned_by = kind, related, kind.KIND
        self.joined_by = (kind.NAME_LABEL,)
        self.declares_several = bool(kind.PART_LABEL)

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        kind = self.kind
        if not (name := kind.named_by(pod)):
            return None
        part = (pod.labels.get(kind.PART_LABEL, ""),) if kind.PART_LABEL else ()
        return Membership(self, pod.namespace, name, kind.role_of(pod), part)

    def carriers(self, group: Workload, objects: Lookup) -> Sequence[Object]:
        owner = group.controller
        outer = (
            objects.get(kind, owner.name, group.namespace)
            for kind in self.related
            if owner and owner.kind == kind.KIND
        )
        return [*filter(None, outer), group]

    def terms(self, group: Workload) -> Terms:
        return group.terms

    def read(
        self, group: Workload, gang: Membership, pods: Sequence[Pod], objects: Lookup
    ) -> JobSpec:
        sets = list(group.replica_sets("".join(gang.part), pods))
        written = written_minimum([*pods, *self.carriers(group, objects)], group.MINIMUM_KEYS)
        if written == 0:
            return no_gang()
        if written == ALL:
            sets, written = [replace(each, minimum=None) for each in sets], None
        elif written is None:
            written = group.minimum
        roles = [group.role_of(pod) for pod in pods]
        spec = replace(_gang_of(sets, written, pods, roles), disruption=group.DISRUPTION)
        return group.refined(spec, pods, objects)

    def without_object(self, pods: Sequence[Pod]) -> JobSpec:
        kind = self.kind
        return of_those_present(pods, Disruption.SINGLE if kind.ELASTIC else kind.DISRUPTION)


ALL = -1


def written_minimum(objects: Iterable[Object], keys: Sequence[str] = MINIMUM_KEYS) -> int | None:
    """That of the first annotation which gives one: a number, or ALL. Raises JobError."""
    for each in objects:
        for key in keys:
            if (text := each.annotations.get(key)) is not None:
                return ALL if text.strip().lower() == "all" else count_in(each.annotations, key, 0)
    return None


def no_gang() -> JobSpec:
    """Pods that start and go one by one, and still keep to their topology."""
    return JobSpec(Group("", 1), disruption=Disruption.SINGLE)


def of_those_present(pods: Sequence[Pod], disruption: Disruption = Disruption.ALL) -> JobSpec:
    """For pods whose owner we cannot read. Raises JobError."""
    written = written_minimum(pods)
    if written is not None and written != ALL:
        return replace(job_spec(written), disruption=disruption) if written else no_gang()
    size = sum(bool(pod.spec.node_name) for pod in pods) or len(pods)
    return JobSpec(Group("", size), disruption=disruption, by_presence=True)


def _gang_of(
    sets: Sequence[Replicas], written: int | None, pods: Sequence[Pod], roles: Sequence[str]
) -> JobSpec:
    """A stage is the sets that are made at once. It counts from its first pod to its last."""
    stage_of = {each.role: each.after for each in sets}
    present = Counter(roles)
    bound = Counter(role for pod, role in zip(pods, roles, strict=True) if pod.spec.node_name)
    unfinished = Counter(role for pod, role in zip(pods, roles, strict=True) if not pod.finished)
    begun = {stage_of.get(role, ()) for role in unfinished}
    under_way = {stage_of.get(role, ()) for role in bound}
    # Pods that ran may have been cleaned up, and nothing would make them again.
    refilling = under_way & {stage_of.get(role, ()) for role in present - bound}
    least = {each.role: _least(each) for each in sets if each.after in begun}
    labelled = present.keys() <= stage_of.keys()
    lowered = {
        role: present[role] if labelled else 0
        for role, count in least.items()
        if written is None and stage_of[role] in refilling and present[role] < count
    }
    least |= lowered
    size = sum(least.values()) if written is None else written
    if not labelled:
        size, least = size or len(pods), {}
    elif sum(least.values()) > size:
        leaders = {each.role for each in sets if each.leads}
        fits = sum(least.get(role, 0) for role in leaders) <= size
        least = {role: count * (fits and role in leaders) for role, count in least.items()}
    spec = job_spec(size, [Group(*each) for each in least.items() if each[0]])
    to_come = any(bound[each.role] < each.needs_room for each in sets)
    total = _total(each for each in sets if each.needs_room or not each.after) if to_come else {}
    unpromised = {each.after for each in sets if each.after and not each.needs_room}
    between = bool(begun & unpromised - under_way)
    return replace(spec, total=total, between_stages=between, by_presence=bool(lowered))


def _least(replicas: Replicas) -> int:
    return replicas.count if replicas.minimum is None else replicas.minimum


def _total(sets: Iterable[Replicas]) -> dict[str, int]:
    total: dict[str, int] = {}
    for each in sets:
        try:
            requests = Pod(spec=default_pod_spec(each.template.spec)).requests
        except ValueError as error:
            raise JobError(f"{each.path}: {error}") from None
        add(total, requests, each.needs_room or _least(each))
    return {name: amount for name, amount in total.items() if amount > 0}


def made_by(outer: Workload, name: str = "", **marks: Any) -> ObjectMeta:
    """The metadata of the workload that another one makes."""
    owner = OwnerReference(outer.API_VERSION, outer.KIND, outer.name, outer.uid, True)
    created = outer.metadata.creation_timestamp
    return ObjectMeta(
        name or outer.name,
        outer.namespace,
        creation_timestamp=created,
        owner_references=(owner,),
        **marks,
    )
