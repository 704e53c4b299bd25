"""Completes what was read, as creating it in a cluster would."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from msgspec.structs import force_setattr, replace

from moorage.objects.conversion import FieldError
from moorage.objects.errors import InputError
from moorage.objects.kinds import Namespace
from moorage.objects.meta import Object, ObjectMeta
from moorage.objects.node import HOSTNAME, Node
from moorage.objects.pod import Pod
from moorage.objects.storage import PersistentVolumeClaim
from moorage.offline.dump import Dump
from moorage.offline.reading.admission import Admission
from moorage.offline.reading.budgets import fill_in_budgets
from moorage.offline.reading.claims import (
    bind_volume_claims,
    create_device_claims,
    create_volume_claims,
)
from moorage.offline.reading.defaults import default_object
from moorage.offline.reading.kinds import Gap, Workload
from moorage.offline.reading.reader import Reader
from moorage.offline.reading.workloads import Controllers, why_no_pods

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
        controllers = Controllers(self._dump)
        applied_to = self._applied_to
        acting = [
            (source, each)
            for source, each in workloads
            if not (controllers.is_managed(each) or each.metadata.deletion_timestamp)
            and (applied_to is not None or not controllers.has_pods(each))
        ]
        controllers.check_size(acting)
        for source, workload in acting:
            stored = workload.metadata.resource_version and applied_to is None
            if not stored and (why := why_no_pods(workload)):
                self._dump.gaps.append(Gap(f"{source}: {workload.KIND} {workload.key} {why}"))
            try:
                if applied_to is not None and controllers.has_pods(workload):
                    old = applied_to.of(type(workload)).get(workload.key)
                    workload = controllers.update(workload, old)
                for created in controllers.missing(workload):
                    self._complete(created)
                    self._dump.put(created)
            except FieldError as error:
                problem = f"{workload.KIND} {workload.key}: {error}"
                if not stored:
                    raise InputError(f"{source}: {problem}") from None
                # The cluster holds this workload, and its controller cannot create pods either.
                self._dump.warnings.append(f"not expanded: {problem}")

    def _complete(self, obj: Object) -> None:
        """Changes the object in place, which is safe while nothing else has seen it."""
        meta = obj.metadata
        new = not meta.uid
        # A pod copied from a dump and renamed still has the UID of the original.
        if new or (type(obj) is Pod and self._pod_with_uid.get(meta.uid, obj) is not obj):
            force_setattr(meta, "uid", self._dump.new_uid())
        if meta.creation_timestamp is None:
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
