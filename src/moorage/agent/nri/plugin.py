"""The NRI plugin: registers with the runtime, answers it, and keeps cpusets as they should be.

NRI fails open: if we are away or late, containers start on every CPU. So each new connection
begins by repairing everything, and real cpusets are read back all the time.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from moorage.agent.events import Events
from moorage.agent.nri.applying import Applier
from moorage.agent.nri.connection import CallError, Connection, decode
from moorage.agent.nri.containers import Containers
from moorage.agent.nri.frames import ProtocolError
from moorage.agent.nri.messages import CONTAINER_STOPPED, PLUGIN_SERVICE, Code, Event, nri
from moorage.agent.nri.records import (
    Container,
    Sandbox,
    read_container,
    read_cpu_milli,
    read_sandbox,
    write_resources,
    write_updates,
)
from moorage.agent.protos import Message
from moorage.agent.waking import Waker
from moorage.cpus.cpulist import parse_cpus
from moorage.cpus.request import Refusal
from moorage.kube.pacing import Backoff

log = logging.getLogger(__name__)

_NAME, _INDEX = "moorage", "40"
_REGISTER_SECONDS = 5.0
_SYNCHRONIZE_SECONDS = 60.0
# Of what we keep of the runtime's list: enough for 20,000 ordinary pods and containers.
MAX_LISTED_BYTES = 24 << 20
_BYTES_PER_OBJECT = 1024
_NOTIFICATIONS = (
    *(Event.RUN_POD_SANDBOX, Event.STOP_POD_SANDBOX, Event.REMOVE_POD_SANDBOX),
    *(Event.POST_START_CONTAINER, Event.REMOVE_CONTAINER),
)
_UNKNOWN = Sandbox("", "", "", "", {}, {}, "")


@dataclass
class _Listing:
    """The parts of Synchronize so far. A container may come before its pod."""

    sandboxes: dict[str, Sandbox] = field(default_factory=dict)
    containers: list[tuple[str, bool, Container]] = field(default_factory=list)
    """Each with the id of its sandbox, and whether it has stopped."""
    size_bytes: int = 0

    def count(self, *texts: str) -> None:
        self.size_bytes += _BYTES_PER_OBJECT + sum(map(len, texts))
        if self.size_bytes > MAX_LISTED_BYTES:
            raise ProtocolError(f"its list of containers is above {MAX_LISTED_BYTES >> 20} MiB")


class NriPlugin:
    def __init__(
        self,
        socket: Path,
        containers: Containers,
        applier: Applier,
        events: Events,
        reconcile_seconds: float,
        debug_keys: Collection[str],
    ) -> None:
        self.problem: str | None = "not connected to the runtime yet"
        self.synchronized = asyncio.Event()
        """Set while connected, once the runtime has told us of all its containers."""
        self.waker = Waker()
        self._socket = socket
        self._containers = containers
        self._applier = applier
        self._events = events
        self._reconcile_seconds = reconcile_seconds
        self._read_sandbox = partial(read_sandbox, debug_keys=debug_keys)
        self._listing = _Listing()
        self._backoff = Backoff(first=0.05, longest=2.0)
        self._methods: dict[str, tuple[Message, Callable[[Message], Awaitable[Message]]]] = {
            "Configure": (nri.ConfigureRequest, self._configure),
            "Synchronize": (nri.SynchronizeRequest, self._synchronize),
            "CreateContainer": (nri.ContainerRequest, self._create),
            "UpdateContainer": (nri.ContainerRequest, self._update),
            "StopContainer": (nri.ContainerRequest, self._stop),
            **{
                e.method: (nri.ContainerRequest, partial(self._notified, e)) for e in _NOTIFICATIONS
            },
            # Older runtimes send all notifications by this one method.
            "StateChange": (nri.StateChange, lambda change: self._notified(change.event, change)),
            "Shutdown": (nri.Empty, self._shutdown),
        }

    async def run(self) -> None:
        while True:
            try:
                await self._session()
            except* Exception as errors:
                error = errors.exceptions[0]
                expected = isinstance(error, OSError | ProtocolError | CallError)
                problem = f"NRI at {self._socket}: {getattr(error, 'strerror', None) or error}"
                if problem != self.problem:
                    log.warning("%s; trying again", problem, exc_info=None if expected else error)
                self.problem = problem
            self.synchronized.clear()
            await self._backoff.sleep()

    async def _session(self) -> None:
        reader, writer = await asyncio.open_unix_connection(str(self._socket))
        self._listing = _Listing()
        connection = Connection(reader, writer)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(connection.serve(self._handle))
                registration = nri.Registration(plugin_name=_NAME, plugin_idx=_INDEX)
                await connection.register(registration, _REGISTER_SECONDS)
                try:
                    await asyncio.wait_for(self.synchronized.wait(), _SYNCHRONIZE_SECONDS)
                except TimeoutError:
                    raise ProtocolError("the runtime never listed its containers") from None
                await self._reconcile()
        finally:
            writer.transport.abort()

    async def _reconcile(self) -> None:
        containers, clock = self._containers, asyncio.get_running_loop().time
        next_check = clock() + self._reconcile_seconds
        while True:
            await self.waker.wait(next_check - clock())
            await containers.settle()
            if clock() >= next_check:
                next_check = clock() + self._reconcile_seconds
                self._backoff.reset()
                self._applier.read_back()
            await self._applier.write_changes()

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
        except ProtocolError:
            raise
        except Exception as error:
            # Crashing would let this container, and all that follow, start on every CPU.
            log.exception("%s failed", request.method)
            raise CallError(Code.INTERNAL, f"{request.method} failed: {error}") from None

    async def _configure(self, request: Message) -> Message:
        log.info("connected to %s %s", request.runtime_name, request.runtime_version)
        return nri.ConfigureResponse(events=sum(1 << event - 1 for event in Event))

    async def _synchronize(self, request: Message) -> Message:
        self._list(request)
        if request.more:
            return nri.SynchronizeResponse(more=True)
        listing, self._listing = self._listing, _Listing()
        live: list[Container] = []
        exited: list[Container] = []
        for sandbox_id, stopped, container in listing.containers:
            if sandbox := listing.sandboxes.get(sandbox_id):
                container.sandbox = sandbox
                (exited if stopped else live).append(container)
        await self._containers.synchronize(listing.sandboxes.values(), live, exited)
        log.info("synchronized %d running containers", len(live))
        self.problem = None
        self.synchronized.set()
        self.waker.wake()
        return write_updates(self._applier.take_updates())

    def _list(self, request: Message) -> None:
        listing = self._listing
        for pod in request.pods:
            sandbox = listing.sandboxes[pod.id] = self._read_sandbox(pod)
            listing.count(repr(sandbox))
        for each in request.containers:
            container = read_container(_UNKNOWN, each)
            with contextlib.suppress(ValueError):
                container.applied = parse_cpus(each.linux.resources.cpu.cpus)
            listing.containers.append(
                (each.pod_sandbox_id, each.state == CONTAINER_STOPPED, container)
            )
            listing.count(each.pod_sandbox_id, repr(container))

    async def _create(self, request: Message) -> Message:
        container = read_container(self._read_sandbox(request.pod), request.container)
        await self._admit(container)
        self._applier.limit_by_default(container)
        updates = self._applier.take_updates()
        others = write_updates(each for each in updates if each.container is not container)
        response = nri.CreateResponse(update=others.update)
        for update in updates:
            if update.container is container:
                write_resources(response.adjust.linux.resources, update)
        return response

    async def _update(self, request: Message) -> Message:
        """An in-place resize."""
        if known := self._containers.live.get(request.container.id):
            cpu_milli = read_cpu_milli(request.linux_resources.cpu) or known.cpu_milli
            await self._admit(
                replace(known, cpu_milli=cpu_milli, applied=None, extras_applied=None)
            )
        return write_updates(self._applier.take_updates())

    async def _admit(self, container: Container) -> None:
        if not self.synchronized.is_set():
            raise Refusal(Refusal.OTHER, "the agent does not know the running containers yet")
        if not (container.id and container.name and container.sandbox.uid):
            raise CallError(Code.INVALID_ARGUMENT, "the container or its pod is not named")
        try:
            await self._containers.admit(container)
        except Refusal:
            raise
        except Exception as error:
            self._events.failed(container.sandbox, error)
            raise CallError(Code.INTERNAL, f"cannot admit {container}: {error!r}") from None

    async def _stop(self, request: Message) -> Message:
        self._containers.stopped(request.container.id)
        self.waker.wake()
        return nri.Updates()

    async def _notified(self, event: int, request: Message) -> Message:
        containers = self._containers
        if not self.synchronized.is_set():
            return nri.Empty()
        if event == Event.RUN_POD_SANDBOX:
            containers.sandbox_started(self._read_sandbox(request.pod))
        elif event in (Event.STOP_POD_SANDBOX, Event.REMOVE_POD_SANDBOX):
            await containers.sandbox_stopped(request.pod.id)
        elif event == Event.REMOVE_CONTAINER:
            containers.stopped(request.container.id)
        elif event == Event.POST_START_CONTAINER and request.container.id in containers.live:
            # The runtime drops updates for a container that it is still creating, and those that
            # it made for this one's sake may have failed, or undone a later write of ours.
            self._applier.read_back()
        self.waker.wake()
        return nri.Empty()

    async def _shutdown(self, request: Message) -> Message:
        return nri.Empty()
