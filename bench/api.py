"""What polling the API costs scheduling, on a real API server. Linux only.

    python -m bench.api [--nodes 5000] [--pods 3000] [--rounds 3]

Moorage is started on the same backlog, with and without readers, in turns. Each reader asks again
as soon as it has its answer, which is harsher than any real poller. Figures are medians.

pods/s     from Moorage's first write to its last bind, as a watch sees them
CPU/pod    Moorage's CPU over that time
readers    the share of that time that Moorage spent on them, by its own clock
answers    how many were completed in that time
"""

import argparse
import asyncio
import contextlib
import re
import statistics
import sys
import time
from dataclasses import astuple, dataclass, replace

import aiohttp

from bench.live import Bench, Progress, cpu_seconds
from bench.live_cases import CASES, node, surroundings
from bench.live_store import Store
from moorage.lifetime import Lifetime, run
from moorage.objects.errors import MoorageError
from moorage.sandbox.control_plane import free_port, start_control_plane
from moorage.sandbox.manifests import concurrently

PARTITION = "/ws/v1/partition/default"
POLLED = (
    "/moorage/dashboard/view",
    f"{PARTITION}/nodes",
    f"{PARTITION}/queues",
    f"{PARTITION}/applications/active",
    "/ws/v1/scheduler/healthcheck",
    "/ws/v1/metrics",
)
STREAM = "/ws/v1/events/stream"
QUEUES = """\
partitions:
- name: default
  placementrules: [{name: tag, value: namespace, create: true}]
  queues: [{name: root, submitacl: '*'}]
"""


@dataclass(frozen=True)
class Run:
    pods_per_second: float
    cpu_ms_per_pod: float
    readers_percent: float
    answers: float


class Readers:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session = session
        self.answers = 0

    async def fetch(self, path: str) -> int:
        """The size of the answer, or 0 if Moorage is not ready."""
        with contextlib.suppress(aiohttp.ClientError):
            async with self.session.get(path) as answer:
                if answer.status == 200:
                    return sum([len(chunk) async for chunk in answer.content.iter_any()])
                if answer.status != 503:
                    raise MoorageError(f"{path} answered {answer.status}")
        return 0

    async def poll(self, path: str) -> None:
        while True:
            if await self.fetch(path):
                self.answers += 1
            else:
                await asyncio.sleep(0.1)

    async def seconds_taken(self) -> float:
        async with self.session.get("/metrics") as answer:
            text = (await answer.read()).decode()
        return float(re.search(r"^moorage_api_seconds (\S+)", text, re.MULTILINE)[1])


async def measure(bench: Bench, polled: bool, idle: dict[str, tuple[float, int]]) -> Run:
    options, plane, port = bench.options, bench.plane, free_port()
    case = replace(CASES["plain"], residents_per_node=options.residents)
    version = await bench.prepare(case, options.pods)
    progress, opened = Progress(), asyncio.Event()
    flags = ["--kubeconfig", str(plane.kubeconfig), "--listen", f"127.0.0.1:{port}"]
    flags += ["--scheduler-name", "default-scheduler", "--queues", str(plane.folder / "q.yaml")]
    async with (
        aiohttp.ClientSession(f"http://127.0.0.1:{port}", auto_decompress=False) as session,
        Lifetime() as lifetime,
    ):
        watching = lifetime.spawn("watch", progress.watch(plane, version, opened))
        await asyncio.wait_for(opened.wait(), 30)
        command = [sys.executable, "-m", "moorage", "run", "--leader-elect=false", *flags]
        process = plane.processes.start(lifetime, "moorage", command, environment=bench.environment)
        readers, polling = Readers(session), lifetime.child("readers")
        pollers = [polling.spawn(p, readers.poll(p)) for p in (*POLLED, STREAM) if polled]

        async def until_bound(pods: int) -> float:
            while len(progress.bound) < pods:
                process.check()
                for task in filter(asyncio.Task.done, [watching, *pollers]):
                    task.result()
                await asyncio.sleep(0.01)
            return cpu_seconds(process)

        cpu_before = await until_bound(1)
        cpu = await until_bound(options.pods) - cpu_before
        answers = readers.answers
        taken = await readers.seconds_taken()
        await polling.stop()
        if not polled and not idle:
            for path in POLLED:
                began = time.monotonic()
                size = await readers.fetch(path)
                idle[path] = time.monotonic() - began, size
    seconds = progress.last_bind - progress.first_write
    return Run(options.pods / seconds, 1000 * cpu / options.pods, 100 * taken / seconds, answers)


def report(runs: dict[bool, list[Run]], idle: dict[str, tuple[float, int]]) -> None:
    print(f"{'':<22}{'pods/s':>10}{'CPU/pod':>12}{'readers':>10}{'answers':>10}   each round")
    rates = {}
    for polled, some in runs.items():
        columns = zip(*map(astuple, some), strict=True)
        rate, cpu, share, answers = map(statistics.median, columns)
        rates[polled] = rate
        name = f"{len(POLLED)} pollers, 1 stream" if polled else "no readers"
        each = " ".join(f"{one.pods_per_second:.0f}" for one in some)
        print(f"{name:<22}{rate:>10.0f}{cpu:>9.2f} ms{share:>9.1f}%{answers:>10.0f}   {each}")
    print(f"Polling costs {1 - rates[True] / rates[False]:.1%} of the rate.\n")
    print("One answer, once the backlog is bound:")
    for path, (seconds, size) in idle.items():
        print(f"  {path:<48}{1000 * seconds:>7.0f} ms{size / 1024:>8.0f} KiB in gzip")


async def main(lifetime: Lifetime) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--pods", type=int, default=3000, help="the backlog")
    parser.add_argument("--residents", type=int, default=2, help="running pods on each node")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    plane = await start_control_plane(lifetime, use_path=False)
    (plane.folder / "q.yaml").write_text(QUEUES)
    store = Store(lifetime, plane.folder / "etcd:1")
    bench = Bench(plane, await plane.connect(lifetime), store, options)
    await concurrently(bench.manifests.apply, [*surroundings(), *map(node, range(options.nodes))])
    runs: dict[bool, list[Run]] = {False: [], True: []}
    idle: dict[str, tuple[float, int]] = {}
    for number in range(options.rounds):
        for polled in (False, True)[:: -1 if number % 2 else 1]:
            runs[polled].append(await measure(bench, polled, idle))
            print(f"{'with' if polled else 'without'} readers: {runs[polled][-1]}", file=sys.stderr)
    running = options.nodes * options.residents
    print(f"\n{options.pods:,} pods, {options.nodes:,} nodes, {running:,} pods running")
    report(runs, idle)


if __name__ == "__main__":
    try:
        run(main)
    except MoorageError as error:
        sys.exit(str(error))
