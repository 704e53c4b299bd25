"""The NRI plugin: registers with the runtime, answers it, and keeps cpusets as they should be.

NRI fails open: if we are away or late, containers start on every CPU. So each new connection
begins by repairing everything, and real cpusets are read back all the time.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from pathlib import Path

from moorage.agent.nri.connection import CallError, Connection, decode
from moorage.agent.nri.containers import Container, Containers, Sandbox, Update
from moorage.agent.nri.frames import ProtocolError
from moorage.agent.nri.messages import CONTAINER_STOPPED, PLUGIN_SERVICE, Code, Event, nri
from moorage.agent.protos import Message
from moorage.agent.waking import Waker
from moorage.cpus.cpulist import format_cpus, parse_cpus
from moorage.cpus.request import Refusal
from moorage.kube.pacing import Backoff

log = logging.getLogger(__name__)

_NAME, _INDEX = "moorage", "40"
_REGISTER_SECONDS = 5.0
_SYNCHRONIZE_SECONDS = 60.0
# The runtime takes some tens of milliseconds for each container.
_UPDATE_SECONDS = 60.0
_FEWEST_SHARES, _MOST_SHARES = 2, 262144


class NriPlugin:
    def __init__(self, socket: Path, containers: Containers, reconcile_seconds: float) -> None:
        self.problem: str | None = "not connected to the runtime yet"
        self.synchronized = asyncio.Event()
        """Set while connected, once the runtime has told us of all its containers."""
        self.waker = Waker()
        self._socket = socket
        self._containers = containers
        self._reconcile_seconds = reconcile_seconds
        self._listed = nri.SynchronizeRequest()
        self._backoff = Backoff(first=0.05, longest=2.0)
        self._methods: dict[str, tuple[Message, Callable[[Message], Awaitable[Message]]]] = {
            "Configure": (nri.ConfigureRequest, self._configure),
            "Synchronize": (nri.SynchronizeRequest, self._synchronize),
            "CreateContainer": (nri.ContainerRequest, self._create),
            "UpdateContainer": (nri.ContainerRequest, self._update),
            "StopContainer": (nri.ContainerRequest, self._stop),
            "StateChange": (nri.StateChange, self._state_change),
            "Shutdown": (nri.Empty, self._shutdown),
        }

    async def run(self) -> None:
        while True:
            try:
                await self._session()
            except* (OSError, ProtocolError, CallError) as errors:
                error = errors.exceptions[0]
                problem = f"NRI at {self._socket}: {getattr(error, 'strerror', None) or error}"
                if problem != self.problem:
                    log.warning("%s; trying again", problem)
                self.problem = problem
            self.synchronized.clear()
            await self._backoff.sleep()

    async def _session(self) -> None:
        reader, writer = await asyncio.open_unix_connection(str(self._socket))
        self._listed = nri.SynchronizeRequest()
        connection = Connection(reader, writer)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(connection.serve(self._handle))
                registration = nri.Registration(plugin_name=_NAME, plugin_idx=_INDEX)
                await connection.call("RegisterPlugin", registration, _REGISTER_SECONDS)
                try:
                    await asyncio.wait_for(self.synchronized.wait(), _SYNCHRONIZE_SECONDS)
                except TimeoutError:
                    raise ProtocolError("the runtime never listed its containers") from None
                await self._reconcile(connection)
        finally:
            writer.close()

    async def _reconcile(self, connection: Connection) -> None:
        containers, clock = self._containers, asyncio.get_running_loop().time
        next_check = clock() + self._reconcile_seconds
        while True:
            await self.waker.wait(next_check - clock())
            await containers.settle()
            if clock() >= next_check:
                next_check = clock() + self._reconcile_seconds
                self._backoff.reset()
                containers.read_back(containers.live.values())
            while updates := containers.take_updates():
                try:
                    await connection.call("UpdateContainers", _updates(updates), _UPDATE_SECONDS)
                except CallError as error:
                    log.warning("%s", error)
                    for update in updates:
                        update.container.applied = None
                    break
                # An answer of ours may have overtaken this call, which then undid it.
                for update in updates:
                    if update.container.applied != update.cpus:
                        update.container.applied = None

    async def _handle(self, request: Message) -> Message:
        if request.service != PLUGIN_SERVICE or request.method not in self._methods:
            raise CallError(Code.UNIMPLEMENTED, f"no method {request.method[:80]}")
        kind, handle = self._methods[request.method]
        try:
            return await handle(decode(kind, request.payload))
        except Refusal as refusal:
            raise CallError(Code.RESOURCE_EXHAUSTED, str(refusal)) from None
        except CallError as error:
            log.warning("the runtime's call of %s: %s", request.method, error)
            raise
        except Exception as error:
            # Crashing would let this container, and all that follow, start on every CPU.
            log.exception("%s failed", request.method)
            raise CallError(Code.INTERNAL, f"{request.method} failed: {error}") from None

    async def _configure(self, request: Message) -> Message:
        log.info("connected to %s %s", request.runtime_name, request.runtime_version)
        return nri.ConfigureResponse(events=sum(1 << event - 1 for event in Event))

    async def _synchronize(self, request: Message) -> Message:
        self._listed.MergeFrom(request)
        if request.more:
            return nri.SynchronizeResponse(more=True)
        listed, self._listed = self._listed, nri.SynchronizeRequest()
        sandboxes = {pod.id: _sandbox(pod) for pod in listed.pods}
        live: list[Container] = []
        exited: list[Container] = []
        for each in listed.containers:
            if sandbox := sandboxes.get(each.pod_sandbox_id):
                container = _container(sandbox, each)
                with contextlib.suppress(ValueError):
                    container.applied = parse_cpus(each.linux.resources.cpu.cpus)
                (exited if each.state == CONTAINER_STOPPED else live).append(container)
        await self._containers.synchronize(sandboxes.values(), live, exited)
        log.info("synchronized %d running containers", len(live))
        self.problem = None
        self.synchronized.set()
        self.waker.wake()
        return _updates(self._containers.take_updates())

    async def _create(self, request: Message) -> Message:
        container = _container(_sandbox(request.pod), request.container)
        await self._admit(container)
        updates = self._containers.take_updates()
        response = nri.CreateResponse(
            update=_updates(each for each in updates if each.container is not container).update
        )
        for update in updates:
            if update.container is container:
                _fill(response.adjust.linux.resources, update)
        return response

    async def _update(self, request: Message) -> Message:
        """An in-place resize."""
        if known := self._containers.live.get(request.container.id):
            cpu_milli = _cpu_milli(request.linux_resources.cpu) or known.cpu_milli
            await self._admit(replace(known, cpu_milli=cpu_milli, applied=None))
        return _updates(self._containers.take_updates())

    async def _admit(self, container: Container) -> None:
        if not self.synchronized.is_set():
            raise Refusal(Refusal.OTHER, "the agent does not know the running containers yet")
        if not (container.id and container.name and container.sandbox.uid):
            raise CallError(Code.INVALID_ARGUMENT, "the container or its pod is not named")
        await self._containers.admit(container)

    async def _stop(self, request: Message) -> Message:
        self._containers.stopped(request.container.id)
        self.waker.wake()
        return nri.Updates()

    async def _state_change(self, request: Message) -> Message:
        containers = self._containers
        if not self.synchronized.is_set():
            return nri.Empty()
        if request.event == Event.RUN_POD_SANDBOX:
            containers.sandbox_started(_sandbox(request.pod))
        elif request.event in (Event.STOP_POD_SANDBOX, Event.REMOVE_POD_SANDBOX):
            await containers.sandbox_stopped(request.pod.id)
        elif request.event == Event.REMOVE_CONTAINER:
            containers.stopped(request.container.id)
        elif (
            request.event == Event.POST_START_CONTAINER and request.container.id in containers.live
        ):
            # The runtime drops updates for a container that it is still creating.
            containers.read_back([containers.live[request.container.id]])
        self.waker.wake()
        return nri.Empty()

    async def _shutdown(self, request: Message) -> Message:
        return nri.Empty()


def _sandbox(pod: Message) -> Sandbox:
    annotations = dict(pod.annotations)
    return Sandbox(pod.id, pod.uid, pod.namespace, pod.name, annotations, pod.linux.cgroup_parent)


def _container(sandbox: Sandbox, container: Message) -> Container:
    cpu_milli = _cpu_milli(container.linux.resources.cpu)
    return Container(container.id, sandbox, container.name, cpu_milli, container.linux.cgroups_path)


def _cpu_milli(cpu: Message) -> int | None:
    """The request, which kubelet turns into 1024 shares for each CPU, within limits."""
    shares: int = cpu.shares.value
    if shares >= _MOST_SHARES and cpu.quota.value > 0 and cpu.period.value:
        return int(cpu.quota.value * 1000 // cpu.period.value)
    return -(-shares * 1000 // 1024) if shares > _FEWEST_SHARES else None


def _fill(resources: Message, update: Update) -> None:
    resources.cpu.cpus = format_cpus(update.cpus)
    if update.lift_quota:
        resources.cpu.quota.value = -1


def _updates(updates: Iterable[Update]) -> Message:
    """Fits the answer to Synchronize too. A container may have just exited, so none must fail."""
    message = nri.Updates()
    for update in updates:
        added = message.update.add(container_id=update.container.id, ignore_failure=True)
        _fill(added.linux.resources, update)
    return message
