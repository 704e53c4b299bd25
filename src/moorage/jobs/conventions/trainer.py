"""Kubeflow's TrainJob, which fills in a runtime's JobSet. Its gang is that JobSet's."""

from collections.abc import Iterator

from msgspec.structs import replace

from moorage.jobs.convention import Lookup
from moorage.jobs.conventions import volcano
from moorage.jobs.conventions.jobset import JobSet, JobSetSpec, ReplicatedJob
from moorage.jobs.conventions.volcano_topology import NetworkTopology
from moorage.jobs.model import JobError
from moorage.jobs.workload import Conditions, PodTemplate, Workload, made_by
from moorage.objects.container import ResourceRequirements
from moorage.objects.errors import printable
from moorage.objects.meta import Int32, Object, ObjectMeta, Part
from moorage.objects.pod_parts import Named

STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
_NODE = "node"


class JobSetTemplate(Part, frozen=True):
    metadata: ObjectMeta = ObjectMeta()
    spec: JobSetSpec = JobSetSpec()


class MpiPolicy(Part, frozen=True):
    run_launcher_as_node: bool = False


class MlPolicy(Part, frozen=True):
    num_nodes: Int32 = 1
    mpi: MpiPolicy | None = None


class VolcanoPolicy(Part, frozen=True):
    network_topology: NetworkTopology | None = None


class PodGroupPolicy(Part, frozen=True):
    volcano: VolcanoPolicy = VolcanoPolicy()


class RuntimeSpec(Part, frozen=True):
    ml_policy: MlPolicy = MlPolicy()
    pod_group_policy: PodGroupPolicy = PodGroupPolicy()
    template: JobSetTemplate = JobSetTemplate()


class TrainingRuntime(Object, frozen=True):
    API_VERSION = "trainer.kubeflow.org/v1alpha1"
    KIND = "TrainingRuntime"
    PLURAL = "trainingruntimes"

    spec: RuntimeSpec = RuntimeSpec()


class ClusterTrainingRuntime(TrainingRuntime, frozen=True):
    KIND = "ClusterTrainingRuntime"
    PLURAL = "clustertrainingruntimes"
    NAMESPACED = False


class RuntimeRef(Part, frozen=True):
    name: str = ""
    kind: str = "ClusterTrainingRuntime"


class Trainer(Part, frozen=True):
    num_nodes: Int32 | None = None
    resources_per_node: ResourceRequirements | None = None


class RuntimePatch(Part, frozen=True):
    training_runtime_spec: RuntimeSpec = RuntimeSpec()


class TemplateOverride(PodTemplate, frozen=True):
    target_jobs: tuple[Named, ...] = ()


class TrainJobSpec(Part, frozen=True):
    runtime_ref: RuntimeRef = RuntimeRef()
    trainer: Trainer = Trainer()
    runtime_patches: tuple[RuntimePatch, ...] = ()
    pod_template_overrides: tuple[TemplateOverride, ...] = ()
    """What `runtimePatches` replaced."""
    suspend: bool = False


class TrainJob(Workload, frozen=True):
    API_VERSION = "trainer.kubeflow.org/v1alpha1"
    KIND = "TrainJob"
    PLURAL = "trainjobs"

    spec: TrainJobSpec = TrainJobSpec()
    status: Conditions = Conditions()

    def inner(self, objects: Lookup) -> JobSet:
        ref = self.spec.runtime_ref
        if ref.kind == TrainingRuntime.KIND:
            runtime = objects.get(TrainingRuntime, ref.name, self.namespace)
        else:
            runtime = objects.get(ClusterTrainingRuntime, ref.name)
        if runtime is None:
            named = printable(f"{ref.kind} {ref.name}")
            raise JobError(f"has the spec.runtimeRef {named}, which is not in the input")
        fields: RuntimeSpec = runtime.spec
        jobs = (self._filled(job, fields.ml_policy) for job in fields.template.spec.replicated_jobs)
        said = dict(fields.template.metadata.annotations)
        for patch in self.spec.runtime_patches:
            said |= patch.training_runtime_spec.template.metadata.annotations
        if network := fields.pod_group_policy.volcano.network_topology:
            tier = str(network.highest_tier_allowed or network.highest_tier_name)
            said |= {volcano.MODE: network.mode, volcano.TIER: tier}
        meta = made_by(self, labels=fields.template.metadata.labels, annotations=said)
        return JobSet(meta, replace(fields.template.spec, replicated_jobs=tuple(jobs)))

    def _filled(self, job: ReplicatedJob, policy: MlPolicy) -> ReplicatedJob:
        trainer, fields = self.spec.trainer, job.template.spec
        template, trains = fields.template, job.template.metadata.labels.get(STEP) == "trainer"
        nodes = policy.num_nodes if trainer.num_nodes is None else trainer.num_nodes
        with_launcher = bool(policy.mpi and policy.mpi.run_launcher_as_node)
        if policy.mpi and job.name == _NODE:
            nodes, trains = max(nodes - with_launcher, 1), trains or with_launcher
            fields = replace(fields, parallelism=nodes, completions=nodes)
        elif trains and not policy.mpi:
            fields = replace(fields, parallelism=nodes, completions=nodes)
        if trains and (wanted := trainer.resources_per_node):
            containers = tuple(
                replace(each, resources=_merged(each.resources, wanted))
                if each.name == _NODE
                else each
                for each in template.spec.containers
            )
            template = replace(template, spec=replace(template.spec, containers=containers))
        for patch in self._patches(job.name):
            template = _patched(template, patch)
        return replace(job, template=replace(job.template, spec=replace(fields, template=template)))

    def _patches(self, name: str) -> Iterator[PodTemplate]:
        yield from (o for o in self.spec.pod_template_overrides if Named(name) in o.target_jobs)
        for patch in self.spec.runtime_patches:
            jobs = patch.training_runtime_spec.template.spec.replicated_jobs
            yield from (job.template.spec.template for job in jobs if job.name == name)

    @property
    def suspended(self) -> bool:
        return self.spec.suspend

    @property
    def ended(self) -> bool:
        return self.status.ended


def _merged(base: ResourceRequirements, over: ResourceRequirements) -> ResourceRequirements:
    return ResourceRequirements(base.requests | over.requests, base.limits | over.limits)


def _patched(base: PodTemplate, patch: PodTemplate) -> PodTemplate:
    meta, spec, more = base.metadata, base.spec, patch.spec
    return PodTemplate(
        replace(
            meta,
            labels=meta.labels | patch.metadata.labels,
            annotations=meta.annotations | patch.metadata.annotations,
        ),
        replace(
            spec,
            node_selector=spec.node_selector | more.node_selector,
            affinity=more.affinity or spec.affinity,
            tolerations=more.tolerations or spec.tolerations,
            scheduling_gates=spec.scheduling_gates + more.scheduling_gates,
            volumes=tuple({each.name: each for each in spec.volumes + more.volumes}.values()),
        ),
    )
