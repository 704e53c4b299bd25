"""An endless workload for a sandbox: four teams keep a cluster full, and share it through queues.

Two research teams always have gangs waiting, and borrow what serving leaves. Serving is busy for
part of a cycle, and then takes its guarantee back. Analytics runs many small CPU pods. Every job
has a time limit, so that starts can be forecast, and one that is evicted is submitted again.
"""

import asyncio
import contextlib
import json
import math
import random
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import NamedTuple

import yaml

from moorage.kube.client import Client, Manifest
from moorage.kube.errors import NotFound
from moorage.kube.informer import Informer
from moorage.lifetime import Lifetime
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.windows import FROM, UNTIL
from moorage.sandbox.manifests import Manifests, concurrently
from moorage.sandbox.nodes import GPU, NODES_PER_RACK, RACK, RUN_SECONDS, STOP_SECONDS

NAMESPACE = "moorage"
_TICK_SECONDS = 1.0
_YUNIKORN = "yunikorn.apache.org"
_APP_ID = f"{_YUNIKORN}/app-id"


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
    backlog: int
    """How many of its jobs wait while it is busy, for each 64 GPUs of the cluster."""
    busy: tuple[int, int]
    """From which second of the cycle, and until which."""
    guaranteed_share: float
    max_share: float


class _Job(NamedTuple):
    team: _Team
    name: str
    user: str
    size: int
    gpus: int
    run_seconds: int
    limit_seconds: int
    in_one_rack: bool = False


_CYCLE_SECONDS = 240
_ALWAYS = (0, _CYCLE_SECONDS)
_TEAMS = (
    _Team("vision", "train", (2, 2, 4, 6), True, 16, 4, (60, 200), 12, _ALWAYS, 0.375, 0.75),
    _Team("speech", "finetune", (2, 3, 4), True, 8, 2, (40, 150), 12, _ALWAYS, 0.25, 0.75),
    _Team("serving", "model", (1, 2, 3), False, 4, 1, (60, 100), 2, (20, 70), 0.25, 0.5),
    _Team("analytics", "etl", (2, 5, 8), False, 2, 0, (20, 60), 1, _ALWAYS, 0.1, 0.25),
)
_ACCOUNTS = ("pipeline", "sweeps", "notebooks")
_USUAL_GPUS = 64
_LARGEST_SCALE = 8
# One node is down for two minutes of every fifteen, and says so well ahead.
_SERVICED_NODE = "gpu-3"
_WINDOW_SECONDS, _WINDOW_EVERY_SECONDS = (420, 540), 900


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
        self._pods = Informer(client, Pod, self._note_eviction, labels="moorage.dev/demo")
        self._random = random.Random(0)
        self._serials = count(1)
        self._jobs: dict[str, _Job] = {}
        self._unseen: set[str] = set()
        """The jobs whose pods the watch has not brought yet."""
        self._evicted: set[str] = set()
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
        await concurrently(self._submit, [self._new_job(team) for team in _TEAMS])
        # It is wider than a rack, so the line also has a job that can never start.
        wide = self._new_job(_TEAMS[0])._replace(size=NODES_PER_RACK + 1, gpus=8, in_one_rack=True)
        await self._submit(wide)
        await self._announce_window()
        await self._top_up(Counter(), 0)
        self._pods.start(lifetime)
        lifetime.spawn("demo workload", self._churn())

    async def _churn(self) -> None:
        for tick in count(1):
            await asyncio.sleep(_TICK_SECONDS)
            pods = list(self._pods.objects.values())
            await concurrently(self._remove, [pod for pod in pods if pod.finished])
            await self._replace_evicted(pods)
            waiting = {pod.labels.get(_APP_ID, "") for pod in pods if not pod.spec.node_name}
            jobs = (self._jobs[name] for name in self._jobs.keys() & (waiting | self._unseen))
            await self._top_up(Counter(job.team for job in jobs), tick * _TICK_SECONDS)
            if tick * _TICK_SECONDS % _WINDOW_EVERY_SECONDS == 0:
                await self._announce_window()

    async def _top_up(self, waiting: Counter[_Team], second: float) -> None:
        busy = [team for team in _TEAMS if team.busy[0] <= second % _CYCLE_SECONDS < team.busy[1]]
        wanted = {team: int(team.backlog * self._scale) - waiting[team] for team in busy}
        jobs = [self._new_job(team) for team, number in wanted.items() for _ in range(number)]
        await concurrently(self._submit, jobs)

    async def _replace_evicted(self, pods: list[Pod]) -> None:
        """As a controller would, once all of a gang that did not finish has gone."""
        present = {pod.labels.get(_APP_ID, "") for pod in pods}
        self._unseen -= present
        for pod in pods:
            if pod.finished:
                self._jobs.pop(pod.labels.get(_APP_ID, ""), None)
        for name in self._jobs.keys() - present - self._unseen:
            if (job := self._jobs.pop(name)).team.gang and name in self._evicted:
                await self._submit(job)
        self._evicted &= present

    def _note_eviction(self, pod: Pod) -> None:
        if pod.condition("DisruptionTarget"):
            self._evicted.add(pod.labels.get(_APP_ID, ""))

    async def _announce_window(self) -> None:
        now = datetime.now(UTC).replace(microsecond=0)
        start, end = ((now + timedelta(seconds=each)).isoformat() for each in _WINDOW_SECONDS)
        patch = {"metadata": {"annotations": {FROM: start, UNTIL: end}}}
        with contextlib.suppress(NotFound):
            await self._client.patch(Node, _SERVICED_NODE, "", patch)

    async def _remove(self, pod: Pod) -> None:
        with contextlib.suppress(NotFound):
            await self._client.delete(Pod, pod.name, pod.namespace)

    def _new_job(self, team: _Team) -> _Job:
        choose = self._random
        name, user = f"{team.job}-{next(self._serials)}", f"{team.name}-{choose.choice(_ACCOUNTS)}"
        seconds = choose.randint(*team.run_seconds)
        limit = math.ceil(seconds * choose.uniform(1.1, 1.4))  # people ask for more than they need
        return _Job(team, name, user, choose.choice(team.sizes), team.gpus, seconds, limit)

    async def _submit(self, job: _Job) -> None:
        self._jobs[job.name] = job
        self._unseen.add(job.name)
        for index in range(job.size):
            await self._manifests.apply(_pod(job, index))


def _pod(job: _Job, index: int) -> Manifest:
    team = job.team
    gpus = {GPU: str(job.gpus)} if job.gpus else {}
    requests = {"cpu": str(team.cpus), "memory": f"{4 * team.cpus}Gi", **gpus}
    annotations = {RUN_SECONDS: str(job.run_seconds), STOP_SECONDS: "2"}
    annotations[f"{_YUNIKORN}/user.info"] = json.dumps({"user": job.user})
    if team.gang:
        group = {"name": "workers", "minMember": job.size, "minResource": requests}
        annotations[f"{_YUNIKORN}/task-group-name"] = "workers"
        annotations[f"{_YUNIKORN}/task-groups"] = json.dumps([group])
    if job.in_one_rack:
        annotations["moorage.dev/required-topology"] = RACK
    resources = {"requests": requests, "limits": gpus}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"{job.name}-{index}",
            "namespace": team.name,
            "labels": {_APP_ID: job.name, "moorage.dev/demo": "true"},
            "annotations": annotations,
        },
        "spec": {
            "schedulerName": "moorage",
            "activeDeadlineSeconds": job.limit_seconds,
            "containers": [{"name": "main", "image": team.job, "resources": resources}],
        },
    }
