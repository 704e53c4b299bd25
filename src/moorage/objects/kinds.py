"""The small kinds of object that placement reads besides pods and nodes."""

from msgspec import field
from msgspec.structs import force_setattr

from moorage.objects.meta import Int32, Object, Part, Time
from moorage.objects.selectors import LabelSelector

SYSTEM_NAMESPACE = "kube-system"


class Namespace(Object, frozen=True):
    API_VERSION = "v1"
    KIND = "Namespace"
    PLURAL = "namespaces"
    NAMESPACED = False


class ConfigMap(Object, frozen=True):
    API_VERSION = "v1"
    KIND = "ConfigMap"
    PLURAL = "configmaps"

    data: dict[str, str] = {}
    binary_data: dict[str, bytes] = {}


class PriorityClass(Object, frozen=True):
    API_VERSION = "scheduling.k8s.io/v1"
    KIND = "PriorityClass"
    PLURAL = "priorityclasses"
    NAMESPACED = False

    value: Int32 = 0
    global_default: bool = False
    preemption_policy: str = "PreemptLowerPriority"


class MapSelectorSpec(Part, frozen=True):
    selector: dict[str, str] | None = None


class LabelSelectorSpec(Part, frozen=True):
    selector: LabelSelector | None = None
    replicas: Int32 = 1
    pod_management_policy: str = ""


class Service(Object, frozen=True):
    API_VERSION = "v1"
    KIND = "Service"
    PLURAL = "services"

    spec: MapSelectorSpec = MapSelectorSpec()


class ReplicationController(Object, frozen=True):
    API_VERSION = "v1"
    KIND = "ReplicationController"
    PLURAL = "replicationcontrollers"

    spec: MapSelectorSpec = MapSelectorSpec()


class Deployment(Object, frozen=True):
    API_VERSION = "apps/v1"
    KIND = "Deployment"
    PLURAL = "deployments"


class ReplicaSet(Object, frozen=True):
    API_VERSION = "apps/v1"
    KIND = "ReplicaSet"
    PLURAL = "replicasets"

    spec: LabelSelectorSpec = LabelSelectorSpec()


class StatefulSet(Object, frozen=True):
    API_VERSION = "apps/v1"
    KIND = "StatefulSet"
    PLURAL = "statefulsets"

    spec: LabelSelectorSpec = LabelSelectorSpec()


class JobCounts(Part, frozen=True):
    parallelism: Int32 = 1
    completions: Int32 | None = None
    active_deadline_seconds: int | None = None


class JobStart(Part, frozen=True):
    start_time: Time | None = None
    succeeded: Int32 = 0
    """1 if any pod has, so that the Job does not change with each."""

    def __post_init__(self) -> None:
        force_setattr(self, "succeeded", min(self.succeeded, 1))


class Job(Object, frozen=True):
    API_VERSION = "batch/v1"
    KIND = "Job"
    PLURAL = "jobs"

    spec: JobCounts = JobCounts()
    start: JobStart = field(default=JobStart(), name="status")
    """Unlike other objects' statuses, this changes what it says of its pods."""


class PodDisruptionBudgetSpec(Part, frozen=True):
    selector: LabelSelector | None = None
    min_available: int | str | None = None
    max_unavailable: int | str | None = None


class PodDisruptionBudgetStatus(Part, frozen=True):
    disruptions_allowed: int = 0
    disrupted_pods: dict[str, Time | None] = {}


class PodDisruptionBudget(Object, frozen=True):
    API_VERSION = "policy/v1"
    KIND = "PodDisruptionBudget"
    PLURAL = "poddisruptionbudgets"

    spec: PodDisruptionBudgetSpec = PodDisruptionBudgetSpec()
    status: PodDisruptionBudgetStatus | None = None
