"""The changes that a remedy is made of. Each is also the JSON that scripts get."""

from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec.structs import replace

from moorage.jobs.conventions import membership_of
from moorage.jobs.yunikorn_labels import QUEUE
from moorage.objects.affinity import Toleration
from moorage.objects.container import Container, ResourceRequirements
from moorage.objects.meta import ObjectMeta
from moorage.objects.node import Taint
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodSpec
from moorage.objects.quantity import format_amount, parse_amount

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
    def if_useful(cls, resource: str, asked: int, available: int) -> list["Request"]:
        """Nothing if it would take less than a tenth of what is asked for, which helps nobody."""
        if available >= 2**24 and resource != "cpu":
            available -= available % 2**20  # bytes read better in whole MiB
        useful = 0 < available < asked <= 10 * available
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


class UseQueue(PodChange, frozen=True, tag="use_queue"):
    queue: str

    def __str__(self) -> str:
        return f"submit to queue {self.queue}, with the label {QUEUE}"

    def edit(self, pod: Pod) -> Pod:
        return replace(pod, metadata=replace(pod.metadata, labels=pod.labels | {QUEUE: self.queue}))


class AddNodes(Change, frozen=True, tag="add_nodes"):
    like: str
    count: int

    def __str__(self) -> str:
        return f"add {self.count} node{'s' * (self.count != 1)} like {self.like}"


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
