"""One of YuniKorn's task groups, and the placeholder pods that stand for its missing members."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace as replace_fields

from moorage.jobs.model import DISRUPTION, PREFERRED_TOPOLOGY, REQUIRED_TOPOLOGY, JobSettings
from moorage.jobs.yunikorn_labels import APP_ID, PLACEHOLDER, QUEUE, USER_INFO, USERNAME
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodSpec
from moorage.objects.resources import Resources

TASK_GROUPS = "yunikorn.apache.org/task-groups"
TASK_GROUP_NAME = "yunikorn.apache.org/task-group-name"
POLICY_PARAMETERS = "yunikorn.apache.org/schedulingPolicyParameters"

_COPIED = (TASK_GROUPS, POLICY_PARAMETERS, REQUIRED_TOPOLOGY, PREFERRED_TOPOLOGY, DISRUPTION)
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")


@dataclass(frozen=True, slots=True)
class TaskGroup:
    name: str
    min_member: int
    resources: Resources
    """Of one member, with `pods: 1`."""
    quantities: Mapping[str, str]
    """The same as a container's requests."""
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    constraints: Mapping[str, Any]
    """Fields of a pod's spec, as JSON."""

    def manifest(
        self, owner: Pod, job: str, queue: str, settings: JobSettings, suffix: str
    ) -> dict[str, Any]:
        """A pod that holds one member's room, and from which a restart can rebuild the gang."""
        # An id or a path that cannot be a label's value is read from the annotation of that name.
        identity = {key: text for key, text in ((APP_ID, job), (QUEUE, queue)) if text}
        labels = {key: text for key, text in identity.items() if _LABEL_VALUE.fullmatch(text)}
        copied = {key: owner.annotations[key] for key in _COPIED if key in owner.annotations}
        name = f"tg-{job[:28]}-{self.name[:20]}-{suffix}"
        metadata: dict[str, Any] = {
            "name": re.sub(r"[^a-z0-9-]", "-", name.lower()),
            "namespace": owner.namespace,
            # The admission webhook may trust us, and the group's author must not borrow that.
            "labels": {k: v for k, v in self.labels.items() if k not in (*identity, USERNAME)}
            | labels,
            "annotations": {
                **{key: text for key, text in self.annotations.items() if key != USER_INFO},
                **identity,
                **copied,
                PLACEHOLDER: "true",
                TASK_GROUP_NAME: self.name,
            },
        }
        if owner.uid:
            reference = {"apiVersion": "v1", "kind": "Pod", "name": owner.name, "uid": owner.uid}
            metadata["ownerReferences"] = [reference]
        spec = _placeholder_spec(owner.spec, self, settings)
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _placeholder_spec(like: PodSpec, group: TaskGroup, service: JobSettings) -> dict[str, Any]:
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
