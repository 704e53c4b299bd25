"""Kueue's ClusterQueues and what they refer to, in v1beta2 and v1beta1."""

from moorage.objects.affinity import Toleration
from moorage.objects.meta import Object, Part
from moorage.objects.node import Taint
from moorage.objects.quantity import Quantity
from moorage.objects.selectors import LabelSelector


class _KueueObject(Object, frozen=True):
    API_VERSION = "kueue.x-k8s.io/v1beta2"
    OTHER_VERSIONS = ("kueue.x-k8s.io/v1beta1",)
    NAMESPACED = False


class FlavorSpec(Part, frozen=True):
    node_labels: dict[str, str] = {}
    node_taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()


class ResourceFlavor(_KueueObject, frozen=True):
    KIND, PLURAL = "ResourceFlavor", "resourceflavors"

    spec: FlavorSpec = FlavorSpec()


class ResourceQuota(Part, frozen=True):
    name: str = ""
    nominal_quota: Quantity = 0
    borrowing_limit: Quantity | None = None
    lending_limit: Quantity | None = None


class FlavorQuotas(Part, frozen=True):
    name: str = ""
    resources: tuple[ResourceQuota, ...] = ()


class ResourceGroup(Part, frozen=True):
    covered_resources: tuple[str, ...] = ()
    flavors: tuple[FlavorQuotas, ...] = ()


class FairSharing(Part, frozen=True):
    weight: Quantity = 1


class CohortSpec(Part, frozen=True):
    parent_name: str = ""
    resource_groups: tuple[ResourceGroup, ...] = ()
    fair_sharing: FairSharing = FairSharing()


class Cohort(_KueueObject, frozen=True):
    KIND, PLURAL = "Cohort", "cohorts"

    spec: CohortSpec = CohortSpec()

    @property
    def parent(self) -> str:
        return self.spec.parent_name


class Preemption(Part, frozen=True):
    reclaim_within_cohort: str = "Never"
    within_cluster_queue: str = "Never"


class Fungibility(Part, frozen=True):
    when_can_borrow: str = "MayStopSearch"


class CheckRule(Part, frozen=True):
    name: str = ""


class ChecksStrategy(Part, frozen=True):
    admission_checks: tuple[CheckRule, ...] = ()


class ClusterQueueSpec(Part, frozen=True):
    cohort_name: str = ""
    cohort: str = ""
    resource_groups: tuple[ResourceGroup, ...] = ()
    namespace_selector: LabelSelector | None = None
    queueing_strategy: str = "BestEffortFIFO"
    flavor_fungibility: Fungibility = Fungibility()
    preemption: Preemption = Preemption()
    stop_policy: str = "None"
    fair_sharing: FairSharing = FairSharing()
    admission_checks: tuple[str, ...] = ()
    admission_checks_strategy: ChecksStrategy = ChecksStrategy()


class QueueCondition(Part, frozen=True):
    type: str = ""


class ClusterQueueStatus(Part, frozen=True):
    """Without its counts, which change all the time."""

    conditions: tuple[QueueCondition, ...] = ()


class ClusterQueue(_KueueObject, frozen=True):
    KIND, PLURAL = "ClusterQueue", "clusterqueues"

    spec: ClusterQueueSpec = ClusterQueueSpec()
    status: ClusterQueueStatus = ClusterQueueStatus()

    @property
    def parent(self) -> str:
        return self.spec.cohort_name or self.spec.cohort


class LocalQueueSpec(Part, frozen=True):
    cluster_queue: str = ""
    stop_policy: str = "None"


class LocalQueue(_KueueObject, frozen=True):
    KIND, PLURAL, NAMESPACED = "LocalQueue", "localqueues", True

    spec: LocalQueueSpec = LocalQueueSpec()
