"""Completes what was read, as creating it in a cluster would."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from msgspec.structs import force_setattr, replace

from moorage.jobs.conventions import BY_KIND, WORKLOAD_KINDS
from moorage.jobs.model import NOT_MADE, JobError
from moorage.jobs.workload import Workload
from moorage.objects.conversion import FieldError
from moorage.objects.defaults import default_object
from moorage.objects.errors import InputError
from moorage.objects.kinds import Namespace, PriorityClass
from moorage.objects.meta import Object, ObjectMeta
from moorage.objects.node import HOSTNAME, Node
from moorage.objects.pod import Pod
from moorage.objects.storage import PersistentVolumeClaim
from moorage.offline.reading.admission import Admission
from moorage.offline.reading.budgets import fill_in_budgets
from moorage.offline.reading.claims import (
    bind_volume_claims,
    create_device_claims,
    create_volume_claims,
)
from moorage.offline.reading.dump import Dump
from moorage.offline.reading.kinds import BatchJob, Controller, Gap, ResourceQuota
from moorage.offline.reading.quotas import Quotas
from moorage.offline.reading.reader import Reader
from moorage.offline.reading.workloads import Controllers, is_outer

_TIME_WITHOUT_TIMESTAMPS = datetime(2025, 1, 1, tzinfo=UTC).timestamp()
_LATEST_TIME = datetime(9000, 1, 1, tzinfo=UTC).timestamp()


def create_all(
    reader: Reader, *, applied_to: Dump | None = None, whole_cluster: bool = True
) -> Dump:
    """Give identities to what lacks them, admit pods and expand workloads.

    A workload that has pods is left alone, unless it is being `applied_to` a cluster: then it is
    scaled and rolled out.
    Unless the input is a `whole_cluster`, it may refer to nodes and classes that it does not hold.
    """
    dump = reader.dump
    read = [(source, obj) for source, obj in reader.read if dump.of(type(obj))[obj.key] is obj]
    dump.warnings += reader.ignored_warning()
    if len(read) < len(reader.read):
        repeated = [obj for _, obj in reader.read if dump.of(type(obj))[obj.key] is not obj]
        names = {f"{obj.KIND} {obj.key}": None for obj in repeated}
        dump.warnings += _about(names, "given more than once; the last is used")
    dump.time = max(dump.time, _newest(obj for _, obj in read)) or _TIME_WITHOUT_TIMESTAMPS
    creator = _Creator(dump, applied_to, Admission(dump, whole_cluster))
    for source, obj in read:
        creator.create(source, obj)
    creator.expand([(source, obj) for source, obj in read if isinstance(obj, Workload)])
    creator.hold_back()
    for name in sorted({pod.metadata.namespace for pod in dump.of(Pod).values()}):
        if name not in dump.of(Namespace):
            dump.put(default_object(Namespace(ObjectMeta(name, uid=dump.new_uid()))))
    bind_volume_claims(dump, creator.new_claims)
    fill_in_budgets(dump)
    dump.warnings = list(dict.fromkeys([*dump.warnings, *(_doubts(dump) if whole_cluster else ())]))
    return dump


class _Creator:
    def __init__(self, dump: Dump, applied_to: Dump | None, admission: Admission) -> None:
        self._dump = dump
        self.new_claims: list[PersistentVolumeClaim] = []
        self._new_pods: list[Pod] = []
        self._applied_to = applied_to
        self._admission = admission
        self._now = datetime.fromtimestamp(dump.time, UTC)
        self._pod_with_uid: dict[str, Pod] = {}
        for pod in dump.of(Pod).values():
            self._pod_with_uid.setdefault(pod.metadata.uid, pod)

    def create(self, source: str, obj: Object) -> None:
        try:
            self._complete(obj)
        except FieldError as error:
            raise InputError(f"{source}: {obj.KIND} {obj.key}: {error}") from None

    def expand(self, workloads: list[tuple[str, Workload]]) -> None:
        if not workloads:
            return
        workloads = self._with_inner(workloads)
        controllers = Controllers(self._dump)
        applied_to = self._applied_to
        acting = [
            (source, each)
            for source, each in workloads
            if not (controllers.is_managed(each) or each.metadata.deletion_timestamp)
            and (applied_to is not None or not controllers.has_pods(each))
        ]
        controllers.check_size(acting)
        for source, given in acting:
            with self._making(source, workload := given):
                if applied_to is not None and controllers.has_pods(workload):
                    old = applied_to.of(type(workload)).get(workload.key)
                    workload = controllers.update(workload, old)
                # A job that its controller has held back keeps its place in the line.
                is_job = isinstance(workload, BatchJob) or not isinstance(workload, Controller)
                since = workload.metadata.creation_timestamp if is_job and not applied_to else None
                for created in controllers.missing(workload):
                    self._complete(created)
                    if since is not None:
                        force_setattr(created.metadata, "creation_timestamp", since)
                    self._dump.put(created)

    def _with_inner(self, workloads: list[tuple[str, Workload]]) -> list[tuple[str, Workload]]:
        """In place of each that makes another workload, that one, unless the input has it."""
        dump, found = self._dump, []
        made = {
            (each.namespace, ref.kind, ref.name): each
            for kind in WORKLOAD_KINDS
            for each in dump.of(kind).values()
            if (ref := each.controller)
        }
        for source, each in workloads:
            old = made.get((each.namespace, each.KIND, each.name))
            if not is_outer(type(each)):
                found.append((source, each))
            elif old is None or self._applied_to is not None:
                with self._making(source, each):
                    gone = each.ended or each.suspended or each.metadata.deletion_timestamp
                    if inner := None if gone else each.inner(dump.lookup):
                        force_setattr(inner.metadata, "name", (old or inner).name)
                        self._complete(inner)
                        dump.put(inner)
                        found.append((source, inner))
        return found

    @contextmanager
    def _making(self, source: str, workload: Workload) -> Iterator[None]:
        """Reports why a workload makes no pods."""
        stored = workload.metadata.resource_version and self._applied_to is None
        who, gaps = f"{workload.KIND} {workload.key}", self._dump.gaps
        if workload.suspended and not (stored or workload.ended):
            why = "is suspended, so its pods are not planned; set `suspend: false` to plan them"
            gaps.append(Gap(f"{source}: {who} {why}"))
        try:
            yield
        except JobError as error:
            gaps.append(Gap(f"{source}: {who} {error}, so its pods are not planned"))
        except FieldError as error:
            if not stored:
                raise InputError(f"{source}: {who}: {error}") from None
            # The cluster holds this workload, and its controller cannot create pods either.
            self._dump.warnings.append(f"not expanded: {who}: {error}")

    def hold_back(self) -> None:
        """Mark the new pods that would not exist yet, or at all."""
        dump, after = self._dump, self._dump.made_after
        if not (after or dump.of(ResourceQuota)):
            return
        new = {pod.key: pod for pod in self._new_pods if dump.of(Pod).get(pod.key) is pod}
        others = (pod for key, pod in dump.of(Pod).items() if key not in new)
        quotas = Quotas(dump.of(ResourceQuota).values(), others if dump.of(ResourceQuota) else ())
        for key in sorted(new, key=after.__contains__):
            if why := quotas.refusal(pod := new[key]):
                after.pop(key, None)
                why = f"it would not be created: {why}"
            elif earlier := after.get(key):
                more = f" and {len(earlier) - 1:,} more run" if earlier[1:] else " runs"
                why = f"it is not created until {earlier[0]}{more}"
            if why:
                force_setattr(pod.metadata, "annotations", pod.annotations | {NOT_MADE: why})

    def _complete(self, obj: Object) -> None:
        """Changes the object in place, which is safe while nothing else has seen it."""
        meta = obj.metadata
        new = not meta.uid
        # A pod copied from a dump and renamed still has the UID of the original.
        if new or (type(obj) is Pod and self._pod_with_uid.get(meta.uid, obj) is not obj):
            force_setattr(meta, "uid", self._dump.new_uid())
        if meta.creation_timestamp is None:
            if new and type(obj) is Pod and not obj.spec.node_name:
                self._new_pods.append(obj)
            force_setattr(meta, "creation_timestamp", self._now)
        if type(obj) is Pod and (new or obj.spec.priority is None):
            spec = self._admission.admit(obj.spec, meta.namespace, meta.labels, new)
            force_setattr(obj, "spec", spec)
        if new and type(obj) is PersistentVolumeClaim:
            self.new_claims.append(obj)
        elif new and type(obj) is Pod and not obj.spec.node_name:
            if obj.spec.volumes:
                self.new_claims += create_volume_claims(self._dump, obj)
            if obj.spec.resource_claims:
                statuses = create_device_claims(self._dump, obj)
                force_setattr(obj, "status", replace(obj.status, resource_claim_statuses=statuses))


def _newest(objects: Iterable[Object]) -> float:
    newest = 0.0
    for obj in objects:
        newest = max(newest, obj.created)
        if type(obj) is Pod and obj.status.start_time:
            newest = max(newest, obj.status.start_time.timestamp())
    return min(newest, _LATEST_TIME)


def _doubts(dump: Dump) -> Iterator[str]:
    """What is valid, and yet probably not what the author of the input meant."""
    nodes, pods = dump.of(Node), dump.of(Pod).values()
    if not nodes:
        yield "the input has no nodes; add the output of `kubectl get nodes -o yaml`"
        return
    slotless = [name for name, node in nodes.items() if "pods" not in node.status.allocatable]
    yield from _about(slotless, "status.allocatable has no `pods`, so no pod fits there")
    unnamed = [name for name, node in nodes.items() if HOSTNAME not in node.labels]
    if unnamed and any(pod.spec.affinity or pod.spec.topology_spread_constraints for pod in pods):
        yield from _about(unnamed, f"no label {HOSTNAME}, which rules about hosts rely on")
    groups = ((kind, group) for kind in BY_KIND for group in dump.of(kind).values())
    classes = {BY_KIND[kind].terms(group).priority_class for kind, group in groups} - {""}
    unknown = sorted(classes - dump.of(PriorityClass).keys())
    yield from _about(
        unknown, "no such PriorityClass in the input, so pods keep their own priority"
    )
    strays = [
        pod.key
        for pod in pods
        if pod.spec.node_name and pod.spec.node_name not in nodes and not pod.finished
    ]
    yield from _about(strays, "spec.nodeName names a node that is not in the input")


def _about(names: Iterable[str], remark: str) -> list[str]:
    listed = list(names)
    more = f" and {len(listed) - 3:,} more" if len(listed) > 3 else ""
    return [f"{', '.join(listed[:3])}{more}: {remark}"] if listed else []
