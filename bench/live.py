"""Moorage beside the real kube-scheduler, on one real API server. Linux only.

    python -m bench.live [plain sizes spread anti-affinity preemption startup | all] [--limit]

Each scheduler in turn is started on the same backlog. kube-scheduler has its rate limit lifted and
its default sampling (a tenth of 5,000 nodes); Moorage scores every node.

pods/s       from the scheduler's first write to its last bind, as a watch sees them
with Events  the same, to its last Event
CPU/pod      all CPU of the process until its last Event, less that of a start with one pod
server       the same for kube-apiserver and etcd, which share the machine
start        from starting the process to its first write
memory       peak resident memory
"""

import argparse
import asyncio
import json
import os
import re
import signal
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from bench.live_cases import BACKLOG, CASES, RESIDENTS, Case, broken_rules, node, surroundings
from moorage.kube.client import Client, path_of
from moorage.lifetime import Lifetime, run
from moorage.objects.errors import MoorageError
from moorage.objects.pod import Pod
from moorage.sandbox.control_plane import ControlPlane, free_port, start_control_plane
from moorage.sandbox.manifests import Manifests, concurrently
from moorage.sandbox.processes import Process

PEER, MOORAGE, LIMIT = "kube-scheduler", "moorage", "binds-only"
RUN_TIMEOUT_SECONDS = 600
_NAME = re.compile(rb'"name":"([^"]+)"')


@dataclass(frozen=True)
class Run:
    start_seconds: float
    bind_seconds: float
    event_seconds: float
    cpu_seconds: float
    server_cpu_seconds: float
    memory_mib: float
    scheduled_events: int


@dataclass(frozen=True)
class Figures:
    pods_per_second: float
    pods_per_second_with_events: float
    cpu_ms_per_pod: float
    server_cpu_ms_per_pod: float
    start_seconds: float
    memory_mib: float
    scheduled_events: float


def figures_of(whole: Run, single: Run, pods: int) -> Figures:
    more = pods - 1
    if not more:
        return Figures(0, 0, 0, 0, whole.start_seconds, whole.memory_mib, whole.scheduled_events)
    return Figures(
        more / whole.bind_seconds,
        more / whole.event_seconds,
        1000 * (whole.cpu_seconds - single.cpu_seconds) / more,
        1000 * (whole.server_cpu_seconds - single.server_cpu_seconds) / more,
        whole.start_seconds,
        whole.memory_mib,
        whole.scheduled_events,
    )


def cpu_seconds(*processes: Process) -> float:
    stats = [Path(f"/proc/{each.pid}/stat").read_text().rpartition(")")[2] for each in processes]
    return sum(int(n) for stat in stats for n in stat.split()[11:13]) / os.sysconf("SC_CLK_TCK")


def peak_memory_mib(process: Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


class Progress:
    """Times the writes to the backlog. It decodes nothing, so as to leave the cores to others."""

    def __init__(self) -> None:
        self.bound: set[bytes] = set()
        self.first_write = self.last_bind = 0.0

    def note(self, line: bytes) -> None:
        now = time.monotonic()
        self.first_write = self.first_write or now
        if b'"nodeName":"' in line and (name := _NAME.search(line)[1]) not in self.bound:
            self.bound.add(name)
            self.last_bind = now


class Bench:
    def __init__(self, plane: ControlPlane, client: Client, options: argparse.Namespace) -> None:
        self.plane = plane
        self.client = client
        self.options = options
        self.manifests = Manifests(client)

    async def compare(self, case: Case, names: Sequence[str]) -> dict[str, Figures]:
        pods = self.options.pods if self.options.pods and case.pods > 1 else case.pods
        await self.erase(f"pods/{RESIDENTS}", f"/api/v1/namespaces/{RESIDENTS}/pods")
        rounds: dict[str, list[Figures]] = {name: [] for name in names}
        for _ in range(self.options.rounds):
            for name in names:
                print(f"{case.title}: {name}", file=sys.stderr)
                single = await self.measure(case, name, 1)
                whole = await self.measure(case, name, pods) if pods > 1 else single
                rounds[name].append(figures_of(whole, single, pods))
        return {name: median(each) for name, each in rounds.items()}

    async def measure(self, case: Case, name: str, pods: int) -> Run:
        await self.prepare(case, pods)
        progress, path = Progress(), path_of(Pod, BACKLOG)
        watch = {
            "watch": "1",
            "resourceVersion": (await self.head(path))["metadata"]["resourceVersion"],
        }
        async with Lifetime() as lifetime:
            stream = self.client.stream(path, watch, progress.note, timeout=RUN_TIMEOUT_SECONDS)
            watching = lifetime.spawn("watch", stream)
            server_before, began = cpu_seconds(*self.plane.servers), time.monotonic()
            process = await self.start(lifetime, name, profiled=pods > 1)
            while len(progress.bound) < pods:
                process.check()
                if watching.done():
                    raise MoorageError(f"{name} bound {len(progress.bound)} of {pods} pods")
                await asyncio.sleep(0.02)
            last_event = progress.last_bind if name == LIMIT else await self.last_event(pods)
            cpu, server = cpu_seconds(process), cpu_seconds(*self.plane.servers) - server_before
            memory = peak_memory_mib(process)
        scheduled = await self.check(case, name)
        first = progress.first_write
        return Run(
            first - began,
            progress.last_bind - first,
            last_event - first,
            cpu,
            server,
            memory,
            scheduled,
        )

    async def prepare(self, case: Case, pods: int) -> None:
        await self.erase(f"pods/{BACKLOG}", path_of(Pod, BACKLOG))
        await self.erase("events", "/api/v1/events")
        nodes = self.options.nodes
        wanted = nodes * case.residents_per_node
        if await self.count(path_of(Pod, RESIDENTS)) < wanted:
            there = {pod.name for pod in await self.client.list(Pod, RESIDENTS)}
            residents = (case.resident(index, nodes) for index in range(wanted))
            missing = (each for each in residents if each["metadata"]["name"] not in there)
            await concurrently(self.manifests.apply, missing)
        await concurrently(self.manifests.apply, map(case.pod, range(pods)))

    async def erase(self, etcd_prefix: str, path: str) -> None:
        """Deleting through the API server would take longer than the runs themselves."""
        if not await self.count(path):
            return
        flags = ["--endpoints=unix://etcd:1", "del", "--prefix", f"/registry/{etcd_prefix}/"]
        async with Lifetime() as lifetime:
            etcdctl = await self.plane.start_program(lifetime, "etcdctl", flags)
            if await etcdctl.wait():
                etcdctl.check()
        while (await self.head(path, resourceVersion="0"))["items"]:  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    async def start(self, lifetime: Lifetime, name: str, *, profiled: bool) -> Process:
        if name == PEER:
            return await self.plane.start_kube_scheduler(lifetime)
        start, kubeconfig = self.plane.processes.start, str(self.plane.kubeconfig)
        if name == LIMIT:
            script = [
                sys.executable,
                "-m",
                "bench.live_binder",
                kubeconfig,
                str(self.options.nodes),
            ]
            return start(lifetime, name, script, environment={"PYTHONPATH": str(Path.cwd())})
        flags = ["--kubeconfig", kubeconfig, "--listen", f"127.0.0.1:{free_port()}"]
        flags += ["--scheduler-name", "default-scheduler"]
        process = start(lifetime, name, [sys.executable, "-m", "moorage", "run", *flags])
        if profiled and self.options.profile:
            record = ["record", "--nonblocking", "--format=raw", f"--output={self.options.profile}"]
            py_spy = Path(sys.executable).with_name("py-spy")
            spy = start(lifetime, "py-spy", [py_spy, *record, f"--pid={process.pid}"])
            lifetime.defer("profile", spy.wait)
            lifetime.defer("profile", lambda: spy.send_signal(signal.SIGINT))
        return process

    async def last_event(self, pods: int) -> float:
        """When the Events stopped coming. Some may never come, since they are best effort."""
        seen, changed = 0, time.monotonic()
        while time.monotonic() - changed < (0.3 if seen >= pods else 5):
            if (count := await self.count("/api/v1/events")) != seen:
                seen, changed = count, time.monotonic()
            await asyncio.sleep(0.05)
        return changed

    async def check(self, case: Case, name: str) -> int:
        """Fail on a wrong placement, and return the number of Scheduled Events."""
        pods = await self.client.list(Pod, BACKLOG if case.pods == 1 else "")
        if name != LIMIT and (problems := broken_rules(pods)):
            raise MoorageError(f"{name} broke {len(problems)} rules: {problems[0]}")
        params = {"fieldSelector": "reason=Scheduled"}
        events = await self.client.request("GET", "/api/v1/events", params=params)
        return len(json.loads(events)["items"])

    async def head(self, path: str, **params: str) -> dict:
        return json.loads(await self.client.request("GET", path, params={"limit": "1", **params}))

    async def count(self, path: str) -> int:
        page = await self.head(path)
        return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)


def median(rounds: Sequence[Figures]) -> Figures:
    names = [field.name for field in fields(Figures)]
    return Figures(*(statistics.median(getattr(each, name) for each in rounds) for name in names))


def print_table(title: str, results: dict[str, Figures]) -> None:
    headings = ("pods/s", "with Events", "CPU/pod", "server", "start", "memory", "Events")
    forms = ("{:.0f}", "{:.0f}", "{:.2f} ms", "{:.2f} ms", "{:.2f} s", "{:.0f} MiB", "{:.0f}")
    rows = {"": headings}
    values = {name: list(asdict(each).values()) for name, each in results.items()}
    for name, row in values.items():
        rows[name] = [form.format(v) if v else "-" for form, v in zip(forms, row, strict=True)]
    for other in (PEER, LIMIT):
        if other in values and MOORAGE in values:
            pairs = zip(values[MOORAGE], values[other], strict=True)
            rows[f"{MOORAGE} / {other}"] = [f"{a / b:.2f}x" if b else "-" for a, b in pairs]
    print(f"\n{title}")
    for name, cells in rows.items():
        print(f"{name:<25}" + "".join(f"{cell:>12}" for cell in cells), flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", default="plain", choices=[*CASES, "all"])
    add("--nodes", type=int, default=5000)
    add("--pods", type=int, help="the backlog; by default 3,000, or 500 for preemption")
    add("--rounds", type=int, default=1, help="take turns this often, and report medians")
    add("--limit", action="store_true", help="for plain pods, also run a client that only binds")
    add("--only", choices=[PEER, MOORAGE], help="skip the other scheduler")
    add("--profile", type=lambda text: Path(text).resolve(), help="write py-spy's stacks here")
    add("--json", action="store_true")
    options = parser.parse_args()
    asked = [options.cases] if isinstance(options.cases, str) else options.cases
    options.cases = list(CASES) if "all" in asked else asked
    return options


async def main(lifetime: Lifetime) -> None:
    options = parse_options()
    plane = await start_control_plane(lifetime, use_path=False)
    bench = Bench(plane, await plane.connect(lifetime), options)
    await concurrently(bench.manifests.apply, [*surroundings(), *map(node, range(options.nodes))])
    report = {}
    for name in options.cases:
        names = [options.only] if options.only else [PEER, MOORAGE]
        names += [LIMIT] * (options.limit and name == "plain")
        results = await bench.compare(CASES[name], names)
        report[name] = {who: asdict(each) for who, each in results.items()}
        if not options.json:
            print_table(f"{CASES[name].title}, {options.nodes:,} nodes", results)
    if options.json:
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    try:
        run(main)
    except MoorageError as error:
        sys.exit(str(error))
