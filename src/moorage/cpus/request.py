"""What a pod asks of a CPU policy."""

import json
from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from moorage.objects.container import Container, exact
from moorage.objects.pod import Pod
from moorage.objects.quantity import MAX_REQUEST, parse_amount

QOS_LEVEL = "katalyst.kubewharf.io/qos_level"
MEMORY_ENHANCEMENT = "katalyst.kubewharf.io/memory_enhancement"
CPU_ENHANCEMENT = "katalyst.kubewharf.io/cpu_enhancement"
RECLAIMED_MILLICPU = "resource.katalyst.kubewharf.io/reclaimed_millicpu"
RECLAIMED_MEMORY = "resource.katalyst.kubewharf.io/reclaimed_memory"
_MIRROR_OF = "kubernetes.io/config.mirror"
_MAX_ENHANCEMENT_LENGTH = 4096

NumaCounts = Mapping[int, int]
"""How many CPUs on each NUMA node."""


class Refusal(Exception):
    """A pod cannot have what it asks for. `reason` is kubelet's word for the kind of refusal."""

    TOPOLOGY = "TopologyAffinityError"
    WHOLE_CORES = "SMTAlignmentError"
    OTHER = "UnexpectedAdmissionError"

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(f"{reason}: {message}")
        self.reason = reason
        self.message = message


class Kind(StrEnum):
    INIT = "init"
    SIDECAR = "sidecar"
    APP = "app"


class QosLevel(StrEnum):
    DEDICATED = "dedicated_cores"
    SHARED = "shared_cores"
    RECLAIMED = "reclaimed_cores"
    SYSTEM = "system_cores"


class ContainerRequest(Struct, frozen=True):
    name: str
    cpu_milli: int
    kind: Kind = Kind.APP

    @property
    def whole_cpus(self) -> int:
        return -(-self.cpu_milli // 1000)


class PodRequest(Struct, frozen=True):
    uid: str
    containers: tuple[ContainerRequest, ...]
    """In starting order. Those that have finished are left out; those not yet known may be."""
    guaranteed: bool = True
    namespace: str = ""
    name: str = ""
    annotations: Mapping[str, str] = {}
    main: str = ""
    """The name of the pod's first app container, if it is known."""
    promised: Mapping[str, NumaCounts] = {}
    """By container, where the scheduler expects its CPUs to be. Followed if the policy allows."""
    hinted_nodes: tuple[int, ...] | None = None
    """The choice of a topology manager outside, which replaces ours. Empty for "anywhere"."""

    def exclusive_count(self, container: ContainerRequest) -> int:
        """How many CPUs of its own kubelet's static policy would give `container`."""
        return container.whole_cpus if self.guaranteed and container.cpu_milli % 1000 == 0 else 0


def qos_level(annotations: Mapping[str, str]) -> QosLevel:
    text = annotations.get(QOS_LEVEL) or QosLevel.SHARED
    try:
        return QosLevel(text)
    except ValueError:
        message = f"annotation {QOS_LEVEL} is {text[:40]!r}; use one of {', '.join(QosLevel)}"
        raise Refusal(Refusal.OTHER, message) from None


def enhancement(annotations: Mapping[str, str], key: str) -> dict[str, str]:
    """The settings in one of Katalyst's enhancement annotations."""
    text = annotations.get(key) or "{}"
    try:
        settings = json.loads(text) if len(text) <= _MAX_ENHANCEMENT_LENGTH else None
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict) or not all(isinstance(v, str) for v in settings.values()):
        example = '{"numa_binding": "true"}'
        message = f"annotation {key} must be a JSON object of strings, such as {example}"
        raise Refusal(Refusal.OTHER, message)
    return settings


def runtime_uid(pod: Pod) -> str:
    """The UID that the node knows `pod` by, which for a static pod is not the API server's."""
    return pod.annotations.get(_MIRROR_OF) or pod.uid or pod.key


def is_guaranteed(pod: Pod) -> bool:
    """Whether each container is Guaranteed. kubelet pins no pod that has pod-level resources."""
    if pod.spec.resources and (pod.spec.resources.requests or pod.spec.resources.limits):
        return False
    if pod.status.qos_class:
        return pod.status.qos_class == "Guaranteed"
    for container in pod.spec.init_containers + pod.spec.containers:
        limits = exact(container.resources.limits)
        requests = limits | exact(container.resources.requests)
        if not all(0 < limits.get(name, 0) == requests[name] for name in ("cpu", "memory")):
            return False
    return True


def containers_of(pod: Pod) -> list[tuple[Container, Kind]]:
    """In starting order."""
    first = [(c, Kind.SIDECAR if c.is_sidecar else Kind.INIT) for c in pod.spec.init_containers]
    return first + [(container, Kind.APP) for container in pod.spec.containers]


def request_of(pod: Pod) -> PodRequest:
    """Raises ValueError if a quantity is malformed."""

    def cpu_milli(container: Container) -> int:
        amounts = container.resources.limits | container.resources.requests
        resource = RECLAIMED_MILLICPU if RECLAIMED_MILLICPU in amounts else "cpu"
        return max(0, min(parse_amount(resource, amounts.get(resource, 0)), MAX_REQUEST))

    containers = tuple(
        ContainerRequest(each.name or str(index), cpu_milli(each), kind)
        for index, (each, kind) in enumerate(containers_of(pod))
    )
    return PodRequest(
        uid=runtime_uid(pod),
        containers=containers,
        guaranteed=is_guaranteed(pod),
        namespace=pod.namespace,
        name=pod.name,
        annotations=pod.annotations,
        main=next((each.name for each in containers if each.kind is Kind.APP), ""),
    )
