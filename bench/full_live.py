"""A scheduler on a real API server, on a cluster that is full and has 1,000 gangs waiting.

Once a second, one running pod is replaced and one small pod that fits is submitted, to each queue
in turn. kube-scheduler gets the same objects. It reads no gangs or queues, so its backlog is of
lone pods. Measuring begins when a scheduler has come to rest, or after two minutes.
"""

import asyncio
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import count, pairwise

import aiohttp

from bench.full_cluster import GPU, TEAMS, FullCluster, Job
from bench.live import cpu_seconds
from bench.live_store import Store
from bench.observer import Observer
from moorage.jobs.conventions.coscheduling import CoschedulingPodGroup
from moorage.kube.client import Manifest
from moorage.kube.errors import NotFound
from moorage.lifetime import Lifetime
from moorage.objects.pod import Pod
from moorage.sandbox.control_plane import ControlPlane, free_port, start_control_plane
from moorage.sandbox.manifests import Manifests, concurrently
from moorage.sandbox.nodes import pretend_node
from tests.support.sandbox import definition

PROBES = "probes"
GANGS = 1000
_SETTLE_SECONDS = 120
_ATTEMPTS = "scheduler_schedule_attempts_total"


class Trial(Observer):
    """One scheduler's turn. Each method is a measurement."""

    def __init__(self, cluster: FullCluster, manifests: Manifests, *args: object) -> None:
        super().__init__(*args, PROBES)
        self.cluster, self.manifests, self._serials = cluster, manifests, count()
        self._lone = [
            each
            for each in cluster.running
            if each["kind"] == "Pod" and len(each["metadata"]["labels"]) == 2
        ]
        cluster.rng.shuffle(self._lone)

    async def settle(self) -> None:
        deadline = time.monotonic() + _SETTLE_SECONDS
        while time.monotonic() < deadline and await self._share(asyncio.sleep(6)) > 0.02:
            self.scheduler.check()

    async def _share(self, work: Awaitable[object]) -> float:
        """Of a core, used by the scheduler meanwhile."""
        before, began = cpu_seconds(self.scheduler), time.monotonic()
        await work
        return (cpu_seconds(self.scheduler) - before) / (time.monotonic() - began)

    async def idle(self) -> str:
        before = await self.metric(_ATTEMPTS) if self.url else 0
        share = await self._share(asyncio.sleep(30))
        attempts = f", {await self.metric(_ATTEMPTS) - before:.0f} attempts" if self.url else ""
        return f"{share:.1%} of a core{attempts}"

    async def churn(self, seconds: int) -> str:
        end = time.monotonic() + seconds

        async def over() -> bool:
            return time.monotonic() > end

        return await self._probed(over, self._replace_one, 1.0)

    async def reclaim(self) -> str:
        """The gang's pods exist before the measuring starts, and wait for their PodGroup."""
        job = Job("large", "large", "urgent", {"cpu": "8", "memory": "64Gi", GPU: "8"})
        group, *pods = job.gang([""] * 512)
        await concurrently(self.manifests.apply, pods)
        await self.settle()
        await self.manifests.apply(group)
        began = time.monotonic()

        async def started() -> bool:
            last = [await self.client.get(Pod, f"large-{n}", "default") for n in (0, 255, 511)]
            return all(pod.spec.node_name for pod in last) or time.monotonic() > began + 300

        report = await self._probed(started, lambda: asyncio.sleep(0), 0.2)
        return f"{report}; the gang was bound after {time.monotonic() - began:.0f} s"

    async def freed(self) -> str:
        """Ten gangs wait for a node of their own. It is freed for each in turn."""
        waits, requests = [], {"example.com/special": "1"}
        jobs = [Job(f"turn-{n}", "team-0", "routine", requests) for n in range(11)]
        for job in jobs:
            for each in job.gang(["special" * (job is jobs[0])] * 2, namespace=PROBES):
                await self.manifests.apply(each)
        await self.settle()
        for job, following in pairwise(jobs):
            await self.delete(PROBES, f"{job.name}-0")
            self.waits, self.unbound = (
                [],
                {f"{following.name}-{n}": time.monotonic() for n in (0, 1)},
            )
            await self.delete(PROBES, f"{job.name}-1")
            await self.until("a gang starts", self._all_bound)
            waits.append(min(self.waits))
        return f"first bind after {statistics.median(waits):.3f} s, at most {max(waits):.3f} s"

    async def _all_bound(self) -> bool:
        return not self.unbound

    async def _probed(
        self, over: Callable[[], Awaitable[bool]], also: Callable[[], Awaitable[None]], pause: float
    ) -> str:
        self.waits, self.unbound, health = [], {}, [0.0]

        async def probe() -> None:
            while not await over():
                tick, number = time.monotonic() + pause, next(self._serials)
                await also()
                job = Job(f"small-{number}", f"team-{number % TEAMS}", "routine", {"cpu": "10m"})
                await self.create(job.pod(0, namespace=PROBES))
                await asyncio.sleep(tick - time.monotonic())

        async def ask_health() -> None:
            async with aiohttp.ClientSession(raise_for_status=True) as session:
                while self.url:
                    began = time.monotonic()
                    async with session.get(f"{self.url}/healthz"):
                        health.append(time.monotonic() - began)
                    await asyncio.sleep(0.1)

        asking = asyncio.create_task(ask_health())
        share = await self._share(probe())
        asking.cancel()
        await asyncio.sleep(1)
        never = [time.monotonic() - asked for asked in self.unbound.values()]
        waits = sorted(self.waits + never)
        report = f"small pods: median {statistics.median(waits):.3f} s, "
        report += (
            f"p99 {waits[-1 - len(waits) // 100]:.3f} s, {len(never)} of {len(waits)} not bound"
        )
        return f"{report}; {share:.1%} of a core" + f"; /healthz {max(health):.3f} s" * bool(
            self.url
        )

    async def _replace_one(self) -> None:
        while True:
            old = self._lone.pop()
            try:
                await self.delete("default", old["metadata"]["name"])
            except NotFound:  # it was evicted
                continue
            metadata = old["metadata"] | {"name": old["metadata"]["name"] + "-again"}
            await self.manifests.apply(
                _new(old | {"metadata": metadata, "spec": old["spec"] | {"nodeName": ""}})
            )
            return


def _new(manifest: Manifest) -> Manifest:
    return {key: value for key, value in manifest.items() if key != "status"}


async def _start(lifetime: Lifetime, plane: ControlPlane, queues: str) -> tuple:
    (path := plane.folder / "queues.yaml").write_text(queues)
    address = f"127.0.0.1:{free_port()}"
    flags = ["--kubeconfig", plane.kubeconfig, "--queues", path, "--listen", address]
    command = [sys.executable, "-m", "moorage", "run", "--scheduler-name", "default-scheduler"]
    process = plane.processes.start(lifetime, "moorage", [*command, *flags])
    return process, f"http://{address}"


async def measure(
    nodes: int, rows: Sequence[str], peer: bool, seconds: int, lifetime: Lifetime
) -> None:
    """`rows` are names of `Trial`'s methods."""
    plane = await start_control_plane(
        lifetime, flags=["--etcd-compaction-interval=0"], use_path=False
    )
    client, cluster = await plane.connect(lifetime), FullCluster(nodes)
    manifests, store = Manifests(client), Store(lifetime, plane.folder / "etcd:1")
    special = pretend_node(
        "special", {"cpu": "2", "example.com/special": "2"}, {"model": "special"}
    )
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": PROBES}}
    await manifests.apply(definition(CoschedulingPodGroup, {"status": {}}))
    await concurrently(manifests.apply, [namespace, special, *cluster.classes, *cluster.nodes])
    await concurrently(manifests.apply, map(_new, [*cluster.running, *cluster.backlog(GANGS)]))
    pods = await store.all("pods")
    for name in ("moorage", "kube-scheduler")[: 1 + peer]:
        async with Lifetime() as turn:
            if name == "moorage":
                started = await _start(
                    turn, plane, cluster.queues(large=4096 * ("reclaim" in rows))
                )
            else:
                await store.erase("pods")
                await store.put(pods)
                started = await plane.start_kube_scheduler(turn), ""
            trial = Trial(cluster, manifests, client, *started)
            await trial.flow.start(turn).synced.wait()
            await trial.settle()
            for row in rows if name == "moorage" else ("idle", "churn"):
                result = await (trial.churn(seconds) if row == "churn" else getattr(trial, row)())
                print(f"{name}, {nodes:,} nodes, {row}: {result}", flush=True)
                await trial.settle() if name == "moorage" else None
