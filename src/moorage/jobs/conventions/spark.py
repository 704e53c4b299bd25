"""The Spark operator's SparkApplication. Its driver starts once there is room for its executors."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace as replace_fields
from functools import partial

from msgspec import field
from msgspec.structs import replace

from moorage.jobs.convention import Lookup
from moorage.jobs.conventions.volcano import named_queue
from moorage.jobs.model import Disruption, JobError, JobSpec, job_spec
from moorage.jobs.terms import Terms
from moorage.jobs.workload import PodTemplate, Replica, Replicas, Workload
from moorage.objects.affinity import Affinity, Toleration
from moorage.objects.container import Container, ResourceRequirements
from moorage.objects.errors import printable
from moorage.objects.meta import Int32, ObjectMeta, Part
from moorage.objects.pod import Pod
from moorage.objects.quantity import Quantity

_SIZE = re.compile(r"([0-9]{1,15})(?:([kmgtp])i?)?(b?)")
_FACTOR = re.compile(r"[0-9]{0,3}\.?[0-9]{1,9}")
_LEAST_OVERHEAD_MIB = 384


class Gpu(Part, frozen=True):
    name: str = ""
    quantity: Int32 = 0


class SparkPod(Part, frozen=True):
    instances: Int32 | None = None
    cores: Int32 | float | None = None
    core_request: str = ""
    memory: str = ""
    memory_overhead: str = ""
    gpu: Gpu | None = None
    template: PodTemplate = PodTemplate()
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    sidecars: tuple[Container, ...] = ()
    scheduler_name: str = ""
    priority_class_name: str = ""


class SparkConf(Part, frozen=True):
    """Only the keys that size pods. Others often hold secrets."""

    instances: str = field(default="", name="spark.executor.instances")
    driver_cores: str = field(default="", name="spark.driver.cores")
    driver_memory: str = field(default="", name="spark.driver.memory")
    driver_overhead: str = field(default="", name="spark.driver.memoryOverhead")
    executor_cores: str = field(default="", name="spark.executor.cores")
    executor_memory: str = field(default="", name="spark.executor.memory")
    executor_overhead: str = field(default="", name="spark.executor.memoryOverhead")
    pyspark_memory: str = field(default="", name="spark.executor.pyspark.memory")
    off_heap: str = field(default="", name="spark.memory.offHeap.enabled")
    off_heap_size: str = field(default="", name="spark.memory.offHeap.size")
    dynamic: str = field(default="", name="spark.dynamicAllocation.enabled")


class DynamicAllocation(Part, frozen=True):
    enabled: bool = False
    initial_executors: Int32 = 0
    min_executors: Int32 = 0


class BatchOptions(Part, frozen=True):
    queue: str = ""
    priority_class_name: str = ""
    resources: dict[str, Quantity] | None = None


class SparkSpec(Part, frozen=True):
    type: str = ""
    driver: SparkPod = SparkPod()
    executor: SparkPod = SparkPod()
    spark_conf: SparkConf = SparkConf()
    dynamic_allocation: DynamicAllocation = DynamicAllocation()
    memory_overhead_factor: str = ""
    node_selector: dict[str, str] = {}
    batch_scheduler: str = ""
    batch_scheduler_options: BatchOptions = BatchOptions()
    suspend: bool = False


class ApplicationState(Part, frozen=True):
    state: str = ""


class SparkStatus(Part, frozen=True):
    application_state: ApplicationState = ApplicationState()


class SparkApplication(Workload, frozen=True):
    API_VERSION = "sparkoperator.k8s.io/v1beta2"
    KIND = "SparkApplication"
    PLURAL = "sparkapplications"
    NAME_LABEL = "sparkoperator.k8s.io/app-name"
    ROLE_LABELS = ("spark-role",)
    DISRUPTION = Disruption.SINGLE

    spec: SparkSpec = SparkSpec()
    status: SparkStatus = SparkStatus()

    def replica_sets(self, part: str = "0", pods: Sequence[Pod] = ()) -> Iterator[Replicas]:
        fields, dynamic = self.spec, self.spec.dynamic_allocation
        count, written = fields.executor.instances, fields.spark_conf.instances
        if count is None and written.isdecimal():
            count = int(written[:9])
        if dynamic.enabled or fields.spark_conf.dynamic == "true":
            count = max(count or 0, dynamic.initial_executors, dynamic.min_executors)
            needed = min(count, max(dynamic.min_executors, 1))
        else:
            needed = count = 2 if count is None else count
        driver, executor = self._template("driver"), self._template("executor")
        yield Replicas("driver", "spec.driver", driver, 1, partial(self._nth, "driver"), leads=True)
        yield Replicas(
            "executor",
            "spec.executor",
            executor,
            count,
            partial(self._nth, "executor"),
            minimum=0,
            after=("driver",),
            needs_room=needed,
        )

    def _nth(self, role: str, index: int) -> Replica:
        labels = {self.NAME_LABEL: self.name, "spark-app-selector": self.name, "spark-role": role}
        return Replica(f"{self.name}-{role if role == 'driver' else f'exec-{index + 1}'}", labels)

    def _template(self, role: str) -> PodTemplate:
        """The pod as spark-submit and the operator's webhook would make it."""
        fields = self.spec
        own: SparkPod = getattr(fields, role)
        cores = own.core_request or own.cores or getattr(fields.spark_conf, f"{role}_cores") or 1
        requests: dict[str, Quantity] = {"cpu": cores, "memory": f"{self._memory_mib(role)}Mi"}
        limits: dict[str, Quantity] = {"memory": requests["memory"]}
        if own.gpu and own.gpu.name:
            limits[own.gpu.name] = own.gpu.quantity
        meta, spec = own.template.metadata, own.template.spec
        main, *others = spec.containers or (Container(f"spark-kubernetes-{role}"),)
        resources = ResourceRequirements(
            main.resources.requests | requests, main.resources.limits | limits
        )
        spec = replace(
            spec,
            containers=(replace(main, resources=resources), *others, *own.sidecars),
            node_selector=spec.node_selector | fields.node_selector | own.node_selector,
            affinity=own.affinity or spec.affinity,
            tolerations=spec.tolerations + own.tolerations,
            scheduler_name=fields.batch_scheduler or own.scheduler_name or spec.scheduler_name,
            priority_class_name=own.priority_class_name or spec.priority_class_name,
        )
        labels, annotations = (
            self.labels | meta.labels | own.labels,
            meta.annotations | own.annotations,
        )
        return PodTemplate(ObjectMeta(labels=labels, annotations=annotations), spec)

    def _memory_mib(self, role: str) -> int:
        fields, conf = self.spec, self.spec.spark_conf
        own: SparkPod = getattr(fields, role)
        heap = _mib(own.memory or getattr(conf, f"{role}_memory") or "1g", f"spec.{role}.memory")
        factor = fields.memory_overhead_factor or (
            "0.4" if fields.type in ("Python", "R") else "0.1"
        )
        if not _FACTOR.fullmatch(factor):
            raise JobError(
                f"has a spec.memoryOverheadFactor of {printable(factor)}; write it like 0.1"
            )
        overhead = max(int(heap * float(factor)), _LEAST_OVERHEAD_MIB)
        if written := own.memory_overhead or getattr(conf, f"{role}_overhead"):
            overhead = _mib(written, f"spec.{role}.memoryOverhead")
        if role == "executor" and conf.pyspark_memory and fields.type == "Python":
            overhead += _mib(conf.pyspark_memory, "spark.executor.pyspark.memory")
        if role == "executor" and conf.off_heap == "true" and conf.off_heap_size:
            overhead += _mib(conf.off_heap_size, "spark.memory.offHeap.size", bare="")
        return heap + overhead

    @property
    def terms(self) -> Terms:
        options = self.spec.batch_scheduler_options
        return Terms(named_queue(options.queue), options.priority_class_name)

    def refined(self, spec: JobSpec, pods: Sequence[Pod], objects: Lookup) -> JobSpec:
        written = self.spec.batch_scheduler_options.resources
        return replace_fields(spec, total=job_spec(1, total=written).total) if written else spec

    @property
    def suspended(self) -> bool:
        return self.spec.suspend

    @property
    def ended(self) -> bool:
        return self.status.application_state.state in ("COMPLETED", "FAILED")


def _mib(text: str, name: str, bare: str = "m") -> int:
    """A size as Java writes it, in powers of 1,024. `bare` is the unit of a plain number."""
    if not (found := _SIZE.fullmatch(text.strip().lower())):
        raise JobError(f"has a {name} of {printable(text)}; write it like 512m or 4g")
    unit = found[2] or ("" if found[3] else bare)
    return int(found[1]) << 10 * " kmgtp".index(unit or " ") >> 20
