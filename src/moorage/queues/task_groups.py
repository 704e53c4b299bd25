"""YuniKorn's gangs: task groups in an annotation, and the placeholder pods that stand for them."""

import json
import re
import string
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from random import Random
from types import UnionType
from typing import Any, get_args, get_origin

import msgspec
from msgspec.structs import replace as replace_fields

from moorage.objects.meta import Int32
from moorage.objects.pod import Pod, PodSpec
from moorage.objects.quantity import Quantity, format_amount, parse_amount
from moorage.queues.config import ServiceSettings
from moorage.queues.gangs import (
    POLICY_PARAMETERS,
    PREFERRED_TOPOLOGY,
    REQUIRED_TOPOLOGY,
    TASK_GROUP_NAME,
    TASK_GROUPS,
    GangError,
    GangSpec,
    TaskGroup,
)
from moorage.queues.metadata import APP_ID, PLACEHOLDER, QUEUE, USER_INFO, USERNAME
from moorage.queues.properties import parse_integer
from moorage.queues.resources import MAX_AMOUNT, add

DEFAULT_TIMEOUT_SECONDS = 900.0
MAX_MEMBERS = 20_000
_CONSTRAINTS = ("nodeSelector", "tolerations", "affinity", "topologySpreadConstraints")
_COPIED = (TASK_GROUPS, POLICY_PARAMETERS, REQUIRED_TOPOLOGY, PREFERRED_TOPOLOGY)
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")


class _Entry(msgspec.Struct, rename="camel"):
    name: str = ""
    min_member: Int32 = 0
    min_resource: dict[str, Quantity] | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


def read_task_groups(pod: Pod) -> GangSpec | None:
    """The gang that the pod's annotations declare, if they do. Raises GangError."""
    annotations = pod.metadata.annotations
    text = annotations.get(TASK_GROUPS, "").strip()
    spec = _read(text, annotations.get(POLICY_PARAMETERS, "")) if text else None
    return spec and spec.with_topology_of(pod)


@lru_cache(maxsize=64)  # every member of a gang usually carries the same text
def _read(text: str, policy: str) -> GangSpec | None:
    try:
        groups = _read_groups(text)
    except ValueError as error:
        raise GangError(f"annotation {TASK_GROUPS}: {error}") from None
    if not groups:
        return None
    total: dict[str, int] = {}
    for group in groups.values():
        add(total, group.resources, group.min_member)
    if total["pods"] > MAX_MEMBERS:
        raise GangError(f"annotation {TASK_GROUPS}: a gang is limited to {MAX_MEMBERS:,} members")
    if max(total.values()) > MAX_AMOUNT:
        raise GangError(f"annotation {TASK_GROUPS}: the gang's total does not fit in 64 bits")
    roles = {name: group.min_member for name, group in groups.items()}
    spec = GangSpec(total["pods"], roles, total, groups, False, DEFAULT_TIMEOUT_SECONDS)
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


def _with_policy(spec: GangSpec, policy: str) -> GangSpec:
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


def placeholder_suffix(random: Random) -> str:
    return "".join(random.choices(string.ascii_lowercase + string.digits, k=10))


def placeholder_manifest(
    originator: Pod,
    group: TaskGroup,
    application_id: str,
    queue: str,
    service: ServiceSettings,
    suffix: str,
) -> dict[str, Any]:
    """A pod that holds one member's room, and from which a restart can rebuild the gang."""
    # An id or a path that cannot be a label's value is read from the annotation of that name.
    identity = {key: text for key, text in ((APP_ID, application_id), (QUEUE, queue)) if text}
    labels = {key: text for key, text in identity.items() if _LABEL_VALUE.fullmatch(text)}
    copied = {key: originator.annotations[key] for key in _COPIED if key in originator.annotations}
    name = f"tg-{application_id[:28]}-{group.name[:20]}-{suffix}"
    metadata: dict[str, Any] = {
        "name": re.sub(r"[^a-z0-9-]", "-", name.lower()),
        "namespace": originator.namespace,
        # The admission webhook may trust us, and the group's author must not borrow that.
        "labels": {k: v for k, v in group.labels.items() if k not in (*identity, USERNAME)}
        | labels,
        "annotations": {
            **{key: text for key, text in group.annotations.items() if key != USER_INFO},
            **identity,
            **copied,
            PLACEHOLDER: "true",
            TASK_GROUP_NAME: group.name,
        },
    }
    if owner := _owner_of_placeholders(originator):
        metadata["ownerReferences"] = [owner]
    spec = _placeholder_spec(originator.spec, group, service)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _owner_of_placeholders(originator: Pod) -> dict[str, Any] | None:
    if not originator.uid:
        return None
    return {"apiVersion": "v1", "kind": "Pod", "name": originator.name, "uid": originator.uid}


def _placeholder_spec(like: PodSpec, group: TaskGroup, service: ServiceSettings) -> dict[str, Any]:
    ids = {
        "runAsUser": service.placeholder_run_as_user,
        "runAsGroup": service.placeholder_run_as_group,
        "fsGroup": service.placeholder_fs_group,
    }
    container = {
        "name": "pause",
        "image": service.placeholder_image,
        "imagePullPolicy": "IfNotPresent",
        "resources": {"requests": dict(group.quantities), "limits": dict(group.quantities)},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    spec: dict[str, Any] = {
        **group.constraints,
        "schedulerName": like.scheduler_name,
        "containers": [container],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "securityContext": {
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
            **{key: id_ for key, id_ in ids.items() if id_},
        },
    }
    if like.priority_class_name:
        spec["priorityClassName"] = like.priority_class_name
    if like.image_pull_secrets:
        spec["imagePullSecrets"] = [{"name": each.name} for each in like.image_pull_secrets]
    return spec


def placeholder_pod(manifest: Mapping[str, Any], originator: Pod) -> Pod:
    """The pod that the manifest would become, as old as the originator and without a UID."""
    pod = msgspec.convert(manifest, Pod)
    like = originator.spec
    return Pod(
        replace_fields(pod.metadata, creation_timestamp=originator.metadata.creation_timestamp),
        replace_fields(pod.spec, priority=like.priority, preemption_policy=like.preemption_policy),
    )
