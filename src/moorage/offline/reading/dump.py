"""A cluster's objects at one moment."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from moorage.jobs.convention import Listed, Lookup
from moorage.objects.meta import Object
from moorage.objects.pod import Pod
from moorage.offline.reading.kinds import Gap

K = TypeVar("K", bound=Object)


@dataclass
class Dump:
    time: float = 0.0
    """The newest timestamp among the objects, in Unix seconds."""
    warnings: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    made_after: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By key, the pods that a controller makes only once these others run."""
    _objects: dict[type[Object], dict[str, Any]] = field(default_factory=dict)
    _uids_made: int = 0

    @property
    def kinds(self) -> list[type[Object]]:
        return [kind for kind, objects in self._objects.items() if objects]

    @property
    def remarks(self) -> list[str]:
        """All that a person should be warned of, the gaps first."""
        return list(dict.fromkeys([*(gap.note for gap in self.gaps), *self.warnings]))

    def of(self, kind: type[K]) -> dict[str, K]:
        """The objects of one kind by key, in the order in which they were read."""
        objects = self._objects.get(kind)
        if objects is None:
            objects = self._objects[kind] = {}
        return objects

    @property
    def lookup(self) -> Lookup:
        return Listed(self._objects)

    def pending_pods(self) -> list[Pod]:
        return [
            pod
            for pod in self.of(Pod).values()
            if not (pod.spec.node_name or pod.finished or pod.terminating)
        ]

    def put(self, obj: Object) -> None:
        self.of(type(obj))[obj.key] = obj

    def new_uid(self) -> str:
        """Counted rather than random, so that the same input gives the same plan."""
        self._uids_made += 1
        return f"6d6f6f72-0000-4000-8000-{self._uids_made:012x}"

    def copy(self) -> "Dump":
        objects = {kind: dict(each) for kind, each in self._objects.items()}
        warnings, gaps, after = list(self.warnings), list(self.gaps), dict(self.made_after)
        return Dump(self.time, warnings, gaps, after, objects, self._uids_made)
