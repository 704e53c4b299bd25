"""A stand-in for containerd and kubelet: NRI on a socket, and cgroups as plain files."""

import asyncio
import contextlib
import os
import shutil
import tempfile
import time
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from moorage.agent.nri.frames import (
    CALLS_TO_PLUGIN,
    CALLS_TO_RUNTIME,
    REQUEST,
    RESPONSE,
    Frame,
    FrameReader,
)
from moorage.agent.nri.messages import CONTAINER_STOPPED, PLUGIN_SERVICE, Event, nri, ttrpc
from tests.support.machines import CPU, write_files

_METHODS = {
    Event.RUN_POD_SANDBOX: "RunPodSandbox",
    Event.STOP_POD_SANDBOX: "StopPodSandbox",
    Event.POST_START_CONTAINER: "PostStartContainer",
}


class Refused(Exception):
    pass


@dataclass
class Runtime:
    """Containers are known as `pod/container`. A pod's UID is its name unless given."""

    folder: Path
    sysfs: dict
    cgroup_version: int = 1
    kubepods: str = "/kubepods"
    state_change: bool = False
    """Whether it sends notifications as older runtimes do."""
    pods: dict = field(default_factory=dict)
    containers: dict = field(default_factory=dict)
    synchronizations: int = 0
    writer: asyncio.StreamWriter | None = None

    async def start(self, lifetime):
        # A socket's path is limited to about a hundred bytes.
        self.sockets = Path(tempfile.mkdtemp(prefix="nri"))
        lifetime.defer("sockets", lambda: shutil.rmtree(self.sockets))
        write_files(self.folder / "sys", self.sysfs)
        write_files(self.folder / "cgroup", {"cgroup.controllers": ""} if self._unified else {})
        self._lifetime, self._answers, self._streams = lifetime, {}, count(1, 2)
        self._turn, self._counters = asyncio.Lock(), {}
        server = await asyncio.start_unix_server(self._serve, self.sockets / "nri.sock")
        lifetime.defer("runtime", server.close)
        lifetime.defer("connection", self.disconnect)
        return self

    @property
    def flags(self):
        """Those that keep an agent away from the machine that runs the test."""
        return {
            "nri_socket": self.sockets / "nri.sock",
            "sysfs": self.folder / "sys",
            "procfs": self.folder / "proc",
            "cgroup_root": self.folder / "cgroup",
            "qrm_state_dir": self.folder / "state",
            "kubelet_root_dir": self.folder / "kubelet",
            "listen": "127.0.0.1:0",
        }

    @property
    def arguments(self):
        return [f"--{name.replace('_', '-')}={value}" for name, value in self.flags.items()]

    @property
    def _unified(self):
        return self.cgroup_version == 2

    def cgroup(self, controller, path):
        return self.folder / "cgroup" / ("" if self._unified else controller) / path.lstrip("/")

    def cpuset_file(self, key):
        return self.cgroup("cpuset", self.containers[key].linux.cgroups_path) / "cpuset.cpus"

    def cpus(self):
        """What each running container's cgroup says."""
        running = (k for k, each in self.containers.items() if each.state != CONTAINER_STOPPED)
        return {key: self.read(key, "cpuset.cpus") for key in running}

    def read(self, key, name):
        """The kernel's files are never seen empty in the middle of a write, as plain ones are."""
        file = self.cgroup(name.partition(".")[0], self.containers[key].linux.cgroups_path) / name
        deadline = time.monotonic() + 10
        while not (text := file.read_text()):
            assert time.monotonic() < deadline, f"{file} stays empty"
        return text

    def resources(self, key):
        return self.containers[key].linux.resources

    def use(self, pod, cpu_seconds=0, gib=0, *, node=0, stalled_seconds=0):
        """Add to the CPU time of a pod, or of a cgroup given by its path, and set its memory."""
        path = pod if pod.startswith("/") else self.pods[pod].linux.cgroup_parent
        used, stalled = self._counters.get(path, (0, 0))
        used, stalled = self._counters[path] = used + cpu_seconds, stalled + stalled_seconds
        size, cache = int(gib * 2**30), 1 << 30
        if self._unified:
            pressure = f"some avg10=0.00 avg60=0.00 avg300=0.00 total={stalled * 1e6:.0f}\n"
            files = {
                "cpu.stat": f"usage_usec {used * 1e6:.0f}\nuser_usec 0\n",
                "cpu.pressure": pressure,
                "memory.current": f"{size + cache}\n",
                "memory.stat": f"anon {size}\ninactive_file {cache}\n",
                "memory.numa_stat": f"anon N{1 - node}=0 N{node}={size}\nfile N0={cache} N1=0\n",
            }
        else:
            pages = size // os.sysconf("SC_PAGE_SIZE")
            files = {
                "cpuacct.usage": f"{used * 1e9:.0f}\n",
                "memory.usage_in_bytes": f"{size + cache}\n",
                "memory.stat": f"inactive_file 0\ntotal_inactive_file {cache}\n",
                "memory.numa_stat": f"anon=0 N0=0\nhierarchical_anon={pages} N{node}={pages}\n",
            }
        for name, text in files.items():
            write_files(self.cgroup(name.partition(".")[0], path), {name: text})

    async def add_pod(
        self, name, qos="", annotations=None, labels=None, uid=None, namespace="default"
    ):
        """`qos` is `burstable`, `besteffort`, or nothing for Guaranteed."""
        pod = self.pods[name] = nri.Pod(
            id=f"sandbox-{name}", name=name, uid=uid or name, namespace=namespace
        )
        for target, texts in ((pod.annotations, annotations), (pod.labels, labels)):
            target.update(
                {k: v if type(v) is bytes else v.encode() for k, v in (texts or {}).items()}
            )
        pod.linux.cgroup_parent = str(Path(self.kubepods, qos, f"pod{pod.uid}"))
        quota = {"cpu.max": "100000 100000"} if self._unified else {"cpu.cfs_quota_us": "100000"}
        weight = {"cpu.weight": "1"} if self._unified else {"cpu.shares": "2"}
        write_files(self.cgroup("cpu", pod.linux.cgroup_parent), quota | weight)
        await self._notify(Event.RUN_POD_SANDBOX, pod)

    async def run(self, key, cpus=0, *, env=(), devices=(), **pod_fields):
        """Create and start a container, and its pod if need be. Returns its CPUs."""
        pod_name, name = key.split("/")
        if pod_name not in self.pods:
            await self.add_pod(pod_name, **{"qos": "" if cpus else "besteffort", **pod_fields})
        pod = self.pods[pod_name]
        container = nri.Container(id=key, pod_sandbox_id=pod.id, name=name, state=3)
        container.linux.cgroups_path = f"{pod.linux.cgroup_parent}/{name}"
        container.linux.resources.cpu.shares.value = max(2, int(cpus * 1024))
        container.env.extend(env)
        for major, minor in devices:
            container.linux.devices.add(type="c", major=major, minor=minor)
        async with self._turn:
            request = nri.ContainerRequest(pod=pod, container=container)
            response = nri.CreateResponse.FromString(await self.call("CreateContainer", request))
            self.containers[key] = container
            self.cpuset_file(key).parent.mkdir(parents=True, exist_ok=True)
            self.cpuset_file(key).write_text(self.sysfs[f"{CPU}/online"].strip())
            self.cpuset_file(key).with_name("cpuset.mems").write_text("")
            self._apply(key, response.adjust.linux.resources)
            self._apply_updates(response)
        await self._notify(Event.POST_START_CONTAINER, pod, container)
        return self.read(key, "cpuset.cpus")

    async def resize(self, key, cpus):
        request = nri.ContainerRequest(container=self.containers[key])
        request.linux_resources.cpu.shares.value = int(cpus * 1024)
        self._apply_updates(nri.Updates.FromString(await self.call("UpdateContainer", request)))

    async def exit(self, key):
        self.containers[key].state = CONTAINER_STOPPED
        await self.call("StopContainer", nri.ContainerRequest(container=self.containers[key]))

    async def remove_pod(self, name, *, report=True):
        for key in [key for key in self.containers if key.startswith(f"{name}/")]:
            await self.exit(key)
            del self.containers[key]
        pod = self.pods.pop(name)
        if report:
            await self._notify(Event.STOP_POD_SANDBOX, pod)
        shutil.rmtree(self.cgroup("cpu", pod.linux.cgroup_parent))

    def disconnect(self):
        if self.writer:
            self.writer.close()
        self.writer = None

    async def call(self, method, message):
        """The answer's payload. As NRI fails open, that is empty if no plugin is there."""
        if self.writer is None:
            return b""
        payload = message if isinstance(message, bytes) else message.SerializeToString()
        request = ttrpc.Request(service=PLUGIN_SERVICE, method=method, payload=payload)
        stream = next(self._streams)
        answer = self._answers[stream] = asyncio.get_running_loop().create_future()
        self.writer.write(
            Frame(CALLS_TO_PLUGIN, stream, REQUEST, request.SerializeToString()).encode()
        )
        response = ttrpc.Response.FromString(await asyncio.wait_for(answer, 30))
        if response.status.code:
            raise Refused(f"{response.status.code} {response.status.message}")
        return response.payload

    async def _notify(self, event, pod, container=None):
        if self.state_change:
            change = nri.StateChange(event=event, pod=pod, container=container)
            await self.call("StateChange", change)
        else:
            await self.call(_METHODS[event], nri.ContainerRequest(pod=pod, container=container))

    async def _serve(self, reader, writer):
        frames = FrameReader(serving=CALLS_TO_RUNTIME)
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                for frame in frames.feed(data):
                    if frame.connection == CALLS_TO_PLUGIN:
                        self._answers.pop(frame.stream).set_result(frame.body)
                    else:
                        self._lifetime.spawn("call", self._answer(frame, writer))
        if self.writer is writer:
            self.writer = None
            while self._answers:
                self._answers.popitem()[1].set_exception(ConnectionResetError())
        writer.close()

    async def _answer(self, frame, writer):
        request = ttrpc.Request.FromString(frame.body)
        assert request.method == "RegisterPlugin", "any other call can deadlock containerd"
        async with self._turn:
            writer.write(Frame(CALLS_TO_RUNTIME, frame.stream, RESPONSE, b"").encode())
            self.writer = writer
            with contextlib.suppress(ConnectionError):
                await self._synchronize()

    async def _synchronize(self):
        await self.call("Configure", nri.ConfigureRequest(runtime_name="stand-in"))
        first = nri.SynchronizeRequest(pods=self.pods.values(), more=True)
        assert await self.call("Synchronize", first) == b"\x10\x01"  # more, and no updates
        last = nri.SynchronizeRequest(containers=self.containers.values())
        self._apply_updates(nri.Updates.FromString(await self.call("Synchronize", last)))
        self.synchronizations += 1

    def _apply_updates(self, message):
        for update in message.update:
            if update.container_id in self.containers:
                self._apply(update.container_id, update.linux.resources)

    def _apply(self, key, resources):
        """Like containerd, it applies its whole record, not only what changed."""
        self.containers[key].linux.resources.MergeFrom(resources)
        cpu, memory = self.resources(key).cpu, self.resources(key).memory.limit.value
        quota = cpu.quota.value if cpu.quota.value > 0 else None
        if self._unified:
            files = {"cpu.max": f"{quota or 'max'} 100000", "memory.max": memory or "max"}
        else:
            files = {
                "cpu.shares": cpu.shares.value,
                "cpu.cfs_quota_us": quota or -1,
                "memory.limit_in_bytes": memory or 2**63 - 4096,
            }
        for name, value in (files | {"cpuset.cpus": cpu.cpus, "cpuset.mems": cpu.mems}).items():
            if value:
                path = self.containers[key].linux.cgroups_path
                write_files(self.cgroup(name.partition(".")[0], path), {name: str(value)})
