"""Endpoints and objectives from Kubernetes."""

import asyncio
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moorage.kube.client import Client, connect
from moorage.kube.credentials import load_credentials
from moorage.kube.errors import ApiError
from moorage.kube.informer import Informer
from moorage.kube.lease import Election, Timing
from moorage.lifetime import Lifetime
from moorage.objects import inference
from moorage.objects.errors import InputError
from moorage.objects.meta import Object
from moorage.objects.pod import Pod
from moorage.objects.selectors import LabelSelector
from moorage.router.options import ClusterPool
from moorage.router.service import Service
from moorage.routing.catalog import Catalog
from moorage.routing.pool import Location

log = logging.getLogger("moorage.route")

_ACTIVE_PORTS = "llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports"
_POOL_KINDS: dict[str, type[Object]] = {
    kind.API_VERSION.partition("/")[0]: kind
    for kind in (inference.InferencePool, inference.OldInferencePool)
}
# Of each row, the first kind that the cluster serves is used.
_RULE_KINDS: tuple[tuple[type[Object], ...], ...] = (
    (inference.InferenceObjective, inference.OldInferenceObjective),
    (inference.InferenceModelRewrite, inference.OldInferenceModelRewrite),
    (inference.InferenceModel,),
)


async def follow_cluster(
    lifetime: Lifetime, service: Service, pool: ClusterPool, kubeconfig: Path | None
) -> Lifetime:
    """Keep the service's pool up to date. Stopping the returned lifetime gives up any lease."""
    if pool.group not in _POOL_KINDS:
        raise InputError(f"--pool-group must be {' or '.join(_POOL_KINDS)}")
    credentials = load_credentials(kubeconfig)
    discovery = _Discovery(await connect(lifetime, credentials), service, pool)
    lifetime.spawn("discovery", discovery.run(lifetime.child("watches")))
    term = lifetime.child("leadership")
    if pool.leader_election:
        name = f"moorage-route-{pool.name}".rstrip("-")
        election = Election(await connect(term, credentials), pool.namespace, name, Timing())
        service.leading = lambda: election.leading
        term.defer("lease", election.release)

        async def lead() -> None:
            await election.acquire(term)
            await election.hold()

        term.spawn("leader election", lead())
    return term


class _Discovery:
    def __init__(self, client: Client, service: Service, wanted: ClusterPool) -> None:
        self._client = client
        self._service = service
        self._wanted = wanted
        self._changed = asyncio.Event()
        self._pods = self._watch(Pod, labels=wanted.selector)
        self._pools: Informer[Any] | None = None
        self._rules: list[list[Informer[Any]]] = []
        self._note = ""
        if wanted.name:
            fields = f"metadata.name={wanted.name}"
            self._pools = self._watch(_POOL_KINDS[wanted.group], fields=fields)
            self._rules = [
                [self._watch(kind, optional=True) for kind in row] for row in _RULE_KINDS
            ]

    def _watch(self, kind: type[Object], **options: Any) -> Informer[Any]:
        def changed(_: Object) -> None:
            self._changed.set()

        namespace = self._wanted.namespace
        return Informer(self._client, kind, changed, changed, namespace=namespace, **options)

    async def run(self, lifetime: Lifetime) -> None:
        required = [self._pods, *filter(None, [self._pools])]
        rules = [each for row in self._rules for each in row]
        for informer in required + rules:
            informer.start(lifetime)
        # A role that may not read objectives is complained of, but holds nothing up.
        while not all(each.synced.is_set() for each in required) or not all(
            each.synced.is_set() or each.error for each in rules
        ):
            if isinstance(error := self._pods.error, ApiError) and error.code == 400:
                raise InputError(f"--endpoint-selector: {error}")
            await asyncio.sleep(0.02)
        while True:
            self._changed.clear()
            self._publish()
            await self._changed.wait()

    def _publish(self) -> None:
        selector: LabelSelector | None = LabelSelector()
        ports = self._wanted.ports
        if self._pools is not None:
            selector, ports = self._read_pool(next(iter(self._pools.objects.values()), None))
            served = [next((each for each in row if each.served), row[0]) for row in self._rules]
            rules = [rule for informer in served for rule in informer.objects.values()]
            mine = [rule for rule in rules if rule.spec.pool_ref.name == self._wanted.name]
            self._service.dispatcher.catalog = Catalog(mine)
        pods = [
            pod for pod in self._pods.objects.values() if selector and selector.matches(pod.labels)
        ]
        self._service.set_endpoints(each for pod in pods for each in _locate(pod, ports))
        self._service.synced = selector is not None

    def _read_pool(self, pool: Object | None) -> tuple[LabelSelector | None, tuple[int, ...]]:
        note = f"InferencePool {self._wanted.namespace}/{self._wanted.name} does not exist"
        found: tuple[LabelSelector | None, tuple[int, ...]] = None, ()
        if isinstance(pool, inference.InferencePool):
            found = pool.spec.selector, tuple(port.number for port in pool.spec.target_ports)
            h2c = pool.spec.app_protocol != "http"
            note = "the pool asks for h2c, but metrics and the proxy use HTTP/1.1" if h2c else ""
        elif isinstance(pool, inference.OldInferencePool):
            labels = pool.spec.selector
            found, note = (
                (LabelSelector(labels) if labels else None, (pool.spec.target_port_number,)),
                "",
            )
        if note and note != self._note:
            log.warning("%s", note)
        self._note = note
        return found


def _locate(pod: Pod, ports: tuple[int, ...]) -> Iterator[Location]:
    ready = pod.condition("Ready")
    if not (ready and ready.status == "True" and pod.status.pod_ip) or pod.terminating:
        return
    listed = next((pod.annotations[key] for key in _ACTIVE_PORTS if key in pod.annotations), None)
    active = None if listed is None else [each.strip() for each in listed.split(",")]
    for rank, port in enumerate(ports):
        if active is None or str(port) in active:
            name, host = f"{pod.name}-rank-{rank}", pod.status.pod_ip
            yield Location(name, host, port, pod.namespace, pod.labels, uid=pod.uid, rank=rank)
