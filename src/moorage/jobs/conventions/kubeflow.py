"""The jobs of Kubeflow's training operator and MPI operator: a template for each role."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

from moorage.jobs.convention import Lookup
from moorage.jobs.conventions.volcano import named_queue
from moorage.jobs.model import JobError, JobSpec, job_spec
from moorage.jobs.terms import Terms
from moorage.jobs.workload import Conditions, PodTemplate, Replica, Replicas, Workload
from moorage.objects.meta import Int32, Part
from moorage.objects.pod import Pod
from moorage.objects.quantity import Quantity

_PREFIX = "training.kubeflow.org/"
_OPERATOR = f"{_PREFIX}operator-name"
_LEADERS = ("master", "chief", "launcher")


class ReplicaSpec(Part, frozen=True):
    replicas: Int32 = 1
    template: PodTemplate = PodTemplate()


class SchedulingPolicy(Part, frozen=True):
    min_available: Int32 | None = None
    min_resources: dict[str, Quantity] | None = None
    queue: str = ""
    priority_class: str = ""


class RunPolicy(Part, frozen=True):
    suspend: bool = False
    active_deadline_seconds: int | None = None
    scheduling_policy: SchedulingPolicy = SchedulingPolicy()


class ElasticPolicy(Part, frozen=True):
    min_replicas: Int32 | None = None


class KubeflowSpec(Part, frozen=True):
    """The fields of all the kinds together; each has some of them."""

    run_policy: RunPolicy = RunPolicy()
    elastic_policy: ElasticPolicy = ElasticPolicy()
    launcher_creation_policy: str = ""
    jax_replica_specs: dict[str, ReplicaSpec] = {}
    mpi_replica_specs: dict[str, ReplicaSpec] = {}
    paddle_replica_specs: dict[str, ReplicaSpec] = {}
    pytorch_replica_specs: dict[str, ReplicaSpec] = {}
    tf_replica_specs: dict[str, ReplicaSpec] = {}
    xgb_replica_specs: dict[str, ReplicaSpec] = {}


class KubeflowJob(Workload, frozen=True):
    API_VERSION = "kubeflow.org/v1"
    NAME_LABEL = f"{_PREFIX}job-name"
    ROLE_LABELS = f"{_PREFIX}replica-type", f"{_PREFIX}job-role"
    ROLES: ClassVar[str]
    """Which of the spec's `...ReplicaSpecs` holds them."""

    spec: KubeflowSpec = KubeflowSpec()
    status: Conditions = Conditions()

    @classmethod
    def named_by(cls, pod: Pod) -> str:
        """All the kinds share their labels. The MPI operator's launcher belongs to a Job."""
        owner, kind = pod.controller, cls.KIND.lower()
        if owner and owner.kind != "Job":
            return super().named_by(pod) if owner.kind == cls.KIND else ""
        operator = pod.labels.get(_OPERATOR, "mpi-operator" if owner else "")
        ours = operator in (f"{kind}-controller", f"{cls.ROLES}-operator")
        return super().named_by(pod) if ours else ""

    @classmethod
    def role_of(cls, pod: Pod) -> str:
        return super().role_of(pod).lower()

    def replica_sets(self, part: str = "0", pods: Sequence[Pod] = ()) -> Iterator[Replicas]:
        path = f"spec.{self.ROLES}ReplicaSpecs"
        specs: dict[str, ReplicaSpec] = getattr(self.spec, f"{self.ROLES}_replica_specs")
        if not specs:
            raise JobError(f"has no {path}")
        for name, each in specs.items():
            role = name.lower()
            late = (
                role == "launcher" and self.spec.launcher_creation_policy == "WaitForWorkersReady"
            )
            yield Replicas(
                role,
                f"{path}[{name}].template",
                each.template,
                each.replicas,
                partial(self._nth, role),
                leads=role in _LEADERS,
                after=("worker",) if late else (),
                needs_room=each.replicas * late,
            )

    def _nth(self, role: str, index: int) -> Replica:
        labels = {self.NAME_LABEL: self.name, self.ROLE_LABELS[0]: role}
        return Replica(
            f"{self.name}-{role}-{index}", labels | {f"{_PREFIX}replica-index": str(index)}
        )

    @property
    def minimum(self) -> int | None:
        written = self.spec.run_policy.scheduling_policy.min_available
        return self.spec.elastic_policy.min_replicas if written is None else written

    @property
    def terms(self) -> Terms:
        policy = self.spec.run_policy.scheduling_policy
        limit = self.spec.run_policy.active_deadline_seconds
        return Terms(named_queue(policy.queue), policy.priority_class, limit=limit)

    def refined(self, spec: JobSpec, pods: Sequence[Pod], objects: Lookup) -> JobSpec:
        written = self.spec.run_policy.scheduling_policy.min_resources
        return replace(spec, total=job_spec(1, total=written).total) if written else spec

    @property
    def suspended(self) -> bool:
        return self.spec.run_policy.suspend

    @property
    def ended(self) -> bool:
        return self.status.ended


class JAXJob(KubeflowJob, frozen=True):
    KIND, PLURAL, ROLES = "JAXJob", "jaxjobs", "jax"


class MPIJob(KubeflowJob, frozen=True):
    API_VERSION, OTHER_VERSIONS = "kubeflow.org/v2beta1", ("kubeflow.org/v1",)
    KIND, PLURAL, ROLES = "MPIJob", "mpijobs", "mpi"


class PaddleJob(KubeflowJob, frozen=True):
    KIND, PLURAL, ROLES = "PaddleJob", "paddlejobs", "paddle"


class PyTorchJob(KubeflowJob, frozen=True):
    KIND, PLURAL, ROLES = "PyTorchJob", "pytorchjobs", "pytorch"


class TFJob(KubeflowJob, frozen=True):
    KIND, PLURAL, ROLES = "TFJob", "tfjobs", "tf"


class XGBoostJob(KubeflowJob, frozen=True):
    KIND, PLURAL, ROLES = "XGBoostJob", "xgboostjobs", "xgb"


KINDS = JAXJob, MPIJob, PaddleJob, PyTorchJob, TFJob, XGBoostJob
