"""Which pods' terms were read from which objects, so that they follow a change to one."""

from collections.abc import Iterable
from typing import Any

from moorage.cluster.state import Cluster
from moorage.jobs.conventions import may_have_terms, terms_of
from moorage.jobs.terms import NO_TERMS, Terms
from moorage.objects.meta import Object
from moorage.objects.pod import Pod

_Key = tuple[type[Any], str, str]


class TermsReader:
    """It is the `Lookup` for each reading, and so sees what was asked for, present or not."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._asked: list[_Key] = []
        self._readers: dict[_Key, dict[str, None]] = {}
        self._read: dict[str, list[_Key]] = {}

    def get(self, kind: type[Any], name: str, namespace: str = "") -> Any:
        self._asked.append((kind, name, namespace))
        return self._cluster.get(kind, name, namespace)

    def all(self, kind: type[Any]) -> Iterable[Any]:
        return self._cluster.all(kind)

    def read(self, pod: Pod) -> Terms:
        """Follow it with `forget`, once the pod has gone."""
        if not may_have_terms(pod):
            return NO_TERMS
        uid, self._asked = pod.metadata.uid, []
        if uid in self._read:
            self.forget(uid)
        terms = terms_of(pod, self)
        if self._asked:
            self._read[uid] = self._asked
            for key in self._asked:
                self._readers.setdefault(key, {})[uid] = None
        return terms

    def forget(self, uid: str) -> None:
        for key in set(self._read.pop(uid, ())):
            del self._readers[key][uid]
            if not self._readers[key]:
                del self._readers[key]

    def readers(self, obj: Object) -> list[str]:
        """Their UIDs."""
        return list(self._readers.get((type(obj), obj.name, obj.namespace), ()))
