"""The node's pods as the API server has them. Neither NRI nor QRM carries a pod's spec."""

from collections import Counter
from collections.abc import Callable, Collection

from moorage.cpus.request import runtime_uid
from moorage.kube.client import Client
from moorage.kube.informer import Informer
from moorage.lifetime import Lifetime
from moorage.objects.pod import Pod

RESIDUE_PERIOD_SECONDS = 30.0
_RESIDUE_CHECKS = 10


class Pods:
    """Empty until `watch` is called."""

    def __init__(self) -> None:
        self.by_uid: dict[str, Pod] = {}
        """By the UID that the node knows."""
        self.on_change: list[Callable[[], object]] = []
        self._informer: Informer[Pod] | None = None

    def watch(self, lifetime: Lifetime, client: Client, node: str) -> None:
        informer = Informer(client, Pod, self.apply, self.delete, fields=f"spec.nodeName={node}")
        self._informer = informer.start(lifetime)

    @property
    def current(self) -> bool:
        informer = self._informer
        return informer is not None and informer.synced.is_set() and informer.error is None

    def apply(self, pod: Pod) -> None:
        self.by_uid[runtime_uid(pod)] = pod
        self._changed()

    def delete(self, pod: Pod) -> None:
        self.by_uid.pop(runtime_uid(pod), None)
        self._changed()

    def _changed(self) -> None:
        for notify in self.on_change:
            notify()


class Residue:
    """Finds pods that vanished without our being told."""

    def __init__(self) -> None:
        self._misses = Counter[str]()

    def check(self, holders: Collection[str], present: Collection[str]) -> set[str]:
        """The `holders` that have now been absent from ten checks in a row."""
        missing = (uid for uid in holders if uid not in present)
        self._misses = Counter({uid: self._misses[uid] + 1 for uid in missing})
        return {uid for uid, misses in self._misses.items() if misses >= _RESIDUE_CHECKS}
