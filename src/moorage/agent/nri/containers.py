"""The runtime's pods and containers, and the decisions that their comings and goings call for."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from moorage.agent.allocator import Allocator
from moorage.agent.cgroups import Cgroups
from moorage.agent.devices import DeviceLocator
from moorage.agent.events import Events
from moorage.agent.nri.records import Container, Sandbox
from moorage.agent.pods import Pods
from moorage.cpus.batch import Limits, limits_of
from moorage.cpus.cpulist import Cpus, format_cpus
from moorage.cpus.formats import with_promise
from moorage.cpus.policy import new_entry
from moorage.cpus.request import ContainerRequest, Kind, PodRequest, Refusal, containers_of
from moorage.cpus.state import Entry, State

log = logging.getLogger(__name__)


class Containers:
    def __init__(
        self,
        allocator: Allocator,
        pods: Pods,
        cgroups: Cgroups,
        devices: DeviceLocator,
        events: Events,
    ) -> None:
        self.live: dict[str, Container] = {}
        """Created and not yet stopped, by id."""
        self._allocator = allocator
        self._policy = allocator.policy
        self._pods = pods
        self._cgroups = cgroups
        self._devices = devices
        self._events = events
        self._sandboxes: dict[str, Sandbox] = {}
        self._exited: dict[str, set[str]] = defaultdict(set)

    def pod_cgroups(self) -> dict[str, str]:
        """Of the pods that have a live container, by UID."""
        return {each.sandbox.uid: each.sandbox.cgroup for each in self.live.values()}

    async def synchronize(
        self, sandboxes: Iterable[Sandbox], live: list[Container], exited: Iterable[Container]
    ) -> None:
        """Start again from the runtime's list. It ran containers without us while we were away."""
        self._sandboxes = {sandbox.id: sandbox for sandbox in sandboxes}
        self.live = {c.id: c for c in live if self._allocator.manages(c.sandbox.annotations)}
        self._exited.clear()
        for container in exited:
            self._exited[container.sandbox.uid].add(container.name)
        await self._allocator.decide(self._adopt, in_use=True)
        await self.settle()
        for container in self.live.values():
            container.applied = None

    def sandbox_started(self, sandbox: Sandbox) -> None:
        self._sandboxes[sandbox.id] = sandbox

    async def sandbox_stopped(self, sandbox_id: str) -> None:
        self._sandboxes.pop(sandbox_id, None)
        self.live = {c.id: c for c in self.live.values() if c.sandbox.id != sandbox_id}
        await self._allocator.decide(self._without_ended)

    async def admit(self, container: Container) -> None:
        """For a container that is being created or resized. Raises Refusal."""
        if not self._allocator.manages(container.sandbox.annotations):
            return
        self.sandbox_started(container.sandbox)
        container.device_nodes = self._devices.locate(container.devices)
        pod, finished = self._request(container, self._allocator.state)
        with_spec = self._learn_limits(container)
        await self._allocator.admit(pod, finished | self._misplaced(container, pod))
        container.judged_with_spec = with_spec
        self.live[container.id] = container

    def stopped(self, container_id: str) -> None:
        if container := self.live.pop(container_id, None):
            self._exited[container.sandbox.uid].add(container.name)

    async def settle(self) -> None:
        """Judge the running containers that were refused, or of which more is known by now."""
        judged: list[tuple[Container, bool]] = []

        def judge_all(state: State) -> State:
            state = self._without_ended(state)
            if not (due := self._due(state)):
                return state
            # What runs already is counted first, so that no pod is pinned at its expense.
            for container in due:
                with self._events.guard(container.sandbox):
                    state = self._counted(state, container)
            state = self._policy.relieve(state)
            for container in {each.id: each for each in due + self._due(state)}.values():
                with self._events.guard(container.sandbox):
                    state = self._readmitted(state, container)
                    judged.append((container, self._learn_limits(container)))
            return state

        with contextlib.suppress(Refusal):  # the checkpoint cannot be written, which is logged
            await self._allocator.decide(judge_all)
            for container, with_spec in judged:
                container.judged_with_spec = with_spec

    def _due(self, state: State) -> list[Container]:
        return [each for each in self.live.values() if self._is_due(each, state)]

    def _is_due(self, container: Container, state: State) -> bool:
        entry = entry_of(state, container)
        if entry is None or entry.refused:
            return True
        if container.sandbox.uid in self._pods.known:
            return not container.judged_with_spec
        # An entry from the checkpoint knows more than the runtime does, so wait for the spec.
        return container.judged_with_spec is None and not self._pods.awaited

    def _counted(self, state: State, container: Container) -> State:
        """Give a running container an entry in a pool, whether or not there is room."""
        pod, finished = self._request(container, state)
        state = state.without_containers(pod.uid, finished)
        with contextlib.suppress(Refusal):
            if not (self._policy.pins(pod) or state.held_by(pod.uid)):
                return state.with_entries(self._policy.pooled(pod))
        if entry_of(state, container):
            return state
        own = next((each for each in pod.containers if each.name == container.name), None)
        entry = new_entry(pod, own or ContainerRequest(container.name, 0))
        return state.with_entries([replace(entry, refused=True)])

    def _readmitted(self, state: State, container: Container) -> State:
        try:
            return self._policy.admit(state, self._request(container, state)[0])
        except Refusal as refusal:
            entry = state.of_pod(container.sandbox.uid)[container.name]
            where = f"has CPUs {format_cpus(entry.cpus)}" if entry.cpus else "runs on shared CPUs"
            message = f"container {container.name} {where} for now: {refusal}"
            self._events.warn(container.sandbox, refusal.reason, message)
            return state.with_entries([replace(entry, refused=True)])

    def _adopt(self, state: State) -> State:
        """Without an entry, a container keeps the CPUs it is on, if no other pod has those too."""
        state = self._without_ended(state)
        found: dict[str, Cpus] = {}
        users: dict[Cpus, set[str]] = defaultdict(set)
        for container in self.live.values():
            found[container.id] = self._cgroups.cpuset(container.cgroup) or container.applied or 0
            users[found[container.id]].add(container.sandbox.uid)
        for container in self.live.values():
            with self._events.guard(container.sandbox):
                container.device_nodes = self._devices.locate(container.devices)
                cpus = found[container.id]
                if entry_of(state, container) is None and len(users[cpus]) == 1:
                    pod, finished = self._request(container, state, with_siblings=True)
                    state = state.without_containers(pod.uid, finished)
                    with contextlib.suppress(Refusal):  # `settle` reports it
                        state = self._policy.adopt(state, pod, container.name, cpus)
        return state

    def _without_ended(self, state: State) -> State:
        """A pod that the API server says goes on keeps its CPUs while its sandbox is replaced."""
        running = {container.sandbox.uid for container in self.live.values()}
        # containerd 1.7 never reports the end of a sandbox that is older than its last restart,
        # and it lists stopped sandboxes like any other. kubelet removes the cgroup of both.
        self._sandboxes = {
            each.id: each
            for each in self._sandboxes.values()
            if each.uid in running or not self._cgroups.is_removed(each.cgroup)
        }
        sandboxed = {sandbox.uid for sandbox in self._sandboxes.values()}

        def ended(uid: str) -> bool:
            pod = self._pods.by_uid.get(uid)
            return pod.finished or pod.terminating if pod else uid not in sandboxed

        for uid in list(filter(ended, self._exited.keys() - running)):
            del self._exited[uid]
        if gone := set(filter(ended, state.pods.keys() - running)):
            state = state.without_pods(gone)
        return self._without_inits(state)

    def _without_inits(self, state: State) -> State:
        """For pods whose apps started while we were away."""
        starting = {entry.pod_uid for entry in state if entry.kind is Kind.INIT}
        for container in self.live.values():
            entry = entry_of(state, container) if container.sandbox.uid in starting else None
            if entry and entry.kind is Kind.APP:
                siblings = state.of_pod(entry.pod_uid).values()
                inits = [each.container for each in siblings if each.kind is Kind.INIT]
                state = state.without_containers(entry.pod_uid, inits)
        return state

    def _learn_limits(self, container: Container) -> bool:
        """Returns whether the pod's spec is known."""
        known = self._pods.known.get(container.sandbox.uid)
        for spec, _ in containers_of(known.pod) if known else ():
            if spec.name == container.name:
                limits = limits_of(spec)
                memory = limits.memory_bytes or container.limits.memory_bytes
                container.limits = Limits(limits.shares, limits.quota_micros, memory)
        return known is not None

    def _misplaced(self, container: Container, pod: PodRequest) -> set[str]:
        """A claim's devices show only now, so what was set aside for the pod may be elsewhere."""
        entries = self._allocator.state.of_pod(pod.uid)
        entry = entries.get(container.name)
        if not (container.device_nodes and entry) or container.id in self.live:
            return set()
        nodes = {*entry.numa_nodes, *self._policy.topology.count_by_node(entry.cpus)}
        if not nodes or nodes.intersection(container.device_nodes):
            return set()
        return entries.keys() - {each.name for each in self._siblings(container)}

    def _siblings(self, container: Container) -> list[Container]:
        """The live containers of its pod."""
        return [each for each in self.live.values() if each.sandbox.uid == container.sandbox.uid]

    def _request(
        self, container: Container, state: State, *, with_siblings: bool = False
    ) -> tuple[PodRequest, set[str]]:
        """What to admit for `container`, and which of its pod's containers are done for good."""
        sandbox, siblings = container.sandbox, self._siblings(container)
        devices = {c.name: c.device_nodes for c in (*siblings, container) if c.device_nodes}
        pod = PodRequest(
            sandbox.uid,
            tuple(
                ContainerRequest(each.name, each.cpu_milli or 0, Kind.APP, each.memory_limit)
                for each in (siblings if with_siblings else [container])
            ),
            sandbox.guaranteed,
            sandbox.namespace,
            sandbox.name,
            sandbox.annotations,
            sandbox.labels,
            partial=True,
            device_nodes=devices | self._devices.allocated(sandbox.uid),
        )
        running = {each.name for each in siblings}
        if (known := self._pods.known.get(sandbox.uid)) is None:
            # A container that exits before the next one first starts is taken for an init
            # container. If that is wrong, it is given CPUs again when it restarts.
            exited = self._exited.get(sandbox.uid, set())
            first_start = container.name not in exited and entry_of(state, container) is None
            return with_promise(pod), exited - running if first_start else set()
        spec = known.request
        pod = replace(pod, guaranteed=spec.guaranteed, borrows=spec.borrows, partial=False)
        names = [each.name for each in spec.containers]
        if container.name not in names:  # an ephemeral container, which requests nothing
            return replace(pod, containers=(ContainerRequest(container.name, 0),)), set()
        position = names.index(container.name)
        # A sidecar that restarts comes before init containers that are long done.
        apps_started = any(c.kind is Kind.APP and c.name in running for c in spec.containers)
        earlier = spec.containers if apps_started else spec.containers[:position]
        finished = {each.name for each in earlier if each.kind is Kind.INIT} - {container.name}
        # During a resize, the runtime's figures are the ones in force.
        in_force = {each.name: each.cpu_milli for each in (*siblings, container)}
        remaining = tuple(
            replace(each, cpu_milli=in_force.get(each.name) or each.cpu_milli)
            if each.cpu_milli
            else each
            for each in spec.containers
            if each.name not in finished
        )
        return with_promise(replace(pod, containers=remaining)), finished


def entry_of(state: State, container: Container) -> Entry | None:
    return state.of_pod(container.sandbox.uid).get(container.name)
