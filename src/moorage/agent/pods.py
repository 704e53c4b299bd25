"""The node's pods as the API server has them. Neither NRI nor QRM carries a pod's spec."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from moorage.cpus.qos import Qos, QosLevel, read_qos
from moorage.cpus.request import PodRequest, Refusal, borrowed_amount, request_of, runtime_uid
from moorage.kube.client import Client
from moorage.kube.informer import Informer
from moorage.lifetime import Lifetime
from moorage.objects.pod import Pod

RESIDUE_PERIOD_SECONDS = 30.0
_RESIDUE_CHECKS = 10
_RESOURCES = ("cpu", "memory")


class KnownPod(NamedTuple):
    """A pod whose quantities have all been read, so that nothing later can trip over them."""

    pod: Pod
    request: PodRequest
    qos: Qos
    requested: Mapping[str, int]
    borrowed: Mapping[str, int]
    """Both are millicores of `cpu` and bytes of `memory`."""

    @property
    def reclaimed(self) -> bool:
        return self.qos.level is QosLevel.RECLAIMED


class Pods:
    """Empty until `watch` is called. Pods are kept by the UID that the node knows."""

    def __init__(self) -> None:
        self.by_uid: dict[str, Pod] = {}
        self.known: dict[str, KnownPod] = {}
        self.on_change: list[Callable[[], object]] = []
        self.on_error: Callable[[Pod, Exception], object] = lambda pod, error: None
        self._informer: Informer[Pod] | None = None

    def watch(self, lifetime: Lifetime, client: Client, node: str) -> None:
        informer = Informer(client, Pod, self.apply, self.delete, fields=f"spec.nodeName={node}")
        self._informer = informer.start(lifetime)

    async def listed(self) -> None:
        if self._informer:
            await self._informer.synced.wait()

    @property
    def awaited(self) -> bool:
        """Whether the first list has yet to come."""
        return self._informer is not None and not self._informer.synced.is_set()

    @property
    def current(self) -> bool:
        informer = self._informer
        return informer is not None and informer.synced.is_set() and informer.error is None

    def apply(self, pod: Pod) -> None:
        uid = runtime_uid(pod)
        self.by_uid[uid] = pod
        try:
            self.known[uid] = _read(pod)
        except Exception as error:
            self.known.pop(uid, None)
            self.on_error(pod, error)
        self._changed()

    def delete(self, pod: Pod) -> None:
        self.by_uid.pop(runtime_uid(pod), None)
        self.known.pop(runtime_uid(pod), None)
        self._changed()

    def _changed(self) -> None:
        for notify in self.on_change:
            notify()


def _read(pod: Pod) -> KnownPod:
    request = request_of(pod)
    try:
        qos = read_qos(request)
    except Refusal:  # reported when its first container is refused
        qos = Qos()
    requested = {name: pod.requests.get(name, 0) for name in _RESOURCES}
    borrowed = {name: borrowed_amount(name, pod.requests) for name in _RESOURCES}
    return KnownPod(pod, request, qos, requested, borrowed)


class Residue:
    """Finds pods that vanished without our being told."""

    def __init__(self) -> None:
        self._misses = Counter[str]()

    def check(self, holders: Collection[str], present: Collection[str]) -> set[str]:
        """The `holders` that have now been absent from ten checks in a row."""
        missing = (uid for uid in holders if uid not in present)
        self._misses = Counter({uid: self._misses[uid] + 1 for uid in missing})
        return {uid for uid, misses in self._misses.items() if misses >= _RESIDUE_CHECKS}
