"""Volcano's Job. Where its controller has made a PodGroup, the pods name that, and it counts."""

from collections.abc import Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from moorage.jobs.convention import Lookup
from moorage.jobs.conventions import volcano
from moorage.jobs.conventions.volcano_topology import NetworkTopology
from moorage.jobs.model import JobError, JobSpec
from moorage.jobs.terms import Terms
from moorage.jobs.workload import PodTemplate, Replica, Replicas, Workload
from moorage.objects.meta import Int32, Part
from moorage.objects.pod import Pod
from moorage.objects.selectors import LabelSelector

_PARTITION = "volcano.sh/partition-id"


class DependsOn(Part, frozen=True):
    name: tuple[str, ...] = ()


class PartitionPolicy(Part, frozen=True):
    partition_size: Int32 = 0
    min_partitions: Int32 = 0
    network_topology: NetworkTopology | None = None


class VolcanoTask(Part, frozen=True):
    name: str = ""
    replicas: Int32 = 0
    min_available: Int32 | None = None
    template: PodTemplate = PodTemplate()
    depends_on: DependsOn = DependsOn()
    partition_policy: PartitionPolicy | None = None
    topology_policy: str = ""


class VolcanoJobSpec(Part, frozen=True):
    tasks: tuple[VolcanoTask, ...] = ()
    min_available: Int32 = 0
    scheduler_name: str = "volcano"
    queue: str = ""
    priority_class_name: str = ""
    network_topology: NetworkTopology | None = None


class VolcanoJobState(Part, frozen=True):
    phase: str = ""


class VolcanoJobStatus(Part, frozen=True):
    state: VolcanoJobState = VolcanoJobState()


class VolcanoJob(Workload, frozen=True):
    API_VERSION = "batch.volcano.sh/v1alpha1"
    KIND = "Job"
    PLURAL = "jobs"
    NAME_LABEL = "volcano.sh/job-name"

    spec: VolcanoJobSpec = VolcanoJobSpec()
    status: VolcanoJobStatus = VolcanoJobStatus()

    @classmethod
    def role_of(cls, pod: Pod) -> str:
        return volcano.role_of(pod)

    def _tasks(self) -> list[VolcanoTask]:
        tasks = enumerate(self.spec.tasks)
        return [each if each.name else replace(each, name=f"default{n}") for n, each in tasks]

    def replica_sets(self, part: str = "0", pods: Sequence[Pod] = ()) -> Iterator[Replicas]:
        if not self.spec.tasks:
            raise JobError("has no spec.tasks")
        for number, task in enumerate(self._tasks()):
            spec, minimum, policy = task.template.spec, task.min_available, task.partition_policy
            if minimum is None and policy and policy.min_partitions:
                minimum = policy.min_partitions * policy.partition_size
            if spec.scheduler_name == "default-scheduler":
                spec = replace(spec, scheduler_name=self.spec.scheduler_name)
            yield Replicas(
                task.name,
                f"spec.tasks[{number}].template",
                replace(task.template, spec=spec),
                task.replicas,
                partial(self._nth, task),
                minimum,
                after=tuple(sorted(task.depends_on.name)),
            )

    def _nth(self, task: VolcanoTask, index: int) -> Replica:
        labels = {
            self.NAME_LABEL: self.name,
            volcano.ROLE: task.name,
            "volcano.sh/task-index": str(index),
        }
        if task.partition_policy:
            labels[_PARTITION] = str(index // max(task.partition_policy.partition_size, 1))
        said = {volcano.NUMA_POLICY: task.topology_policy} if task.topology_policy else {}
        return Replica(f"{self.name}-{task.name}-{index}", labels, said)

    @property
    def minimum(self) -> int | None:
        return self.spec.min_available or None

    @property
    def terms(self) -> Terms:
        return Terms(volcano.named_queue(self.spec.queue), self.spec.priority_class_name)

    def refined(self, spec: JobSpec, pods: Sequence[Pod], objects: Lookup) -> JobSpec:
        policies = tuple(
            volcano.SubGroupPolicy(
                task.name,
                policy.network_topology,
                LabelSelector({volcano.ROLE: task.name}),
                (_PARTITION,),
                policy.partition_size,
                policy.min_partitions,
            )
            for task in self._tasks()
            if (policy := task.partition_policy) and task.name in spec.paths
        )
        fields = volcano.VolcanoSpec(
            network_topology=self.spec.network_topology, sub_group_policy=policies
        )
        return volcano.arranged(spec, volcano.VolcanoPodGroup(self.metadata, fields), pods, objects)

    @property
    def ended(self) -> bool:
        return self.status.state.phase not in ("", "Pending", "Running", "Restarting")
