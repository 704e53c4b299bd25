"""What `moorage sandbox` starts."""

import asyncio
import json
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from moorage.kube.client import Manifest
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError, MoorageError
from moorage.objects.node import ZONE
from moorage.sandbox import demo
from moorage.sandbox.control_plane import (
    CONTEXT,
    START_TIMEOUT_SECONDS,
    ControlPlane,
    start_control_plane,
)
from moorage.sandbox.manifests import Manifests, concurrently
from moorage.sandbox.nodes import GPU, NODES_PER_RACK, RACK, PretendKubelet, pretend_node
from moorage.sandbox.processes import Process
from moorage.web.server import Address

_ZONES = "abc"
_CPU_NODE = {"cpu": "32", "memory": "128Gi"}
_GPU_NODE = {"cpu": "96", "memory": "768Gi", GPU: "8"}
_LEAST_DEMO_GPU_NODES = 4


@dataclass(frozen=True)
class Options:
    cpu_nodes: int
    gpu_nodes: int
    port: int
    kubeconfig: Path | None
    controllers: bool
    kube_scheduler: bool
    use_path: bool
    demo: bool
    listen: str


@dataclass(frozen=True)
class Sandbox:
    """How to reach a sandbox; also the command's JSON."""

    server: str
    kubeconfig: str
    kubectl: str
    logs: str
    nodes: int
    moorage: str | None


async def start_sandbox(lifetime: Lifetime, options: Options) -> Sandbox:
    """Start everything. If one of the programs later exits, `lifetime` fails."""
    _check(options)
    plane = await start_control_plane(lifetime, port=options.port, use_path=options.use_path)
    client = await plane.connect(lifetime)
    nodes = [
        *_nodes("cpu", options.cpu_nodes, _CPU_NODE),
        *_nodes("gpu", options.gpu_nodes, _GPU_NODE),
    ]
    await concurrently(Manifests(client).apply, nodes)
    await PretendKubelet(client).start(lifetime)
    processes, moorage_url = list(plane.servers), None
    if options.controllers:
        processes.append(await plane.start_controller_manager(lifetime))
    if options.kube_scheduler:
        gates = await plane.device_gates("kube-scheduler")
        processes.append(await plane.start_kube_scheduler(lifetime, flags=gates))
    if options.demo:
        cpus = sum(int(node["status"]["capacity"]["cpu"]) for node in nodes)
        gpus = options.gpu_nodes * int(_GPU_NODE[GPU])
        await demo.Demo(client).start(lifetime, cpus=cpus, gpus=gpus)
        moorage_url = f"http://{options.listen}"
        processes.append(await _start_moorage(lifetime, plane, options.listen))
    lifetime.spawn("check on the sandbox's programs", _supervise(processes))
    return Sandbox(
        server=plane.url,
        kubeconfig=str(_publish(lifetime, plane, options.kubeconfig)),
        kubectl=str(await plane.program("kubectl")),
        logs=str(plane.folder),
        nodes=len(nodes),
        moorage=moorage_url,
    )


def _check(options: Options) -> None:
    if options.demo and options.gpu_nodes < _LEAST_DEMO_GPU_NODES:
        raise InputError(f"--demo needs --gpu-nodes of at least {_LEAST_DEMO_GPU_NODES}")
    if options.demo:
        _check_free("--listen", Address.parse(options.listen))
    if options.port:
        _check_free("--port", Address("127.0.0.1", options.port))
    if (file := options.kubeconfig) is None:
        return
    if not file.parent.is_dir():
        raise InputError(f"--write-kubeconfig: there is no folder {file.parent}")
    if file.exists() and not _is_only_a_sandbox_kubeconfig(file):
        raise InputError(f"--write-kubeconfig: {file} exists and would be lost; name a new file")


def _check_free(flag: str, address: Address) -> None:
    """Before starting, lest we take another program's answers on that port for our own."""
    if not address.port:
        raise InputError(f"{flag} needs a port other than 0")
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        socket.create_server(address, family=family).close()
    except OSError as error:
        why = (error.strerror or "").partition(" (")[0]
        raise MoorageError(f"cannot listen on {address}: {why}; change {flag}") from error


def _is_only_a_sandbox_kubeconfig(file: Path) -> bool:
    """One that a killed sandbox left. kubectl rewrites a file as YAML when it adds to it."""
    try:
        return [each["name"] for each in json.loads(file.read_bytes())["contexts"]] == [CONTEXT]
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _publish(lifetime: Lifetime, plane: ControlPlane, file: Path | None) -> Path:
    if file is None:
        return plane.kubeconfig
    text = plane.kubeconfig_text()
    try:
        file.unlink(missing_ok=True)
        file.touch(mode=0o600, exist_ok=False)
        file.write_text(text)
    except OSError as error:
        raise MoorageError(f"cannot write {file}: {error.strerror}") from error

    def remove_if_unchanged() -> None:
        if file.exists() and file.read_text() == text:
            file.unlink()

    lifetime.defer("kubeconfig", remove_if_unchanged)
    return file.resolve()


def _nodes(prefix: str, count: int, allocatable: dict[str, str]) -> list[Manifest]:
    def labels(index: int) -> dict[str, str]:
        rack = index // NODES_PER_RACK
        return {RACK: f"{prefix}-rack-{rack}", ZONE: f"zone-{_ZONES[rack % len(_ZONES)]}"}

    return [pretend_node(f"{prefix}-{i}", allocatable, labels(i)) for i in range(count)]


async def _start_moorage(lifetime: Lifetime, plane: ControlPlane, listen: str) -> Process:
    flags = ["--kubeconfig", str(plane.kubeconfig), "--namespace", demo.NAMESPACE]
    flags += ["--history", f"sqlite:///{plane.folder / 'history.db'}"]
    # Losing the Lease would end the demo, and a busy laptop can stall for longer than is usual.
    flags += ["--leader-elect-lease-duration=5m", "--leader-elect-renew-deadline=4m"]
    command = [sys.executable, "-m", "moorage", "run", *flags, "--listen", listen]
    process = plane.processes.start(lifetime, "moorage", command)
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while not await _is_ready(listen):
        process.check()
        if time.monotonic() > deadline:
            raise MoorageError("moorage run did not get ready")
        await asyncio.sleep(0.1)
    return process


async def _is_ready(listen: str) -> bool:
    try:
        timeout = aiohttp.ClientTimeout(total=2)
        async with aiohttp.request("GET", f"http://{listen}/readyz", timeout=timeout) as answer:
            return answer.ok
    except (aiohttp.ClientError, TimeoutError):
        return False


async def _supervise(processes: Sequence[Process]) -> None:
    while True:
        for process in processes:
            process.check()
        await asyncio.sleep(0.5)
