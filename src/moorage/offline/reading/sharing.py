"""Makes pods share the parts that are equal.

Most pods of a cluster are copies of a few templates. Sharing halves the memory that a dump takes,
and lets checks and defaults run once for each template rather than once for each pod.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import force_setattr, replace

from moorage.objects.defaults import default_pod_spec
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodSpec, PodStatus
from moorage.offline.reading.checks import check_pod_spec, check_pod_status

T = TypeVar("T")

_MAX_REMEMBERED = 20_000
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_encode = msgspec.json.Encoder().encode


class _Copies(Generic[T]):
    def __init__(self, prepare: Callable[[T], T] = lambda value: value) -> None:
        self._prepare = prepare
        self._known: dict[bytes, T] = {}

    def get(self, value: T) -> T:
        key = _encode(value)
        known = self._known.get(key)
        if known is None:
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            known = self._known[key] = self._prepare(value)
        return known


def _prepare_spec(spec: PodSpec) -> PodSpec:
    check_pod_spec(spec, "spec")
    return default_pod_spec(spec)


def _prepare_statuses(statuses: Any) -> Any:
    check_pod_status(PodStatus(container_statuses=statuses))
    return statuses


class PodParts:
    def __init__(self) -> None:
        self._spec = _Copies(_prepare_spec).get
        self._statuses = _Copies(_prepare_statuses).get
        self._map = _Copies[dict[str, str]]().get
        self._owners = _Copies[Any]().get
        self._conditions = _Copies[Any]().get

    def share(self, pod: Pod) -> None:
        """Check, default and share in place the parts of a pod that nobody else has seen yet."""
        meta, spec, status = pod.metadata, pod.spec, pod.status
        if spec.node_name or spec.volumes:  # these two differ between copies
            common = self._spec(replace(spec, node_name="", volumes=()))
            force_setattr(
                pod, "spec", replace(common, node_name=spec.node_name, volumes=spec.volumes)
            )
        else:
            force_setattr(pod, "spec", self._spec(spec))
        if meta.labels:
            force_setattr(meta, "labels", self._map(meta.labels))
        if meta.annotations:
            meta.annotations.pop(_LAST_APPLIED, None)
            force_setattr(meta, "annotations", self._map(meta.annotations))
        if meta.owner_references:
            force_setattr(meta, "owner_references", self._owners(meta.owner_references))
        if status.conditions:
            force_setattr(status, "conditions", self._conditions(status.conditions))
        if status.container_statuses:
            force_setattr(status, "container_statuses", self._statuses(status.container_statuses))
        if status.init_container_statuses:
            shared = self._statuses(status.init_container_statuses)
            force_setattr(status, "init_container_statuses", shared)
