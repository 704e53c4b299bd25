"""Where a job's pods must lie, from marks on the pods or on their group, put into its tree."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from moorage.jobs.model import Group, JobError, JobSpec
from moorage.objects.errors import printable
from moorage.objects.meta import Object, Part
from moorage.objects.pod import Pod

RANK_LABELS = (
    "jobset.sigs.k8s.io/job-index",
    "batch.kubernetes.io/job-completion-index",
    "training.kubeflow.org/replica-index",
    "leaderworkerset.sigs.k8s.io/worker-index",
    "apps.kubernetes.io/pod-index",
    "volcano.sh/task-index",
    "ray.io/worker-group-replica-name",
)
"""Slices are cut from pods in the order of these, and then of age."""
MAX_POD_SETS = 128
_MAX_LEVELS = 16
_COUNT = re.compile(r"[0-9]{1,9}")


class Slice(NamedTuple):
    """Every `size` pods start together, and inside one domain if a node label is given."""

    size: int
    """0 is each Job of a JobSet, or else all the pods."""
    required: str = ""
    preferred: str = ""


class Levels(NamedTuple):
    required: str = ""
    preferred: str = ""
    slices: tuple[Slice, ...] = ()
    """The widest first."""
    shared: str = ""
    """Roles that give one name here share a domain."""


NO_LEVELS = Levels()


class TopologyLevel(Part, frozen=True):
    node_label: str = ""
    alias: str = ""


class TopologySpec(Part, frozen=True):
    levels: tuple[TopologyLevel, ...] = ()
    """The widest first."""


class Topology(Object, frozen=True):
    """KAI and Kueue each have such a kind."""

    KIND = "Topology"
    PLURAL = "topologies"
    NAMESPACED = False

    spec: TopologySpec = TopologySpec()


def wider_levels(topologies: Iterable[Topology]) -> dict[str, tuple[str, ...]]:
    """By node label, those above it in every Topology that has it."""
    found: dict[str, tuple[str, ...]] = {}
    for topology in topologies:
        labels = [each.node_label for each in topology.spec.levels[:_MAX_LEVELS]]
        for depth, label in enumerate(labels):
            found[label] = tuple(key for key in found.get(label, labels) if key in labels[:depth])
    return {label: above for label, above in found.items() if above}


def count_in(marks: Mapping[str, str], key: str, least: int = 1) -> int:
    """The number in a label or an annotation. Raises JobError."""
    text = marks.get(key, "").strip()
    if not _COUNT.fullmatch(text) or int(text) < least:
        raise JobError(f"{key} must be a number of {least} or more, not {printable(text)!r}")
    return int(text)


def edited(group: Group, role: str, edit: Callable[[Group], Group]) -> Group:
    """The tree with one group changed."""
    if group.name == role:
        return edit(group)
    return replace(group, groups=tuple(edited(each, role, edit) for each in group.groups))


def bound_by(spec: JobSpec, role: str, pods: Sequence[Pod], levels: Levels) -> JobSpec:
    """The job with these levels on one of its groups, whose members `pods` are."""
    roles = dict(spec.role_of)

    def edit(group: Group) -> Group:
        if levels.required and group.required_topology not in ("", levels.required):
            raise JobError(
                f"it requires two topologies, {printable(group.required_topology)} "
                f"and {printable(levels.required)}"
            )
        if levels.slices and group.groups:
            raise JobError("slices of pods that have sub-groups already are not supported")
        return replace(
            _sliced(group, sorted(pods, key=_rank), levels.slices, roles),
            required_topology=levels.required or group.required_topology,
            preferred_topology=levels.preferred or group.preferred_topology,
        )

    return replace(spec, root=edited(spec.root, role, edit), role_of=roles)


def bound_by_pods(
    spec: JobSpec, pods: Sequence[Pod], roles: Mapping[str, str], levels: Sequence[Levels]
) -> JobSpec:
    """Each pod's levels bind the pods of its role, or if it has none those of its template."""
    sets: dict[Hashable, tuple[Levels, list[Pod]]] = {}
    for pod, said in zip(pods, levels, strict=True):
        if said != NO_LEVELS:
            known = roles[pod.name] if roles[pod.name] in spec.paths else ""
            key = (said.shared, said.required, said.preferred)
            if said.shared:
                sets.setdefault(key, (said._replace(slices=()), []))[1].append(pod)
                said = Levels(slices=said.slices)
            if said != NO_LEVELS:
                sets.setdefault((known, said), (said, []))[1].append(pod)
    if len(sets) > MAX_POD_SETS:
        raise JobError(
            f"its pods have over {MAX_POD_SETS} different topologies, which is the limit"
        )
    for number, (said, members) in enumerate(sets.values()):
        of_pods = {pod.name: spec.role_of.get(pod.name, roles[pod.name]) for pod in members}
        loose = [name for name, role in of_pods.items() if not role or role not in spec.paths]
        now = {role if role in spec.paths else "" for role in of_pods.values()}
        if len(members) == len(pods) and (not said.slices or now == {""}):
            role = ""
        elif len(now) == 1 and "" not in now:
            role = now.pop()
        else:
            role = f"pod set {number + 1}"
            spec = _with_parent(spec, role, now, loose)
        spec = bound_by(spec, role, members, said)
    return spec


def _with_parent(spec: JobSpec, name: str, roles: set[str], loose: Sequence[str]) -> JobSpec:
    """A new group under the root, for the branches that hold these roles and for pods in none."""
    branches = {spec.paths[role][1].name for role in roles if role}
    inside = tuple(each for each in spec.root.groups if each.name in branches)
    outside = tuple(each for each in spec.root.groups if each.name not in branches)
    root = replace(spec.root, groups=(*outside, Group(name, 0, inside)))
    return replace(spec, root=root, role_of={**spec.role_of, **dict.fromkeys(loose, name)})


def _sliced(
    group: Group, pods: Sequence[Pod], slices: Sequence[Slice], roles: dict[str, str]
) -> Group:
    """A group with pods to spare can do without some slices, but never without part of one."""
    if not slices:
        return group
    (size, required, preferred), below = slices[0], list[Group]()
    size = size or max(Counter(pod.labels.get(RANK_LABELS[0]) for pod in pods).values(), default=1)
    for start in range(0, len(pods), size):
        name, members = f"{group.name} slice {len(below)}".strip(), pods[start : start + size]
        roles.update((pod.name, name) for pod in members)
        # The last may be short: for good, or because the rest of it has yet to be made.
        least = len(members) if len(pods) <= group.min_members or size > len(pods) else size
        below.append(
            _sliced(Group(name, least, (), required, preferred), members, slices[1:], roles)
        )
    needed = -(-group.min_members // size)
    return replace(group, groups=tuple(below), min_groups=needed if needed < len(below) else None)


def _rank(pod: Pod) -> tuple[object, ...]:
    texts = (pod.labels.get(key, "") for key in RANK_LABELS)
    return *((len(text), text) for text in texts), pod.created, len(pod.name), pod.name
