"""Which pods' terms were read from which objects, so that they follow a change to one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from moorage.cluster.state import Cluster
from moorage.jobs.conventions import is_plain, terms_of
from moorage.jobs.terms import NO_TERMS, Terms
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod

_Key = tuple[type[Any], str, str]


@dataclass(eq=False, slots=True)
class _Reading:
    """The plain pods of one controller share one."""

    terms: Terms
    asked: set[_Key]
    controller: tuple[str, ...]
    uids: dict[str, None] = field(default_factory=dict)


class TermsReader:
    """It is the `Lookup` for each reading, and so sees what was asked for, present or not."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._asked: set[_Key] = set()
        self._readers: dict[_Key, dict[_Reading, None]] = {}
        self._of_pod: dict[str, _Reading] = {}
        self._shared: dict[tuple[str, ...], _Reading] = {}

    def get(self, kind: type[Any], name: str, namespace: str = "") -> Any:
        if kind is Node:
            return self._cluster.node(name)
        self._asked.add((kind, name, namespace))
        return self._cluster.get(kind, name, namespace)

    def all(self, kind: type[Any]) -> Iterable[Any]:
        return self._cluster.all(kind)

    def read(self, pod: Pod) -> Terms:
        """Follow it with `forget`, once the pod has gone."""
        meta = pod.metadata
        ref = pod.controller if meta.owner_references else None
        if meta.uid in self._of_pod:
            self.forget(meta.uid)
        controller: tuple[str, ...] = ()
        if is_plain(pod, ref):
            if ref is None:
                return NO_TERMS
            controller = ref.api_version, ref.kind, ref.name, meta.namespace
        reading = self._shared.get(controller) or self._read_afresh(pod, controller)
        self._of_pod[meta.uid], reading.uids[meta.uid] = reading, None
        return reading.terms

    def _read_afresh(self, pod: Pod, controller: tuple[str, ...]) -> _Reading:
        self._asked = set()
        reading = _Reading(terms := terms_of(pod, self), self._asked, controller)
        for key in self._asked:
            self._readers.setdefault(key, {})[reading] = None
        if controller and terms._replace(owner_unseen=False) == NO_TERMS:
            self._shared[controller] = reading
        return reading

    def forget(self, uid: str) -> None:
        if (reading := self._of_pod.pop(uid, None)) is None:
            return
        del reading.uids[uid]
        if not reading.uids:
            self._unshare(reading)
            for key in reading.asked:
                del self._readers[key][reading]
                if not self._readers[key]:
                    del self._readers[key]

    def _unshare(self, reading: _Reading) -> None:
        if self._shared.get(reading.controller) is reading:
            del self._shared[reading.controller]

    def outdated_by(self, obj: Object) -> list[str]:
        """The UIDs of the pods that must be read again, now that this has changed."""
        readings = self._readers.get((type(obj), obj.name, obj.namespace), ())
        for reading in readings:
            self._unshare(reading)
        return [uid for reading in readings for uid in reading.uids]
