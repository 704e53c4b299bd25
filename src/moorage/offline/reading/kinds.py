"""Kinds that the API server and its controllers read, and the engine does not."""

from collections.abc import Iterator, Sequence
from typing import Any

from moorage.jobs.conventions import WORKLOAD_KINDS
from moorage.jobs.workload import Conditions, PodTemplate, Replica, Replicas, Workload
from moorage.objects.affinity import Toleration
from moorage.objects.meta import Int32, Object, ObjectMeta, Part
from moorage.objects.pod import Pod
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


class ScopeSelector(Part, frozen=True):
    match_expressions: tuple["Scope", ...] = ()


class Scope(Part, frozen=True):
    scope_name: str = ""
    operator: str = "Exists"
    values: tuple[str, ...] = ()


class ResourceQuotaSpec(Part, frozen=True):
    hard: dict[str, Quantity] = {}
    scopes: tuple[str, ...] = ()
    scope_selector: ScopeSelector = ScopeSelector()


class ResourceQuota(Object, frozen=True):
    API_VERSION = "v1"
    KIND = "ResourceQuota"
    PLURAL = "resourcequotas"

    spec: ResourceQuotaSpec = ResourceQuotaSpec()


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
    pod_management_policy: str = ""


class WorkloadStatus(Conditions, frozen=True):
    succeeded: Int32 = 0


class Controller(Workload, frozen=True):
    """One of Kubernetes' own workloads, which make all their pods from one template."""

    spec: WorkloadSpec = WorkloadSpec()
    status: WorkloadStatus = WorkloadStatus()

    def replica_sets(self, part: str = "0", pods: Sequence[Pod] = ()) -> Iterator[Replicas]:
        if self.spec.template is not None:
            yield Replicas("", "spec.template", self.spec.template, self.wanted, self.nth)

    @property
    def wanted(self) -> int:
        return 1 if self.spec.replicas is None else self.spec.replicas

    def nth(self, index: int) -> Replica:
        return Replica(f"{self.name}-{index}")

    @property
    def suspended(self) -> bool:
        return self.spec.suspend

    @property
    def ended(self) -> bool:
        return self.status.ended


class Deployment(Controller, frozen=True):
    API_VERSION = "apps/v1"
    KIND = "Deployment"
    PLURAL = "deployments"


class ReplicaSetWorkload(Controller, frozen=True):
    API_VERSION = "apps/v1"
    KIND = "ReplicaSet"
    PLURAL = "replicasets"


class ReplicationControllerWorkload(Controller, frozen=True):
    API_VERSION = "v1"
    KIND = "ReplicationController"
    PLURAL = "replicationcontrollers"


class StatefulSetWorkload(Controller, frozen=True):
    API_VERSION = "apps/v1"
    KIND = "StatefulSet"
    PLURAL = "statefulsets"

    def nth(self, index: int) -> Replica:
        index += self.spec.ordinals.start
        name = f"{self.name}-{index}"
        labels = {
            "statefulset.kubernetes.io/pod-name": name,
            "apps.kubernetes.io/pod-index": str(index),
        }
        return Replica(name, labels)


class DaemonSet(Controller, frozen=True):
    API_VERSION = "apps/v1"
    KIND = "DaemonSet"
    PLURAL = "daemonsets"


class BatchJob(Controller, frozen=True):
    API_VERSION = "batch/v1"
    KIND = "Job"
    PLURAL = "jobs"

    @property
    def wanted(self) -> int:
        spec, succeeded = self.spec, self.status.succeeded
        parallelism = 1 if spec.parallelism is None else spec.parallelism
        if spec.completions is None:
            return 0 if succeeded else parallelism
        return min(parallelism, spec.completions - succeeded)

    def nth(self, index: int) -> Replica:
        indexed = self.spec.completion_mode == "Indexed"
        labels = {"batch.kubernetes.io/job-completion-index": str(index)} if indexed else {}
        return Replica(f"{self.name}-{index}", labels)


WORKLOADS: tuple[type[Workload], ...] = (
    Deployment,
    ReplicaSetWorkload,
    ReplicationControllerWorkload,
    StatefulSetWorkload,
    DaemonSet,
    BatchJob,
    *WORKLOAD_KINDS,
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
