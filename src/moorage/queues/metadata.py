"""What YuniKorn's labels and annotations on pods say."""

from functools import lru_cache

from moorage.jobs.yunikorn_labels import APP_ID, OLD_APP_ID, QUEUE, USER_INFO, USERNAME
from moorage.objects.kinds import PriorityClass
from moorage.objects.pod import Pod
from moorage.objects.text import json_object
from moorage.queues.access import User

ALLOW_PREEMPTION = "yunikorn.apache.org/allow-preemption"
PARENT_QUEUE = "yunikorn.apache.org/parentqueue"
OLD_QUEUE = "queue"
NAMESPACE_PREFIX = "yunikorn.apache.org/namespace."

NOBODY = User("nobody", ("nobody",))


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
