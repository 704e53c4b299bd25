"""Moorage beside the real kube-scheduler, on one real API server. Linux only.

    python -m bench.live [plain] [sizes] [spread] [anti-affinity] [preemption] [startup]

Each scheduler in turn is started on the same backlog. kube-scheduler has its rate limit lifted and
its default sampling (a tenth of 5,000 nodes); Moorage scores every node. For plain pods, a client
that only binds shows the API server's limit. Every placement is checked afterwards.

pods/s       from the scheduler's first write to its last bind, as a watch sees them
with Events  the same, to its last Event
CPU/pod      all CPU of the process until its last Event, less that of a start with one pod
server       the same for kube-apiserver and etcd, which share the machine
start        from starting the process to its first write
memory       peak resident memory
Events       how many Scheduled Events were written
evicted      how many pods were deleted to make room
"""

import argparse
import asyncio
import json
import os
import re
import signal
import ssl
import statistics
import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import aiohttp

from bench.live_cases import (
    BACKLOG,
    CASES,
    RESIDENTS,
    Case,
    broken_rules,
    marks,
    node,
    pod_name,
    surroundings,
)
from bench.live_store import Store
from moorage.kube.client import Client
from moorage.kube.errors import ApiError
from moorage.lifetime import Lifetime, run
from moorage.objects.errors import MoorageError
from moorage.objects.paths import path_of
from moorage.objects.pod import Pod
from moorage.sandbox.control_plane import ControlPlane, free_port, start_control_plane
from moorage.sandbox.manifests import Manifests, concurrently
from moorage.sandbox.processes import Process

PEER, MOORAGE, LIMIT = "kube-scheduler", "moorage", "binds-only"
RUN_TIMEOUT_SECONDS = 600
_NAME = re.compile(rb"pod-\d{6}")
_NODE_NAME = b"\x52\x0anode-"  # field 10 of a PodSpec, ten bytes long


@dataclass(frozen=True)
class Run:
    start_seconds: float
    bind_seconds: float
    event_seconds: float
    cpu_seconds: float
    server_cpu_seconds: float
    memory_mib: float
    scheduled_events: int
    evicted: int


@dataclass(frozen=True)
class Figures:
    pods_per_second: float
    pods_per_second_with_events: float
    cpu_ms_per_pod: float
    server_cpu_ms_per_pod: float
    start_seconds: float
    memory_mib: float
    scheduled_events: float
    evicted: float


def figures_of(whole: Run, single: Run, pods: int) -> Figures:
    more = pods - 1
    rest = whole.start_seconds, whole.memory_mib, whole.scheduled_events, whole.evicted
    if not more:
        return Figures(0, 0, 0, 0, *rest)
    return Figures(
        more / whole.bind_seconds,
        more / whole.event_seconds,
        1000 * (whole.cpu_seconds - single.cpu_seconds) / more,
        1000 * (whole.server_cpu_seconds - single.server_cpu_seconds) / more,
        *rest,
    )


def cpu_seconds(*processes: Process) -> float:
    stats = [Path(f"/proc/{each.pid}/stat").read_text().rpartition(")")[2] for each in processes]
    return sum(int(n) for stat in stats for n in stat.split()[11:13]) / os.sysconf("SC_CLK_TCK")


def peak_memory_mib(process: Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


class Progress:
    """Times the writes to the backlog, and decodes nothing so as to leave the cores to others.

    The server encodes a change once for each format that is watched. This watch shares
    kube-scheduler's, so that Moorage pays for its JSON alone.
    """

    def __init__(self) -> None:
        self.bound: set[bytes] = set()
        self.first_write = self.last_bind = 0.0

    async def watch(self, plane: ControlPlane, version: str, opened: asyncio.Event) -> None:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(RUN_TIMEOUT_SECONDS)) as session,
            session.get(
                plane.url + path_of(Pod, BACKLOG),
                params={"watch": "1", "resourceVersion": version},
                headers={
                    "Authorization": f"Bearer {plane.token}",
                    "Accept": "application/vnd.kubernetes.protobuf",
                },
                ssl=ssl.create_default_context(cafile=plane.certificate_file),
                raise_for_status=True,
            ) as response,
        ):
            opened.set()
            read = response.content.readexactly
            while True:
                self._note(await read(int.from_bytes(await read(4))))

    def _note(self, event: bytes) -> None:
        now = time.monotonic()
        self.first_write = self.first_write or now
        if _NODE_NAME in event and (name := _NAME.search(event)[0]) not in self.bound:
            self.bound.add(name)
            self.last_bind = now


class Bench:
    def __init__(
        self, plane: ControlPlane, client: Client, store: Store, options: argparse.Namespace
    ) -> None:
        self.plane = plane
        self.client = client
        self.store = store
        self.options = options
        self.manifests = Manifests(client)
        # An installed package has its bytecode, whatever this shell says about writing any.
        self.environment = os.environ | {
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(plane.folder / "bytecode"),
            "PYTHONPATH": str(Path.cwd()),
        }

    async def warm_up(self, names: Sequence[str]) -> None:
        """So that no measured start reads its program from disk, or compiles it."""
        for name in names:
            await self.measure(CASES["plain"], name, 1)

    async def compare(self, case: Case, names: Sequence[str]) -> dict[str, Figures]:
        pods = self.options.pods if self.options.pods and case.pods > 1 else case.pods
        await self.store.erase(f"pods/{RESIDENTS}")
        rounds: dict[str, list[Figures]] = {name: [] for name in names}
        for _ in range(self.options.rounds or case.rounds):
            for name in names:
                print(f"{case.title}: {name}", file=sys.stderr)
                single = await self.measure(case, name, 1)
                whole = await self.measure(case, name, pods) if pods > 1 else single
                rounds[name].append(figures_of(whole, single, pods))
        return {name: median(each) for name, each in rounds.items()}

    async def measure(self, case: Case, name: str, pods: int) -> Run:
        version = await self.prepare(case, pods)
        progress, opened = Progress(), asyncio.Event()
        async with Lifetime() as lifetime:
            watching = lifetime.spawn("watch", progress.watch(self.plane, version, opened))
            await asyncio.wait_for(opened.wait(), 30)
            server_before, began = cpu_seconds(*self.plane.servers), time.monotonic()
            process = await self.start(lifetime, name, profiled=pods > 1 or case.pods == 1)
            while len(progress.bound) < pods:
                process.check()
                if watching.done():
                    raise MoorageError(f"{name} bound {len(progress.bound)} of {pods} pods")
                await asyncio.sleep(0.02)
            last_event = progress.last_bind if name == LIMIT else await self.last_event(pods)
            cpu, server = cpu_seconds(process), cpu_seconds(*self.plane.servers) - server_before
            memory = peak_memory_mib(process)
        scheduled = await self.check(case, name)
        residents = await self.count(path_of(Pod, RESIDENTS))
        first = progress.first_write
        return Run(
            first - began,
            progress.last_bind - first,
            last_event - first,
            cpu,
            server,
            memory,
            scheduled,
            self.options.nodes * case.residents_per_node - residents,
        )

    async def prepare(self, case: Case, pods: int) -> str:
        """Return the last resourceVersion, once the server's cache has reached it."""
        await self.store.erase(f"pods/{BACKLOG}")
        await self.store.erase("events")
        await self.settle_residents(case)
        await concurrently(self.manifests.apply, map(case.pod, range(pods - 1)))
        last = (await self.manifests.apply(case.pod(pods - 1)))["metadata"]
        path, version = path_of(Pod, BACKLOG, last["name"]), last["resourceVersion"]
        while True:
            try:
                await self.client.request("GET", path, params={"resourceVersion": version})
                return version
            except ApiError as error:
                if error.code != 504:
                    raise

    async def settle_residents(self, case: Case) -> None:
        """Of the n-th residents of all nodes, the server makes one, and the others are copies."""
        nodes, folder = self.options.nodes, f"pods/{RESIDENTS}"
        there = await self.store.names(folder)
        for start in range(0, nodes * case.residents_per_node, nodes):
            missing = [each for each in range(start, start + nodes) if pod_name(each) not in there]
            if not missing:
                continue
            model = (await self.manifests.apply(case.resident(missing[0], nodes)))["metadata"]
            stored = await self.store.get(f"{folder}/{model['name']}")
            own = [model["uid"], *marks(missing[0], nodes)]
            copies = {}
            for index in missing[1:]:
                copy = stored
                for old, new in zip(own, [str(uuid.uuid4()), *marks(index, nodes)], strict=True):
                    copy = copy.replace(old.encode(), new.encode())
                copies[f"{folder}/{pod_name(index)}"] = copy
            await self.store.put(copies)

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
            return start(lifetime, name, script, environment=self.environment)
        flags = ["--kubeconfig", kubeconfig, "--listen", f"127.0.0.1:{free_port()}"]
        # Each run is killed, so the next would wait for its Lease. kube-scheduler holds none here.
        flags += ["--scheduler-name", "default-scheduler", "--leader-elect=false"]
        command = [sys.executable, "-m", "moorage", "run", *flags]
        process = start(lifetime, name, command, environment=self.environment)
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
            await asyncio.sleep(0.1)
        return changed

    async def check(self, case: Case, name: str) -> int:
        """Fail on a wrong placement, and return the number of Scheduled Events."""
        pods = await self.client.list(Pod, BACKLOG if case.pods == 1 else "")
        if name != LIMIT and (problems := broken_rules(pods)):
            raise MoorageError(f"{name} broke {len(problems)} rules: {problems[0]}")
        params = {"fieldSelector": "reason=Scheduled"}
        events = await self.client.request("GET", "/api/v1/events", params=params)
        return len(json.loads(events)["items"])

    async def count(self, path: str) -> int:
        page = json.loads(await self.client.request("GET", path, params={"limit": "1"}))
        return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)


def median(rounds: Sequence[Figures]) -> Figures:
    names = [field.name for field in fields(Figures)]
    return Figures(*(statistics.median(getattr(each, name) for each in rounds) for name in names))


def print_table(title: str, results: dict[str, Figures]) -> None:
    headings = (
        "pods/s",
        "with Events",
        "CPU/pod",
        "server",
        "start",
        "memory",
        "Events",
        "evicted",
    )
    forms = (
        "{:.0f}",
        "{:.0f}",
        "{:.2f} ms",
        "{:.2f} ms",
        "{:.2f} s",
        "{:.0f} MiB",
        *["{:.0f}"] * 2,
    )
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
    add("cases", nargs="*", default="all", choices=[*CASES, "all"])
    add("--nodes", type=int, default=5000)
    add("--pods", type=int, help="the backlog; by default 3,000, or 500 for preemption")
    add("--rounds", type=int, help="turns, of which medians are shown; by default 1, or 3 if short")
    add("--only", choices=[PEER, MOORAGE, LIMIT], help="skip the others")
    add("--profile", type=lambda text: Path(text).resolve(), help="write py-spy's stacks here")
    add("--json", action="store_true")
    options = parser.parse_args()
    asked = [options.cases] if isinstance(options.cases, str) else options.cases
    options.cases = list(CASES) if "all" in asked else asked
    return options


async def main(lifetime: Lifetime) -> None:
    options = parse_options()
    # A compaction every five minutes would fall into one scheduler's run and not the other's.
    flags = ["--etcd-compaction-interval=0"]
    plane = await start_control_plane(lifetime, flags=flags, use_path=False)
    store = Store(lifetime, plane.folder / "etcd:1")
    bench = Bench(plane, await plane.connect(lifetime), store, options)
    await concurrently(bench.manifests.apply, [*surroundings(), *map(node, range(options.nodes))])
    everyone = [options.only] if options.only else [PEER, MOORAGE, LIMIT]
    await bench.warm_up(everyone)
    report = {}
    for name in options.cases:
        names = [each for each in everyone if each != LIMIT or name == "plain"]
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
