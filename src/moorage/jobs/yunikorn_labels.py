"""YuniKorn's labels and annotations that name a pod's application, for gangs and queues alike."""

from moorage.objects.pod import Pod

APP_ID = "yunikorn.apache.org/app-id"
OLD_APP_ID = "applicationId"
QUEUE = "yunikorn.apache.org/queue"
USER_INFO = "yunikorn.apache.org/user.info"
USERNAME = "yunikorn.apache.org/username"
PLACEHOLDER = "internal.yunikorn.apache.org/placeholder"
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


def is_placeholder(pod: Pod) -> bool:
    return pod.metadata.annotations.get(PLACEHOLDER) == "true"
