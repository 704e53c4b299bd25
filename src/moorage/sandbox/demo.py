"""An endless workload for a sandbox: four teams share the cluster through queues.

Two research teams submit more training gangs than fit, so they borrow from and reclaim against
each other. Serving is guaranteed its GPUs, and analytics runs many small CPU pods. Each team is
busy for part of a cycle, so what one has borrowed is soon wanted back.
"""

import asyncio
import contextlib
import json
import random
from collections import Counter
from dataclasses import dataclass
from itertools import count

import yaml

from moorage.kube.client import Client, Manifest
from moorage.kube.errors import NotFound
from moorage.kube.informer import Informer
from moorage.lifetime import Lifetime
from moorage.objects.pod import Pod
from moorage.sandbox.manifests import Manifests, concurrently
from moorage.sandbox.nodes import GPU, RUN_SECONDS, STOP_SECONDS

NAMESPACE = "moorage"
_TICK_SECONDS = 1.0
_YUNIKORN = "yunikorn.apache.org"


@dataclass(frozen=True)
class _Team:
    """`name` is also that of its namespace and its queue."""

    name: str
    job: str
    sizes: tuple[int, ...]
    """How many pods a job may have."""
    gang: bool
    cpus: int
    gpus: int
    run_seconds: tuple[int, int]
    jobs_per_second: float
    """While it is busy, for each 64 GPUs of the cluster."""
    busy: tuple[int, int]
    """From which second of the cycle, and until which."""
    guaranteed_share: float
    max_share: float


_TEAMS = (
    _Team("vision", "train", (2, 4, 6), True, 16, 4, (45, 100), 0.4, (0, 50), 0.375, 0.75),
    _Team("speech", "finetune", (2, 3, 4), True, 8, 2, (30, 70), 0.3, (5, 80), 0.25, 0.75),
    _Team("serving", "model", (1, 2, 3), False, 4, 1, (25, 50), 0.4, (8, 45), 0.25, 0.5),
    _Team("analytics", "etl", (2, 5, 8), False, 2, 0, (5, 25), 0.6, (0, 100), 0.1, 0.25),
)
_MOST_WAITING_PODS = 8
_CYCLE_SECONDS = 120
_QUIET_RATE = 0.1
_USUAL_GPUS = 64
_LARGEST_SCALE = 8


def queues_yaml(cpus: int, gpus: int) -> str:
    """The queues for a cluster of this size."""

    def leaf(team: _Team) -> Manifest:
        resource, total = (GPU, gpus) if team.gpus else ("vcore", cpus)
        shares = {"guaranteed": team.guaranteed_share, "max": team.max_share}
        return {
            "name": team.name,
            "resources": {kind: {resource: int(share * total)} for kind, share in shares.items()},
            "properties": {"preemption.delay": "10s"},
        }

    partition = {
        "name": "default",
        "placementrules": [{"name": "tag", "value": "namespace", "create": True}],
        "queues": [{"name": "root", "submitacl": "*", "queues": [leaf(team) for team in _TEAMS]}],
    }
    return yaml.safe_dump({"partitions": [partition]}, sort_keys=False)


class Demo:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._manifests = Manifests(client)
        self._pods = Informer(client, Pod, labels="moorage.dev/demo")
        self._random = random.Random(0)
        self._jobs = 0
        self._scale = 1.0

    async def start(self, lifetime: Lifetime, *, cpus: int, gpus: int) -> None:
        for name in (NAMESPACE, *(team.name for team in _TEAMS)):
            namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
            await self._manifests.apply(namespace)
        await self._manifests.apply(
            {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": {"name": "yunikorn-configs", "namespace": NAMESPACE},
                "data": {"queues.yaml": queues_yaml(cpus, gpus)},
            }
        )
        self._scale = min(max(gpus / _USUAL_GPUS, 1), _LARGEST_SCALE)
        await concurrently(self._submit, _TEAMS)
        first, taken = _TEAMS[0], 0  # it starts out above its guarantee
        while taken < first.guaranteed_share * min(gpus, _USUAL_GPUS * _LARGEST_SCALE):
            taken += first.gpus * await self._submit(first)
        self._pods.start(lifetime)
        lifetime.spawn("demo workload", self._churn())

    async def _churn(self) -> None:
        for tick in count():
            await asyncio.sleep(_TICK_SECONDS)
            pods = list(self._pods.objects.values())
            await concurrently(self._remove, [pod for pod in pods if pod.finished])
            waiting = Counter(pod.namespace for pod in pods if not pod.spec.node_name)
            for team in _TEAMS:
                busy = team.busy[0] <= tick * _TICK_SECONDS % _CYCLE_SECONDS < team.busy[1]
                rate = team.jobs_per_second * self._scale * (1 if busy else _QUIET_RATE)
                for _ in range(int(rate * _TICK_SECONDS + self._random.random())):
                    if waiting[team.name] < _MOST_WAITING_PODS * self._scale:
                        waiting[team.name] += await self._submit(team)

    async def _remove(self, pod: Pod) -> None:
        with contextlib.suppress(NotFound):
            await self._client.delete(Pod, pod.name, pod.namespace)

    async def _submit(self, team: _Team) -> int:
        """Returns how many pods the job has."""
        self._jobs += 1
        job, size = f"{team.job}-{self._jobs}", self._random.choice(team.sizes)
        seconds = self._random.randint(*team.run_seconds)
        for index in range(size):
            await self._manifests.apply(_pod(team, job, index, size, seconds))
        return size


def _pod(team: _Team, job: str, index: int, size: int, run_seconds: int) -> Manifest:
    gpus = {GPU: str(team.gpus)} if team.gpus else {}
    requests = {"cpu": str(team.cpus), "memory": f"{4 * team.cpus}Gi", **gpus}
    annotations = {RUN_SECONDS: str(run_seconds), STOP_SECONDS: "2"}
    annotations[f"{_YUNIKORN}/user.info"] = json.dumps({"user": f"{team.name}-pipeline"})
    if team.gang:
        group = {"name": "workers", "minMember": size, "minResource": requests}
        annotations[f"{_YUNIKORN}/task-group-name"] = "workers"
        annotations[f"{_YUNIKORN}/task-groups"] = json.dumps([group])
    resources = {"requests": requests, "limits": gpus}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"{job}-{index}",
            "namespace": team.name,
            "labels": {f"{_YUNIKORN}/app-id": job, "moorage.dev/demo": "true"},
            "annotations": annotations,
        },
        "spec": {
            "schedulerName": "moorage",
            "containers": [{"name": "main", "image": team.job, "resources": resources}],
        },
    }
