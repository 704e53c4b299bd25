"""`moorage run` under steady churn beside a crowd of unschedulable pods. Linux only.

    python -m bench.churn [--minutes 10] [--unschedulable 10000] [--rate 10]

Pods that fit come, stay for half a minute and go. Some are deleted before they can be bound, some
come back under the same name, and each second one of the crowd is replaced. The run fails unless

- memory is flat: the last fifth of the run needs at most 2% more than the second fifth;
- every pod that fits is bound;
- totals equal a recount: each node then takes a pod of exactly the room that the server says it
  has left, and after that not one millicore more.

The crowd is written straight to etcd, with the conditions that it would have by now. Before the
run, enough pods come and go to fill the REST API's history of 100,000 events, which is no leak.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import time
import uuid
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from pathlib import Path

from bench.live_store import Store
from bench.observer import Observer
from moorage.kube.client import Client, Manifest
from moorage.kube.times import second_time
from moorage.lifetime import Lifetime, run
from moorage.objects.errors import MoorageError
from moorage.objects.node import HOSTNAME
from moorage.objects.pod import Pod
from moorage.sandbox.control_plane import free_port, start_control_plane
from moorage.sandbox.manifests import Manifests, concurrently
from moorage.sandbox.nodes import pretend_node
from moorage.sandbox.processes import Process
from moorage.web.yunikorn.events import Limits

CROWD, FLOW = "crowd", "flow"
FULL_NODE = "node-0"
NODE_CPU_MILLI = 8000
STAY_SECONDS = 30
FLAT = 1.02
_EVENTS_OF_A_POD = 6
_PAST_PODS_AT_ONCE = 500


def pod(namespace: str, name: str, cpu_milli: int, **spec: object) -> Manifest:
    resources = {"requests": {"cpu": f"{cpu_milli}m"}}
    containers = [{"name": "main", "image": "pause", "resources": resources}]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"schedulerName": "moorage", "containers": containers, **spec},
    }


def unschedulable(number: int) -> Manifest:
    """A quarter wait for room on a full node, and are tried again whenever any pod goes."""
    name, variant = f"stuck-{number}", number // 4 % 100
    if number % 4 == 0:
        return pod(CROWD, name, 100 + variant, nodeSelector={HOSTNAME: FULL_NODE})
    if number % 4 == 1:
        return pod(CROWD, name, NODE_CPU_MILLI + 1 + variant)
    if number % 4 == 2:
        return pod(CROWD, name, 100, nodeSelector={"pool": f"missing-{variant}"})
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": f"missing-{number}"}}
    return pod(CROWD, name, 100, volumes=[volume])


async def stage(store: Store, pods: Iterable[Manifest]) -> None:
    values = {}
    for each in pods:
        metadata = each["metadata"]
        metadata |= {"uid": str(uuid.uuid4()), "creationTimestamp": second_time(time.time())}
        values["pods/{namespace}/{name}".format_map(metadata)] = json.dumps(each).encode()
    await store.put(values)


def with_conditions(crowd: list[Manifest], cluster: list[Manifest]) -> list[Manifest]:
    items = json.dumps({"apiVersion": "v1", "kind": "List", "items": cluster + crowd})
    command = [sys.executable, "-m", "moorage", "plan", "-", "-o", "json"]
    done = subprocess.run(command, input=items.encode(), capture_output=True, check=True)
    pending = json.loads(done.stdout)["pending"]
    for each in crowd:
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        condition["message"] = pending[f"{CROWD}/{each['metadata']['name']}"]
        each["status"] = {"phase": "Pending", "conditions": [condition]}
    return crowd


@dataclass(frozen=True)
class Sample:
    at: float
    memory_mib: float
    cpu_seconds: float
    bound: int


class Churn(Observer):
    def __init__(self, client: Client, scheduler: Process, url: str, crowd: int) -> None:
        super().__init__(client, scheduler, url, FLOW)
        self.crowd = deque(range(crowd))
        self.samples: list[Sample] = []
        self._random = random.Random(0)

    async def submit(self, name: str, cpu_milli: int, **spec: object) -> None:
        await self.create(pod(FLOW, name, cpu_milli, **spec))

    async def crowd_is_told(self) -> bool:
        failed = await self.metric("scheduler_schedule_attempts_total", result="unschedulable")
        return failed >= len(self.crowd) and not await self.metric("moorage_backlog")

    async def warm_up(self) -> None:
        async def submit(name: str) -> None:
            await self.submit(name, self._random.randint(1, 1500))

        for first in range(0, Limits().capacity // _EVENTS_OF_A_POD, _PAST_PODS_AT_ONCE):
            names = [f"past-{first + number}" for number in range(_PAST_PODS_AT_ONCE)]
            await concurrently(submit, names)
            await self.until("past pods are bound", self.all_bound)
            await concurrently(partial(self.delete, FLOW), names)
        await self.until("past Events are written", self.crowd_is_told)
        self.waits.clear()

    async def all_bound(self) -> bool:
        return not self.unbound

    def sample(self) -> None:
        self.scheduler.check()
        stat = Path(f"/proc/{self.scheduler.pid}/stat").read_text().rpartition(")")[2].split()
        memory = int(stat[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20
        cpu = (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK")
        self.samples.append(Sample(time.monotonic(), memory, cpu, len(self.waits)))

    async def churn(self, seconds: float, rate: int) -> None:
        staying: deque[str] = deque()
        began = time.monotonic()
        for turn in count():
            await asyncio.sleep(began + turn / rate - time.monotonic())
            if turn % rate == 0:
                self.sample()
                if time.monotonic() - began >= seconds:
                    return
                await self.replace_one_of_the_crowd()
                await self.client.create(Pod, pod(FLOW, "fleeting", 100))
                await self.delete(FLOW, "fleeting")
            name = f"pod-{turn}"
            if len(staying) >= STAY_SECONDS * rate and staying[0] not in self.unbound:
                await self.delete(FLOW, old := staying.popleft())
                name = old if self._random.random() < 0.2 else name
            await self.submit(name, self._random.randint(1, 1500))
            staying.append(name)

    async def replace_one_of_the_crowd(self) -> None:
        await self.delete(CROWD, f"stuck-{self.crowd.popleft()}")
        self.crowd.append(self.crowd[-1] + 1)
        await self.client.create(Pod, unschedulable(self.crowd[-1]))

    async def recount(self, nodes: list[str]) -> list[str]:
        """Counted too high, a node refuses its filler. Too low, it takes the pod after that."""
        used: Counter[str] = Counter()
        for each in await self.client.list(Pod, FLOW):
            used[each.spec.node_name] += each.requests["cpu"]
        problems = [f"{name} is overfilled" for name in nodes if used[name] > NODE_CPU_MILLI]

        async def fill(name: str) -> None:
            room = max(NODE_CPU_MILLI - used[name], 0)
            await self.submit(f"filler-{name}", room, nodeSelector={HOSTNAME: name})

        async def is_judged() -> bool:
            last = self.flow.objects.get(f"{FLOW}/one-too-many")
            return last is not None and last.condition("PodScheduled") is not None

        await concurrently(fill, nodes)
        await self.until("each node takes a pod of the room that it has left", self.all_bound)
        await self.client.create(Pod, pod(FLOW, "one-too-many", 1))
        await self.until("one pod too many is judged", is_judged)
        if node := self.flow.objects[f"{FLOW}/one-too-many"].spec.node_name:
            problems.append(f"{node} took a pod when it was full")
        pods = await self.client.list(Pod)
        placed = sum(bool(each.spec.node_name) for each in pods)
        for name, labels, wanted in (
            ("scheduler_cache_size", {"type": "pods"}, placed),
            ("scheduler_cache_size", {"type": "assumed_pods"}, 0),
            ("scheduler_pending_pods", {}, len(pods) - placed),
        ):
            if (counted := await self.metric(name, **labels)) != wanted:
                problems.append(f"{name} {labels} is {counted:g}, not {wanted}")
        return problems


def report(samples: list[Sample], waits: list[float]) -> float:
    """Print each fifth of the run, and return how much the last outgrew the second."""
    print(f"{'until':>8}{'memory':>12}{'CPU':>7}{'bound':>8}{'median wait':>14}{'99%':>10}")
    memories = []
    for first, last in pairwise((len(samples) - 1) * part // 5 for part in range(6)):
        old, new = samples[first], samples[last]
        memories.append(statistics.median(each.memory_mib for each in samples[first : last + 1]))
        cpu = (new.cpu_seconds - old.cpu_seconds) / (new.at - old.at)
        these = sorted(waits[old.bound : new.bound]) or [float("nan")]
        median, high = (1000 * these[int(share * len(these))] for share in (0.5, 0.99))
        print(
            f"{new.at - samples[0].at:>6.0f} s{memories[-1]:>8.1f} MiB{cpu:>7.0%}"
            f"{new.bound - old.bound:>8}{median:>11.0f} ms{high:>7.0f} ms"
        )
    return memories[-1] / memories[1]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--unschedulable", type=int, default=10_000)
    parser.add_argument("--nodes", type=int, default=200)
    parser.add_argument("--rate", type=int, default=10, help="pods that fit, each second")
    return parser.parse_args()


async def main(lifetime: Lifetime) -> None:
    options = parse_options()
    plane = await start_control_plane(lifetime, use_path=False)
    client = await plane.connect(lifetime)
    manifests, names = Manifests(client), [f"node-{number}" for number in range(options.nodes)]
    print("creating the cluster", file=sys.stderr)
    for name in (CROWD, FLOW):
        await manifests.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
    room = {"cpu": f"{NODE_CPU_MILLI}m", "memory": "32Gi"}
    cluster = [pretend_node(name, room) for name in names]
    cluster.append(pod(FLOW, "resident", NODE_CPU_MILLI, nodeName=FULL_NODE))
    await concurrently(manifests.apply, cluster)
    store = Store(lifetime, plane.folder / "etcd:1")
    crowd = [unschedulable(number) for number in range(options.unschedulable)]
    await stage(store, await asyncio.to_thread(with_conditions, crowd, cluster))

    address = f"127.0.0.1:{free_port()}"
    flags = ["--kubeconfig", plane.kubeconfig, "--listen", address]
    command = [sys.executable, "-m", "moorage", "run", *flags]
    scheduler = plane.processes.start(lifetime, "moorage", command)
    churn = Churn(client, scheduler, f"http://{address}", options.unschedulable)
    await churn.until("each unschedulable pod is told why", churn.crowd_is_told)
    await churn.flow.start(lifetime).synced.wait()
    await churn.warm_up()

    print(f"churning for {options.minutes:g} minutes", file=sys.stderr)
    patches = await churn.metric("rest_client_requests_total", method="PATCH")
    await churn.churn(60 * options.minutes, options.rate)
    await churn.until("every pod that fits is bound", churn.all_bound)
    patches = await churn.metric("rest_client_requests_total", method="PATCH") - patches

    print(f"{options.unschedulable:,} unschedulable pods, {options.nodes:,} nodes")
    growth = report(churn.samples, churn.waits)
    print(f"bound: all {len(churn.waits):,}, the slowest in {max(churn.waits):.1f} s")
    print(f"conditions written: {patches:,.0f}, for {len(churn.samples) - 1:,} new in the crowd")
    print(f"memory, last fifth over second: {growth:.3f}")
    problems = await churn.recount(names)
    print(f"recount: {'differs' if problems else 'equal'}")
    if problems := problems + ["memory is not flat"] * (growth > FLAT):
        raise MoorageError("\n".join(problems))


if __name__ == "__main__":
    try:
        run(main)
    except MoorageError as error:
        sys.exit(str(error))
