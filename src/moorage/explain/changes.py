"""The changes that a remedy is made of. Each is also the JSON that scripts get."""

from collections.abc import Iterable
from typing import Literal, TypeVar

import msgspec
from msgspec.structs import replace

from moorage.jobs.conventions import membership_of
from moorage.jobs.model import PREFERRED_TOPOLOGY, REQUIRED_TOPOLOGY
from moorage.jobs.yunikorn_labels import APP_ID, QUEUE
from moorage.objects.affinity import Toleration
from moorage.objects.container import Container, ResourceRequirements
from moorage.objects.meta import Object, ObjectMeta
from moorage.objects.node import Taint
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodSpec
from moorage.objects.quantity import format_amount, parse_amount
from moorage.objects.selectors import NodeSelectorTerm
from moorage.objects.size import accelerator_unit

T = TypeVar("T", bound=Object)
Removable = Literal[
    "spec.schedulingGates",
    "spec.nodeSelector",
    "spec.affinity.nodeAffinity",
    "spec.affinity.podAffinity",
    "spec.affinity.podAntiAffinity",
    "spec.topologySpreadConstraints",
    "spec.containers[].ports[].hostPort",
]


class Change(msgspec.Struct, frozen=True, tag_field="type"):
    """`str` words it as an instruction."""


class PodChange(Change, frozen=True):
    """Made to each of the pods that wait."""

    def edit(self, pod: Pod) -> Pod:
        raise NotImplementedError


class Request(PodChange, frozen=True, tag="request"):
    resource: str
    at_most: str

    @classmethod
    def if_useful(cls, resource: str, asked: int, available: int, pods: int) -> list["Request"]:
        """Nothing if the job would be another job. A rank cannot do with fewer accelerators."""
        if accelerator_unit(resource) and available > 0:
            available = 2 ** (available.bit_length() - 1) if pods == 1 else 0
        steps = (500,) if resource == "cpu" else (2**30, 2**20)
        available -= next((available % step for step in steps if available >= 4 * step), 0)
        useful = 0 < available < asked <= 2 * available
        return [cls(resource, format_amount(resource, available))] if useful else []

    def __str__(self) -> str:
        return f"request at most {self.at_most} {self.resource}"

    def edit(self, pod: Pod) -> Pod:
        name, most = self.resource, parse_amount(self.resource, self.at_most)
        spec = pod.spec
        room = most - parse_amount(name, (spec.overhead or {}).get(name, 0))
        if spec.resources and name in spec.resources.requests:
            spec = replace(spec, resources=_capped(spec.resources, name, room))
        running = sorted(pod.running_containers(), key=lambda each: -_amount(each, name))
        excess = sum(_amount(each, name) for each in running) - room
        caps = {}
        for container in running:  # the largest gives way first
            cut = max(0, min(excess, _amount(container, name)))
            caps[id(container)], excess = _amount(container, name) - cut, excess - cut
        room -= sum(caps[id(each)] for each in spec.init_containers if each.is_sidecar)

        def cap(containers: Iterable[Container]) -> tuple[Container, ...]:
            return tuple(
                replace(each, resources=_capped(each.resources, name, caps.get(id(each), room)))
                for each in containers
            )

        spec = replace(
            spec, containers=cap(spec.containers), init_containers=cap(spec.init_containers)
        )
        return Pod(_as_declared_smaller(pod, name, most), spec, pod.status)


class Tolerate(PodChange, frozen=True, tag="tolerate"):
    toleration: Toleration

    def __str__(self) -> str:
        return f"tolerate the taint {show_taint(self.toleration)}"

    def edit(self, pod: Pod) -> Pod:
        tolerations = (*pod.spec.tolerations, self.toleration)
        return replace(pod, spec=replace(pod.spec, tolerations=tolerations))


class Remove(PodChange, frozen=True, tag="remove", omit_defaults=True):
    field: Removable
    key: str = ""
    """The one entry to remove from a nodeSelector."""

    def __str__(self) -> str:
        return f"remove {self.key} from {self.field}" if self.key else f"remove {self.field}"

    def edit(self, pod: Pod) -> Pod:
        return replace(pod, spec=self._without(pod.spec))

    def _without(self, spec: PodSpec) -> PodSpec:
        match self.field.removeprefix("spec.").removeprefix("affinity."):
            case "schedulingGates":
                return replace(spec, scheduling_gates=())
            case "nodeSelector":
                kept = {key: value for key, value in spec.node_selector.items() if key != self.key}
                return replace(spec, node_selector=kept)
            case "topologySpreadConstraints":
                return replace(spec, topology_spread_constraints=())
            case "nodeAffinity":
                affinity = spec.affinity and replace(spec.affinity, node_affinity=None)
            case "podAffinity":
                affinity = spec.affinity and replace(spec.affinity, pod_affinity=None)
            case "podAntiAffinity":
                affinity = spec.affinity and replace(spec.affinity, pod_anti_affinity=None)
            case _:
                return replace(
                    spec, containers=tuple(replace(c, ports=()) for c in spec.containers)
                )
        return replace(spec, affinity=affinity)


class Select(PodChange, frozen=True, tag="select"):
    """In the node selector and the required node affinity."""

    key: str
    value: str
    replaces: str
    """The key that the pod has now."""

    def __str__(self) -> str:
        return f"select nodes by the label {self.key}={self.value}"

    def edit(self, pod: Pod) -> Pod:
        spec, affinity = pod.spec, pod.node_affinity
        if self.replaces in spec.node_selector:
            kept = {key: value for key, value in spec.node_selector.items() if key != self.replaces}
            spec = replace(spec, node_selector=kept | {self.key: self.value})
        if spec.affinity and affinity and affinity.required:
            terms = tuple(map(self._in_term, affinity.required.node_selector_terms))
            affinity = replace(
                affinity, required=replace(affinity.required, node_selector_terms=terms)
            )
            spec = replace(spec, affinity=replace(spec.affinity, node_affinity=affinity))
        return replace(pod, spec=spec)

    def _in_term(self, term: NodeSelectorTerm) -> NodeSelectorTerm:
        expressions = tuple(
            replace(each, key=self.key, values=(self.value,))
            if (each.key, each.operator) == (self.replaces, "In")
            else each
            for each in term.match_expressions
        )
        return replace(term, match_expressions=expressions)


class Annotate(PodChange, frozen=True, tag="annotate"):
    key: str
    value: str

    def __str__(self) -> str:
        return f'annotate its pods with {self.key}: "{self.value}"'

    def edit(self, pod: Pod) -> Pod:
        annotations = pod.annotations | {self.key: self.value}
        return replace(pod, metadata=replace(pod.metadata, annotations=annotations))


class LimitTime(PodChange, frozen=True, tag="limit_time"):
    seconds: int

    def __str__(self) -> str:
        return f"give its pods a time limit, with activeDeadlineSeconds: {self.seconds}"

    def edit(self, pod: Pod) -> Pod:
        return replace(pod, spec=replace(pod.spec, active_deadline_seconds=self.seconds))


class RelaxTopology(PodChange, frozen=True, tag="relax_topology"):
    job: str
    topology: str
    to: str
    """The node label to require instead, if any."""

    def __str__(self) -> str:
        instead = f", and require one {self.to}" if self.to else ""
        return f"only prefer one {self.topology}{instead}"

    def edit(self, pod: Pod) -> Pod:
        return self.relaxed(pod) if REQUIRED_TOPOLOGY in pod.annotations else pod

    def relaxed(self, obj: T) -> T:
        levels = {REQUIRED_TOPOLOGY: self.to, PREFERRED_TOPOLOGY: self.topology}
        return replace(obj, metadata=replace(obj.metadata, annotations=obj.annotations | levels))


class UsePriority(PodChange, frozen=True, tag="use_priority"):
    priority_class: str
    priority: int

    def __str__(self) -> str:
        return f"use the priority class {self.priority_class}"

    def edit(self, pod: Pod) -> Pod:
        spec = replace(pod.spec, priority_class_name=self.priority_class, priority=self.priority)
        return replace(pod, spec=spec)


class OwnApplication(PodChange, frozen=True, tag="own_application"):
    id: str

    def __str__(self) -> str:
        return f"give it an application of its own, with the label {APP_ID}: {self.id}"

    def edit(self, pod: Pod) -> Pod:
        return replace(pod, metadata=replace(pod.metadata, labels=pod.labels | {APP_ID: self.id}))


class UseQueue(PodChange, frozen=True, tag="use_queue"):
    queue: str

    def __str__(self) -> str:
        return f"submit to queue {self.queue}, with the label {QUEUE}"

    def edit(self, pod: Pod) -> Pod:
        return replace(pod, metadata=replace(pod.metadata, labels=pod.labels | {QUEUE: self.queue}))


class AddNodes(Change, frozen=True, tag="add_nodes", omit_defaults=True):
    like: str
    count: int
    in_new: str = ""
    """A node label, such as that of racks, of which they share a new value."""

    def __str__(self) -> str:
        where = f", in a new {self.in_new}" if self.in_new else ""
        return f"add {self.count} node{'s' * (self.count != 1)} like {self.like}{where}"


class MovePods(Change, frozen=True, tag="move_pods"):
    moves: tuple[tuple[str, str], ...]
    """Each running pod, with the node that has room for it."""

    def __str__(self) -> str:
        return "move " + ", ".join(f"pod {pod} to node {node}" for pod, node in self.moves)


class Uncordon(Change, frozen=True, tag="uncordon"):
    node: str

    def __str__(self) -> str:
        return f"uncordon node {self.node}"


class RaiseLimit(Change, frozen=True, tag="raise_limit"):
    queue: str
    of: Literal["queue", "user", "group"]
    name: str
    """Of the queue, user or group."""
    resource: str
    """`applications` for their number."""
    to: str

    def __str__(self) -> str:
        whose = f"the limit of {self.of} {self.name} in" if self.of != "queue" else "the maximum of"
        return f"raise {whose} queue {self.queue} to {self.to} {self.resource}"

    @property
    def amount(self) -> int:
        return parse_amount(self.resource, self.to)


class RaiseGuarantee(Change, frozen=True, tag="raise_guarantee"):
    queue: str
    resource: str
    to: str

    def __str__(self) -> str:
        return f"raise the guarantee of queue {self.queue} to {self.to} {self.resource}"


class LimitApplications(Change, frozen=True, tag="limit_applications"):
    queue: str
    to: int
    resubmit: tuple[str, ...]
    """The jobs to stop, and to submit again."""

    def __str__(self) -> str:
        jobs = ", ".join(self.resubmit[:3]) + (
            f" and {len(self.resubmit) - 3} more" if self.resubmit[3:] else ""
        )
        return f"set maxapplications of queue {self.queue} to {self.to}, and resubmit {jobs}"


class GrantAccess(Change, frozen=True, tag="grant_access"):
    queue: str
    user: str

    def __str__(self) -> str:
        return f"add user {self.user} to the submitacl of queue {self.queue}"


class SetMinMember(Change, frozen=True, tag="set_min_member"):
    group: str
    to: int

    def __str__(self) -> str:
        return f"lower the minimum of PodGroup {self.group} to {self.to}"


def show_taint(taint: Taint | Toleration) -> str:
    return f"{taint.key}{'=' if taint.value else ''}{taint.value}:{taint.effect}"


def edited(pod: Pod, changes: Iterable[Change]) -> Pod:
    for change in changes:
        if isinstance(change, PodChange):
            pod = change.edit(pod)
    return pod


def _amount(container: Container, name: str) -> int:
    return parse_amount(name, container.resources.requests.get(name, 0))


def _capped(resources: ResourceRequirements, name: str, most: int) -> ResourceRequirements:
    if parse_amount(name, resources.requests.get(name, 0)) <= most:
        return resources
    return replace(
        resources, requests=resources.requests | {name: format_amount(name, max(most, 0))}
    )


def _as_declared_smaller(pod: Pod, name: str, most: int) -> ObjectMeta:
    gang = membership_of(pod)
    edits = gang.convention.with_smaller_members(pod, name, most) if gang else {}
    return replace(pod.metadata, annotations={**pod.annotations, **edits})
