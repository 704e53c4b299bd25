"""A JobSet: copies of several Jobs, some of which may be made only once others run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from moorage.jobs.convention import Lookup
from moorage.jobs.conventions._exclusive import exclusive
from moorage.jobs.model import JobError, JobSpec
from moorage.jobs.workload import (
    ALL,
    KAI_MINIMUM,
    MINIMUM_KEYS,
    Conditions,
    PodTemplate,
    Replica,
    Replicas,
    Workload,
    written_minimum,
)
from moorage.objects.meta import Int32, Object, ObjectMeta, Part
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import Named

_PREFIX = "jobset.sigs.k8s.io/"
_INDEX = "batch.kubernetes.io/job-completion-index"
_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
_BY_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"
KEYS = _EXCLUSIVE, _BY_SELECTOR


class JobTemplateSpec(Part, frozen=True):
    parallelism: Int32 = 1
    completions: Int32 | None = None
    template: PodTemplate = PodTemplate()


class JobTemplate(Part, frozen=True):
    metadata: ObjectMeta = ObjectMeta()
    spec: JobTemplateSpec = JobTemplateSpec()


class ReplicatedJob(Part, frozen=True):
    name: str = ""
    replicas: Int32 = 1
    template: JobTemplate = JobTemplate()
    depends_on: tuple[Named, ...] = ()


class StartupPolicy(Part, frozen=True):
    startup_policy_order: str = ""


class JobSetSpec(Part, frozen=True):
    replicated_jobs: tuple[ReplicatedJob, ...] = ()
    startup_policy: StartupPolicy = StartupPolicy()
    suspend: bool = False


class ReplicatedJobStatus(Named, frozen=True):
    succeeded: Int32 = 0


class JobSetStatus(Conditions, frozen=True):
    replicated_jobs_status: tuple[ReplicatedJobStatus, ...] = ()


class JobSet(Workload, frozen=True):
    API_VERSION = "jobset.x-k8s.io/v1alpha2"
    KIND = "JobSet"
    PLURAL = "jobsets"
    NAME_LABEL = f"{_PREFIX}jobset-name"
    ROLE_LABELS = (f"{_PREFIX}replicatedjob-name",)

    MINIMUM_KEYS = tuple(key for key in MINIMUM_KEYS if key != KAI_MINIMUM)

    spec: JobSetSpec = JobSetSpec()
    status: JobSetStatus = JobSetStatus()

    @classmethod
    def role_of(cls, pod: Pod) -> str:
        role, said = super().role_of(pod), pod.annotations
        follows = _EXCLUSIVE in said and _BY_SELECTOR not in said
        index = pod.labels.get(_INDEX) or said.get(_INDEX, "0")
        return f"{role} followers" if follows and index != "0" else role

    def replica_sets(self, part: str = "0", pods: Sequence[Pod] = ()) -> Iterator[Replicas]:
        if not self.spec.replicated_jobs:
            raise JobError("has no spec.replicatedJobs")
        in_order, before = self.spec.startup_policy.startup_policy_order == "InOrder", ""
        done = {each.name: each.succeeded for each in self.status.replicated_jobs_status}
        present = {pod.labels.get(self.ROLE_LABELS[0]) for pod in pods}
        for number, job in enumerate(self.spec.replicated_jobs):
            if job.name not in present and done.get(job.name, 0) >= max(job.replicas, 1):
                continue  # its pods have been deleted, and nothing makes them again
            fields, said = job.template.spec, self.annotations | job.template.metadata.annotations
            size = min(fields.parallelism, fields.completions or fields.parallelism)
            after = (
                (before,) if in_order and before else tuple(sorted(d.name for d in job.depends_on))
            )
            least = written_minimum([Object(job.template.metadata)], [KAI_MINIMUM])
            path = f"spec.replicatedJobs[{number}].template.spec.template"
            # With a domain to itself, a Job's other pods are refused until its first has a node.
            first = min(size, 1) if _EXCLUSIVE in said and _BY_SELECTOR not in said else size
            yield Replicas(
                job.name,
                path,
                fields.template,
                job.replicas * first,
                partial(self._nth, job, range(first)),
                None if least in (None, ALL) else job.replicas * min(least or 0, first),
                after=after,
                unit=first,
                unit_annotations=job.template.metadata.annotations,
            )
            if size > first:
                nth, count = partial(self._nth, job, range(1, size)), job.replicas * (size - 1)
                role = f"{job.name} followers"
                yield Replicas(
                    role,
                    path,
                    fields.template,
                    count,
                    nth,
                    after=(job.name,),
                    needs_room=0 if after else count,
                )
            before = job.name if job.replicas and size else before

    def _nth(self, job: ReplicatedJob, indexes: range, number: int) -> Replica:
        copy, index = number // len(indexes), indexes[number % len(indexes)]
        name = f"{self.name}-{job.name}-{copy}"
        labels = {
            self.NAME_LABEL: self.name,
            self.ROLE_LABELS[0]: job.name,
            f"{_PREFIX}job-index": str(copy),
            f"{_PREFIX}job-key": name,
            "batch.kubernetes.io/job-name": name,
            _INDEX: str(index),
        }
        said = self.annotations | job.template.metadata.annotations
        copied, spec = {key: said[key] for key in KEYS if key in said}, None
        if _EXCLUSIVE in said:
            spec = job.template.spec.template.spec
            spec = exclusive(spec, said[_EXCLUSIVE], f"{_PREFIX}job-key", name)
        return Replica(f"{name}-{index}", labels, copied, spec)

    def refined(self, spec: JobSpec, pods: Sequence[Pod], objects: Lookup) -> JobSpec:
        """On the JobSet itself, KAI's minimum counts replicated jobs rather than pods."""
        jobs = written_minimum([self], [KAI_MINIMUM])
        if jobs is None or not 0 <= jobs < len(spec.root.groups):
            return spec
        return replace(spec, root=replace(spec.root, min_members=1, min_groups=jobs))

    @property
    def suspended(self) -> bool:
        return self.spec.suspend

    @property
    def ended(self) -> bool:
        return self.status.ended
