"""YuniKorn's gangs: task groups in an annotation."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from types import UnionType
from typing import Any, get_args, get_origin

import msgspec

from moorage.jobs.convention import Convention, Lookup, Membership
from moorage.jobs.conventions.yunikorn_placeholders import (
    POLICY_PARAMETERS,
    TASK_GROUP_NAME,
    TASK_GROUPS,
    TaskGroup,
)
from moorage.jobs.model import Group, JobError, JobSettings, JobSpec
from moorage.jobs.yunikorn_labels import application_id
from moorage.objects.meta import Int32
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodSpec
from moorage.objects.quantity import Quantity, format_amount, parse_amount, parse_integer
from moorage.objects.resources import MAX_AMOUNT, add

MAX_MEMBERS = 20_000
_CONSTRAINTS = ("nodeSelector", "tolerations", "affinity", "topologySpreadConstraints")


class _Entry(msgspec.Struct, rename="camel"):
    name: str = ""
    min_member: Int32 = 0
    min_resource: dict[str, Quantity] | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class TaskGroups(Convention[Pod]):
    joined_by = (TASK_GROUPS, TASK_GROUP_NAME)

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        said = pod.metadata.annotations
        if not (said.get(TASK_GROUPS) or said.get(TASK_GROUP_NAME)):
            return None
        name = application_id(pod, settings.generate_unique_app_id)
        return Membership(self, pod.namespace, name, said.get(TASK_GROUP_NAME, ""))

    def read(
        self, group: Pod, gang: Membership, pods: Sequence[Pod], objects: Lookup
    ) -> JobSpec | None:
        """The oldest usable declaration stands. If there are only bad ones, the gang waits."""
        problem = None
        for pod in pods:
            try:
                if spec := read_task_groups(pod):
                    return spec
            except JobError as error:
                problem = problem or error
        if problem is not None:
            raise problem
        return None

    def with_smaller_members(self, pod: Pod, resource: str, most: int) -> dict[str, str]:
        """Placeholders are as large as the annotation says, whatever the members ask for."""
        try:
            spec = read_task_groups(pod)
        except JobError:
            spec = None
        if spec is None:
            return {}
        entries = json.loads(pod.annotations[TASK_GROUPS])
        groups = [each for each in spec.placeholders.values() if isinstance(each, TaskGroup)]
        for entry, group in zip(entries, groups, strict=True):
            if group.resources.get(resource, 0) > most:
                key = next(each for each in entry if each.lower() == "minresource")
                entry[key] = {**group.quantities, resource: format_amount(resource, most)}
        return {TASK_GROUPS: json.dumps(entries)}


def read_task_groups(pod: Pod) -> JobSpec | None:
    """The gang that the pod's annotations declare, if they do. Raises JobError."""
    annotations = pod.metadata.annotations
    text = annotations.get(TASK_GROUPS, "").strip()
    return _read(text, annotations.get(POLICY_PARAMETERS, "")) if text else None


@lru_cache(maxsize=64)  # every member of a gang usually carries the same text
def _read(text: str, policy: str) -> JobSpec | None:
    try:
        groups = _read_groups(text)
    except ValueError as error:
        raise JobError(f"annotation {TASK_GROUPS}: {error}") from None
    if not groups:
        return None
    total: dict[str, int] = {}
    for group in groups.values():
        add(total, group.resources, group.min_member)
    if total["pods"] > MAX_MEMBERS:
        raise JobError(f"annotation {TASK_GROUPS}: a gang is limited to {MAX_MEMBERS:,} members")
    if max(total.values()) > MAX_AMOUNT:
        raise JobError(f"annotation {TASK_GROUPS}: the gang's total does not fit in 64 bits")
    roles = tuple(Group(name, group.min_member) for name, group in groups.items())
    spec = JobSpec(Group("", total["pods"], roles), total, placeholders=groups, hard=False)
    return _with_policy(spec, policy)


def _read_groups(text: str) -> dict[str, TaskGroup]:
    try:
        entries = json.loads(text)
        json.dumps(entries, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError(r"it holds half of a character, written like \ud83d") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"not valid JSON: {error}") from None
    if entries is not None and not isinstance(entries, list):
        raise ValueError(
            'must be a list, like [{"name": ..., "minMember": ..., "minResource": ...}]'
        )
    groups: dict[str, TaskGroup] = {}
    for number, entry in enumerate(entries or (), 1):
        try:
            group = _read_group(entry)
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"task group {number}: {error}") from None
        if groups.setdefault(group.name, group) is not group:
            raise ValueError(f"two task groups are named {group.name[:80]!r}")
    return groups


def _read_group(written: Any) -> TaskGroup:
    entry = msgspec.convert(_respell(written, _Entry), _Entry)
    if not entry.name:
        raise ValueError("name is missing")
    if entry.min_member <= 0:
        raise ValueError("minMember must be 1 or more")
    if entry.min_resource is None:
        raise ValueError('minResource is missing; write it like {"cpu": "1", "memory": "2Gi"}')
    if "pods" in entry.min_resource or {"cpu", "vcore"} <= entry.min_resource.keys():
        raise ValueError("minResource may name neither pods, nor both cpu and vcore")
    amounts = {}
    for name, quantity in entry.min_resource.items():
        try:
            # `vcore` is passed through unconverted, which makes it millicores.
            amounts["cpu" if name == "vcore" else name] = amount = parse_amount(name, quantity)
            if amount < 0:
                raise ValueError("cannot be negative")
        except ValueError as error:
            raise ValueError(f"minResource {name[:80]!r}: {error}") from None
    respelt = _respell(written, PodSpec)
    constraints = {key: respelt[key] for key in _CONSTRAINTS if respelt.get(key)}
    msgspec.convert(constraints, PodSpec)
    return TaskGroup(
        entry.name,
        entry.min_member,
        {name: n for name, n in amounts.items() if n} | {"pods": 1},
        {name: format_amount(name, n) for name, n in amounts.items()},
        entry.labels,
        entry.annotations,
        constraints,
    )


@cache
def _fields_of(type_: type[msgspec.Struct]) -> dict[str, tuple[str, Any]]:
    return {f.encode_name.lower(): (f.encode_name, f.type) for f in msgspec.structs.fields(type_)}


def _respell(value: Any, type_: Any) -> Any:
    """Go reads JSON keys in any case and skips nulls; neither we nor the API server do."""
    if get_origin(type_) is UnionType:
        type_ = get_args(type_)[0]
    if isinstance(value, list) and get_origin(type_) is tuple:
        return [_respell(each, get_args(type_)[0]) for each in value]
    if isinstance(value, dict) and isinstance(type_, type) and issubclass(type_, msgspec.Struct):
        fields = _fields_of(type_)
        found = ((fields.get(key.lower(), (key, None)), each) for key, each in value.items())
        return {key: _respell(each, inner) for (key, inner), each in found if each is not None}
    return value


def _with_policy(spec: JobSpec, policy: str) -> JobSpec:
    warnings: list[str] = []
    for pair in policy.split():
        key, _, value = pair.partition("=")
        if key == "gangSchedulingStyle" and value in ("Hard", "Soft"):
            spec = replace(spec, hard=value == "Hard")
        elif key == "placeholderTimeoutInSeconds" and (seconds := _positive(value)):
            spec = replace(spec, timeout=float(seconds))
        elif len(warnings) < 3:
            warnings.append(
                f"annotation {POLICY_PARAMETERS}: {pair[:80]!r} is ignored; write it like "
                "'placeholderTimeoutInSeconds=60 gangSchedulingStyle=Hard'"
            )
    return replace(spec, warnings=tuple(warnings))


def _positive(text: str) -> int:
    try:
        return max(0, parse_integer(text))
    except ValueError:
        return 0
