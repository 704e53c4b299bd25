"""Kinds that the API server and its controllers read, and the engine does not."""

from typing import Any, ClassVar

from moorage.objects.affinity import Toleration
from moorage.objects.meta import Int32, Object, ObjectMeta, Part
from moorage.objects.pod import PodSpec
from moorage.objects.quantity import Quantity
from moorage.objects.resource_claims import ResourceClaimSpec
from moorage.objects.storage import PersistentVolumeClaimSpec


class Overhead(Part, frozen=True):
    pod_fixed: dict[str, Quantity] = {}


class Scheduling(Part, frozen=True):
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()


class RuntimeClass(Object, frozen=True):
    API_VERSION = "node.k8s.io/v1"
    KIND = "RuntimeClass"
    PLURAL = "runtimeclasses"
    NAMESPACED = False

    overhead: Overhead = Overhead()
    scheduling: Scheduling = Scheduling()


class LimitRangeItem(Part, frozen=True):
    type: str = ""
    min: dict[str, Quantity] = {}
    max: dict[str, Quantity] = {}
    default: dict[str, Quantity] = {}
    default_request: dict[str, Quantity] = {}


class LimitRangeSpec(Part, frozen=True):
    limits: tuple[LimitRangeItem, ...] = ()


class LimitRange(Object, frozen=True):
    API_VERSION = "v1"
    KIND = "LimitRange"
    PLURAL = "limitranges"

    spec: LimitRangeSpec = LimitRangeSpec()


class PodTemplate(Part, frozen=True):
    metadata: ObjectMeta = ObjectMeta()
    spec: PodSpec = PodSpec()


class ClaimTemplate(Part, frozen=True):
    metadata: ObjectMeta = ObjectMeta()
    spec: PersistentVolumeClaimSpec = PersistentVolumeClaimSpec()


class ResourceClaimTemplateSpec(Part, frozen=True):
    spec: ResourceClaimSpec = ResourceClaimSpec()


class ResourceClaimTemplate(Object, frozen=True):
    API_VERSION = "resource.k8s.io/v1"
    KIND = "ResourceClaimTemplate"
    PLURAL = "resourceclaimtemplates"

    spec: ResourceClaimTemplateSpec = ResourceClaimTemplateSpec()


class ReplicaSpec(Part, frozen=True):
    replicas: Int32 = 1
    template: PodTemplate = PodTemplate()


class RunPolicy(Part, frozen=True):
    suspend: bool = False


class Ordinals(Part, frozen=True):
    start: Int32 = 0


class WorkloadSpec(Part, frozen=True):
    """The fields of all the workloads together; each kind has some of them."""

    template: PodTemplate | None = None
    selector: dict[str, Any] | None = None
    replicas: Int32 | None = None
    ordinals: Ordinals = Ordinals()
    volume_claim_templates: tuple[ClaimTemplate, ...] = ()
    parallelism: Int32 | None = None
    completions: Int32 | None = None
    completion_mode: str = ""
    suspend: bool = False
    run_policy: RunPolicy = RunPolicy()
    jax_replica_specs: dict[str, ReplicaSpec] = {}
    mpi_replica_specs: dict[str, ReplicaSpec] = {}
    paddle_replica_specs: dict[str, ReplicaSpec] = {}
    pytorch_replica_specs: dict[str, ReplicaSpec] = {}
    tf_replica_specs: dict[str, ReplicaSpec] = {}
    xgb_replica_specs: dict[str, ReplicaSpec] = {}


class WorkloadCondition(Part, frozen=True):
    type: str = ""
    status: str = ""


class WorkloadStatus(Part, frozen=True):
    succeeded: Int32 = 0
    conditions: tuple[WorkloadCondition, ...] = ()


class Workload(Object, frozen=True):
    spec: WorkloadSpec = WorkloadSpec()
    status: WorkloadStatus = WorkloadStatus()


class Deployment(Workload, frozen=True):
    API_VERSION = "apps/v1"
    KIND = "Deployment"
    PLURAL = "deployments"


class ReplicaSetWorkload(Workload, frozen=True):
    API_VERSION = "apps/v1"
    KIND = "ReplicaSet"
    PLURAL = "replicasets"


class ReplicationControllerWorkload(Workload, frozen=True):
    API_VERSION = "v1"
    KIND = "ReplicationController"
    PLURAL = "replicationcontrollers"


class StatefulSetWorkload(Workload, frozen=True):
    API_VERSION = "apps/v1"
    KIND = "StatefulSet"
    PLURAL = "statefulsets"


class DaemonSet(Workload, frozen=True):
    API_VERSION = "apps/v1"
    KIND = "DaemonSet"
    PLURAL = "daemonsets"


class Job(Workload, frozen=True):
    API_VERSION = "batch/v1"
    KIND = "Job"
    PLURAL = "jobs"


class KubeflowJob(Workload, frozen=True):
    """Has a template for each role, such as Launcher and Worker."""

    API_VERSION = "kubeflow.org/v1"
    ROLES: ClassVar[str]
    """Which of the spec's `...ReplicaSpecs` holds them."""


class JAXJob(KubeflowJob, frozen=True):
    KIND, PLURAL, ROLES = "JAXJob", "jaxjobs", "jax"


class MPIJob(KubeflowJob, frozen=True):
    API_VERSION = "kubeflow.org/v2beta1"
    KIND, PLURAL, ROLES = "MPIJob", "mpijobs", "mpi"


class PaddleJob(KubeflowJob, frozen=True):
    KIND, PLURAL, ROLES = "PaddleJob", "paddlejobs", "paddle"


class PyTorchJob(KubeflowJob, frozen=True):
    KIND, PLURAL, ROLES = "PyTorchJob", "pytorchjobs", "pytorch"


class TFJob(KubeflowJob, frozen=True):
    KIND, PLURAL, ROLES = "TFJob", "tfjobs", "tf"


class XGBoostJob(KubeflowJob, frozen=True):
    KIND, PLURAL, ROLES = "XGBoostJob", "xgboostjobs", "xgb"


WORKLOADS: tuple[type[Workload], ...] = (
    Deployment,
    ReplicaSetWorkload,
    ReplicationControllerWorkload,
    StatefulSetWorkload,
    DaemonSet,
    Job,
    *KubeflowJob.__subclasses__(),
)


class Gap(Part, frozen=True):
    """Something that a plan cannot take into account, so that a gate must not trust it."""

    note: str
    kind: str = ""
    """Set if the gap is only that objects of this kind are not read."""


class Snapshot(Object, frozen=True):
    """The first item of what `moorage snapshot` writes. Its creation time is the snapshot's."""

    API_VERSION = "moorage.dev/v1"
    KIND = "Snapshot"
    PLURAL = "snapshots"
    NAMESPACED = False

    gaps: tuple[Gap, ...] = ()
