"""Kubernetes' CompositePodGroups, their PodGroups and their members."""

import msgspec

from moorage.jobs.conventions.kubernetes import KubernetesPodGroup
from moorage.jobs.conventions.kubernetes_composite import CompositePodGroup
from tests.support.builders import pod


def _group(kind, name, parent, gang, topology, spec):
    spec["schedulingPolicy"] = {"gang": gang} if any(gang.values()) else {"basic": {}}
    spec["schedulingConstraints"] = {"topology": [{"key": topology}] if topology else []}
    spec["parentCompositePodGroupName"] = parent
    metadata = {"name": name, "namespace": "default", "uid": f"uid-{kind.KIND}-{name}"}
    return msgspec.convert({"metadata": metadata, "spec": spec}, kind)


def composite(name, groups=None, parent="", topology="", **spec):
    """With no number of `groups`, its policy is `basic`."""
    return _group(CompositePodGroup, name, parent, {"minGroupCount": groups}, topology, spec)


def pod_group(name, members, parent, topology="", **spec):
    return _group(KubernetesPodGroup, name, parent, {"minCount": members}, topology, spec)


def members(name, count, **fields):
    joins = {"podGroupName": name}
    return [pod(f"{name}-{n}", schedulingGroup=joins, **fields) for n in range(count)]
