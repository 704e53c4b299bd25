"""What YuniKorn's labels and annotations on pods say."""

import json
from functools import lru_cache
from typing import Any

from moorage.objects.kinds import PriorityClass
from moorage.objects.pod import Pod
from moorage.queues.access import User

APP_ID = "yunikorn.apache.org/app-id"
QUEUE = "yunikorn.apache.org/queue"
USER_INFO = "yunikorn.apache.org/user.info"
USERNAME = "yunikorn.apache.org/username"
ALLOW_PREEMPTION = "yunikorn.apache.org/allow-preemption"
PARENT_QUEUE = "yunikorn.apache.org/parentqueue"
PLACEHOLDER = "internal.yunikorn.apache.org/placeholder"
OLD_APP_ID = "applicationId"
OLD_QUEUE = "queue"
NAMESPACE_PREFIX = "yunikorn.apache.org/namespace."

NOBODY = User("nobody", ("nobody",))
_UID_TO_COME = "uniqueautogen"


def given_application_id(labels: dict[str, str], annotations: dict[str, str]) -> str:
    return (
        labels.get(APP_ID)
        or annotations.get(APP_ID)
        or labels.get(OLD_APP_ID)
        or labels.get("spark-app-selector", "")
    )


def generate_application_id(namespace: str, unique: bool, uid: str = _UID_TO_COME) -> str:
    id_ = f"{namespace[:26]}-{uid}" if unique else f"yunikorn-{namespace}-autogen"
    return id_[:63].rstrip("-")  # it must do as a label's value


def application_id(pod: Pod, unique_ids: bool = False) -> str:
    meta = pod.metadata
    given = given_application_id(meta.labels, meta.annotations)
    if not given:
        return generate_application_id(meta.namespace, unique_ids, meta.uid or meta.name)
    if given.endswith("-uniqueautogen"):
        return given.removesuffix(_UID_TO_COME) + (meta.uid or meta.name)
    return given


def requested_queue(labels: dict[str, str], annotations: dict[str, str]) -> str:
    return labels.get(QUEUE) or annotations.get(QUEUE) or labels.get(OLD_QUEUE, "")


def conflicts_in(pod: Pod) -> list[str]:
    """A warning for each of the application id and the queue that the pod gives in two ways."""
    labels, annotations = pod.metadata.labels, pod.metadata.annotations
    warnings = []
    for what, key, old in (("application id", APP_ID, OLD_APP_ID), ("queue", QUEUE, OLD_QUEUE)):
        given = [each for each in (labels.get(key), annotations.get(key), labels.get(old)) if each]
        if len(set(given)) > 1:
            warnings.append(f"labels and annotations disagree on the {what}; using {given[0]!r}")
    return warnings


def json_object(text: str) -> dict[str, Any] | None:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


@lru_cache(maxsize=256)
def parse_user(text: str) -> User | None:
    """Read a `user.info` annotation. A user with no groups is in a group of their own name."""
    found = json_object(text)
    if found is None:
        return None
    fields = {key.lower(): value for key, value in found.items()}
    name, groups = fields.get("user"), fields.get("groups") or []
    if not (name and isinstance(name, str) and isinstance(groups, list)):
        return None
    if not all(isinstance(group, str) for group in groups):
        return None
    return User(name, tuple(groups) or (name,))


def user_of(pod: Pod) -> User:
    text = pod.metadata.annotations.get(USER_INFO)
    if text and (user := parse_user(text)):
        return user
    name = pod.metadata.labels.get(USERNAME)
    return User(name, (name,)) if name else NOBODY


def is_placeholder(pod: Pod) -> bool:
    return pod.metadata.annotations.get(PLACEHOLDER) == "true"


def allows_preemption(annotations: dict[str, str], priority_class: PriorityClass | None) -> bool:
    said = annotations.get(ALLOW_PREEMPTION)
    if said not in ("true", "false") and priority_class:
        said = priority_class.annotations.get(ALLOW_PREEMPTION)
    return said != "false"


def pinned_node(pod: Pod) -> str:
    """The node of a DaemonSet's pod, or nothing for any other pod."""
    affinity = pod.node_affinity
    if not (affinity and affinity.required):
        return ""
    if not any(owner.kind == "DaemonSet" for owner in pod.metadata.owner_references):
        return ""
    for term in affinity.required.node_selector_terms:
        for field in term.match_fields:
            if field.key == "metadata.name" and field.operator == "In" and field.values:
                return field.values[0]
    return ""
