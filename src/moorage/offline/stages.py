"""Creates, during a plan, the pods that a controller makes only once others run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from moorage.jobs.model import NOT_MADE
from moorage.objects.pod import Pod


@dataclass
class _Stage:
    awaited: set[str]
    pods: list[Pod] = field(default_factory=list)


class Stages:
    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Sequence[str], _Stage]] = {}
        self._awaiting: dict[str, list[_Stage]] = {}

    def __bool__(self) -> bool:
        return bool(self._awaiting)

    def add(self, pod: Pod, awaited: Sequence[str]) -> None:
        """Pods of one stage share one sequence, which may be long."""
        if id(awaited) not in self._by_id:
            self._by_id[id(awaited)] = awaited, (stage := _Stage(set(awaited)))
            for key in stage.awaited:
                self._awaiting.setdefault(key, []).append(stage)
        self._by_id[id(awaited)][1].pods.append(pod)

    @property
    def awaited(self) -> list[str]:
        return list(self._awaiting)

    def placed(self, key: str) -> Iterator[Pod]:
        """The pods that can now be made."""
        for stage in self._awaiting.pop(key, ()):
            stage.awaited.remove(key)
            for pod in () if stage.awaited else stage.pods:
                said = {name: text for name, text in pod.annotations.items() if name != NOT_MADE}
                yield replace(pod, metadata=replace(pod.metadata, annotations=said))
