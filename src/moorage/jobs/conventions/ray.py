"""KubeRay's RayCluster, and the RayJob and RayService that make one."""

from collections.abc import Iterator, Sequence
from functools import partial

from moorage.jobs.convention import Lookup
from moorage.jobs.model import JobError
from moorage.jobs.terms import Terms
from moorage.jobs.workload import PodTemplate, Replica, Replicas, Workload, made_by
from moorage.objects.meta import Int32, Part
from moorage.objects.pod import Pod

_HEAD = "headgroup"
_NODE_TYPE, _PRIORITY_CLASS = "ray.io/node-type", "ray.io/priority-class-name"
KEYS = (_PRIORITY_CLASS,)


class HeadGroup(Part, frozen=True):
    template: PodTemplate = PodTemplate()


class WorkerGroup(Part, frozen=True):
    group_name: str = ""
    replicas: Int32 = 0
    min_replicas: Int32 = 0
    max_replicas: Int32 = 2**31 - 1
    num_of_hosts: Int32 = 1
    suspend: bool = False
    template: PodTemplate = PodTemplate()


class RayClusterSpec(Part, frozen=True):
    head_group_spec: HeadGroup = HeadGroup()
    worker_group_specs: tuple[WorkerGroup, ...] = ()
    enable_in_tree_autoscaling: bool = False
    suspend: bool = False


class RayCluster(Workload, frozen=True):
    API_VERSION, OTHER_VERSIONS = "ray.io/v1", ("ray.io/v1alpha1",)
    KIND = "RayCluster"
    PLURAL = "rayclusters"
    NAME_LABEL = "ray.io/cluster"
    ROLE_LABELS = ("ray.io/group",)
    ELASTIC = True

    spec: RayClusterSpec = RayClusterSpec()

    @classmethod
    def role_of(cls, pod: Pod) -> str:
        return _HEAD if pod.labels.get(_NODE_TYPE) == "head" else super().role_of(pod)

    def replica_sets(self, part: str = "0", pods: Sequence[Pod] = ()) -> Iterator[Replicas]:
        head, nth = self.spec.head_group_spec.template, partial(self._nth, _HEAD)
        yield Replicas(_HEAD, "spec.headGroupSpec.template", head, 1, nth, leads=True)
        for number, group in enumerate(self.spec.worker_group_specs):
            hosts = 0 if group.suspend else max(group.num_of_hosts, 1)
            wanted = max(min(group.replicas, group.max_replicas), group.min_replicas)
            elastic = group.min_replicas > 0 or self.spec.enable_in_tree_autoscaling
            yield Replicas(
                group.group_name,
                f"spec.workerGroupSpecs[{number}].template",
                group.template,
                wanted * hosts,
                partial(self._nth, group.group_name),
                group.min_replicas * hosts if elastic else None,
                unit=hosts,
            )

    def _nth(self, group: str, index: int) -> Replica:
        labels = {self.NAME_LABEL: self.name, self.ROLE_LABELS[0]: group}
        if group == _HEAD:
            return Replica(f"{self.name}-head", labels | {_NODE_TYPE: "head"})
        return Replica(f"{self.name}-{group}-worker-{index}", labels | {_NODE_TYPE: "worker"})

    @property
    def terms(self) -> Terms:
        return Terms(priority_class=self.labels.get(_PRIORITY_CLASS, ""))

    @property
    def suspended(self) -> bool:
        return self.spec.suspend


class RayJobSpec(Part, frozen=True):
    ray_cluster_spec: RayClusterSpec | None = None
    ray_cluster_config: RayClusterSpec | None = None
    """A RayService's name for the same."""
    cluster_selector: dict[str, str] = {}
    suspend: bool = False


class ClusterInUse(Part, frozen=True):
    ray_cluster_name: str = ""


class RayJobStatus(ClusterInUse, frozen=True):
    job_deployment_status: str = ""
    active_service_status: ClusterInUse | None = None


class RayJob(Workload, frozen=True):
    API_VERSION, OTHER_VERSIONS = RayCluster.API_VERSION, RayCluster.OTHER_VERSIONS
    KIND = "RayJob"
    PLURAL = "rayjobs"

    spec: RayJobSpec = RayJobSpec()
    status: RayJobStatus = RayJobStatus()

    def inner(self, objects: Lookup) -> RayCluster | None:
        if self.spec.cluster_selector:  # it runs on a cluster that exists
            return None
        spec = self.spec.ray_cluster_spec or self.spec.ray_cluster_config
        if spec is None:
            raise JobError(f"has no spec.rayCluster{'Spec' if self.KIND == 'RayJob' else 'Config'}")
        name = (self.status.active_service_status or self.status).ray_cluster_name
        return RayCluster(
            made_by(self, name, labels=self.labels, annotations=self.annotations), spec
        )

    @property
    def suspended(self) -> bool:
        return self.spec.suspend

    @property
    def ended(self) -> bool:
        return self.status.job_deployment_status in ("Complete", "Failed", "ValidationFailed")


class RayService(RayJob, frozen=True):
    KIND = "RayService"
    PLURAL = "rayservices"
