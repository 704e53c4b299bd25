"""Which pods end when another does: those that it owns, and a Spark driver's executors."""

from moorage.objects.pod import Pod

_SPARK_ROLE = "spark-role"
_SPARK_APPLICATION = "spark-app-selector"


def is_spark(pod: Pod) -> bool:
    return pod.metadata.labels.get(_SPARK_ROLE) in ("driver", "executor")


def known_as(pod: Pod) -> list[str]:
    """The names by which other pods may depend on this one. They count in its namespace alone."""
    return [f"{pod.namespace}/{pod.uid}", *_spark_application(pod, "driver")]


def depends_on(pod: Pod) -> list[str]:
    owners = (each.uid for each in pod.metadata.owner_references if each.kind == "Pod")
    return [*(f"{pod.namespace}/{uid}" for uid in owners), *_spark_application(pod, "executor")]


def _spark_application(pod: Pod, role: str) -> list[str]:
    labels = pod.metadata.labels
    name = labels.get(_SPARK_ROLE) == role and labels.get(_SPARK_APPLICATION)
    return [f"{pod.namespace}/spark/{name}"] if name else []
