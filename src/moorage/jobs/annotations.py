"""Our own annotations, on a job's pods or on its group. They beat a convention's fields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from moorage.jobs.dependents import is_spark
from moorage.jobs.model import (
    DISRUPTION,
    PREFERRED_TOPOLOGY,
    REQUIRED_TOPOLOGY,
    Disruption,
    Group,
    JobError,
    JobSpec,
)
from moorage.jobs.topology import edited
from moorage.objects.errors import printable
from moorage.objects.meta import Object
from moorage.objects.pod import Pod

_ANNOTATED = "annotated pods"


def annotated(
    spec: JobSpec,
    groups: Sequence[Object],
    pods: Sequence[Pod],
    get_roles: Callable[[], Mapping[str, str]],
) -> JobSpec:
    """`pods` are the members, oldest first. `get_roles` gives those of a workload's, by name.

    Raises JobError."""
    everyone = [*pods, *groups]
    if mode := next(filter(None, (each.annotations.get(DISRUPTION) for each in everyone)), None):
        try:
            spec = replace(spec, disruption=Disruption(mode.strip().lower()))
        except ValueError:
            problem = f"{printable(mode)} is neither all nor single"
            raise JobError(f"annotation {DISRUPTION}: {problem}") from None
    elif any(map(is_spark, pods)):
        spec = replace(spec, disruption=Disruption.SINGLE)  # it outlives its executors
    root = reduce(_with_topology, groups, spec.root)
    carriers = [pod for pod in pods if any(_levels(pod)) and not pod.finished]
    required = {_levels(pod)[0] for pod in carriers} - {""}
    if len(required) > 1:
        raise JobError(f"its pods differ in the annotation {REQUIRED_TOPOLOGY}")
    if carriers:
        source = max(carriers, key=lambda pod: bool(_levels(pod)[0]))
        roles = get_roles()
        own = {roles[pod.name] for pod in carriers if roles}
        if len(own) == 1 and len(set(roles.values())) > 1 and (role := own.pop()) in spec.paths:
            root = edited(root, role, lambda group: _with_topology(group, source))
        elif root.groups or carriers[0] is pods[0]:
            root = _with_topology(root, source)
        else:  # such as workers, whose launcher may run anywhere
            root = replace(root, groups=(_with_topology(Group(_ANNOTATED), source),))
            spec = replace(spec, role_of={pod.name: _ANNOTATED for pod in carriers})
    return spec if root == spec.root else replace(spec, root=root)


def _levels(obj: Object) -> tuple[str, str]:
    said = obj.annotations
    return said.get(REQUIRED_TOPOLOGY, "").strip(), said.get(PREFERRED_TOPOLOGY, "").strip()


def _with_topology(group: Group, obj: Object) -> Group:
    required, preferred = _levels(obj)
    return replace(
        group,
        required_topology=required or group.required_topology,
        preferred_topology=preferred or group.preferred_topology,
    )
