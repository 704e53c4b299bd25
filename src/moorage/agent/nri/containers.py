"""The runtime's pods and containers, and the decisions that their comings and goings call for."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from moorage.agent.allocator import Allocator
from moorage.agent.cgroups import Cgroups
from moorage.agent.pods import Pods
from moorage.cpus.cpulist import Cpus, format_cpus
from moorage.cpus.formats import with_promise
from moorage.cpus.native import NativePolicy
from moorage.cpus.request import ContainerRequest, Kind, PodRequest, Refusal, request_of
from moorage.cpus.state import Entry, State

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sandbox:
    id: str
    uid: str
    namespace: str
    name: str
    annotations: Mapping[str, str]
    cgroup: str

    @property
    def guaranteed(self) -> bool:
        """kubelet puts the other two classes under cgroups named after them."""
        lower_class = "burstable" in self.cgroup or "besteffort" in self.cgroup
        return "kubepods" in self.cgroup and not lower_class


@dataclass
class Container:
    id: str
    sandbox: Sandbox
    name: str
    cpu_milli: int | None
    """None where the runtime's figure does not tell."""
    cgroup: str
    applied: Cpus | None = None
    """The cpuset that the runtime was last given, unless that is in doubt."""

    def __str__(self) -> str:
        return f"{self.sandbox.namespace}/{self.sandbox.name}/{self.name}"


@dataclass(frozen=True)
class Update:
    container: Container
    cpus: Cpus
    lift_quota: bool


class Containers:
    def __init__(self, allocator: Allocator, pods: Pods, cgroups: Cgroups) -> None:
        self.live: dict[str, Container] = {}
        """Created and not yet stopped, by id."""
        self.drifts = 0
        self._allocator = allocator
        self._pods = pods
        self._cgroups = cgroups
        self._sandboxes: dict[str, Sandbox] = {}
        self._exited: dict[str, set[str]] = defaultdict(set)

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
        await self.settle(report=True)
        for container in self.live.values():
            container.applied = None

    def sandbox_started(self, sandbox: Sandbox) -> None:
        self._sandboxes[sandbox.id] = sandbox

    async def sandbox_stopped(self, sandbox_id: str) -> None:
        self._sandboxes.pop(sandbox_id, None)
        self.live = {c.id: c for c in self.live.values() if c.sandbox.id != sandbox_id}
        await self.release_ended()

    async def admit(self, container: Container) -> None:
        """For a container that is being created or resized. Raises Refusal."""
        if self._allocator.manages(container.sandbox.annotations):
            self.sandbox_started(container.sandbox)
            await self._allocator.admit(*self._request(container, self._allocator.state))
            self.live[container.id] = container

    def stopped(self, container_id: str) -> None:
        if container := self.live.pop(container_id, None):
            self._exited[container.sandbox.uid].add(container.name)

    async def release_ended(self) -> None:
        await self._allocator.decide(self._without_ended)

    async def settle(self, *, report: bool = False) -> None:
        """Admit the running containers that have no entry. Those refused stay in a pool."""

        def admit_waiting(state: State) -> State:
            state = self._without_ended(state)
            for container in self.live.values():
                if self._entry(state, container) is None:
                    try:
                        state = self._allocator.admitted(state, *self._request(container, state))
                    except Refusal as refusal:
                        level = logging.WARNING if report else logging.DEBUG
                        log.log(level, "%s runs on shared CPUs for now: %s", container, refusal)
            return state

        with contextlib.suppress(Refusal):  # the checkpoint cannot be written, which is logged
            await self._allocator.decide(admit_waiting)

    def take_updates(self) -> list[Update]:
        """What the runtime has yet to be told. From now on it counts as told."""
        state, policy = self._allocator.state, self._allocator.policy
        updates = []
        for container in self.live.values():
            cpus = policy.cpus_of(state, self._entry(state, container))
            if cpus != container.applied:
                container.applied = cpus
                updates.append(Update(container, cpus, self._unthrottled(container)))
        return updates

    def read_back(self, containers: Iterable[Container]) -> None:
        """Compare with the real cgroups, so that the next updates repair any that differ."""
        for container in containers:
            real = self._cgroups.cpuset(container.cgroup)
            if real and container.applied and real != container.applied:
                wanted = format_cpus(container.applied)
                log.warning("%s is on CPUs %s, not %s", container, format_cpus(real), wanted)
                self.drifts += 1
                container.applied = None
            if self._unthrottled(container):
                self._cgroups.lift_quota(container.sandbox.cgroup)

    def _unthrottled(self, container: Container) -> bool:
        """As under kubelet's static policy, a quota could only stall CPUs that nobody else uses."""
        entry = self._entry(self._allocator.state, container)
        return bool(entry and entry.cpus) and isinstance(self._allocator.policy, NativePolicy)

    @staticmethod
    def _entry(state: State, container: Container) -> Entry | None:
        return state.of_pod(container.sandbox.uid).get(container.name)

    def _adopt(self, state: State) -> State:
        """Without an entry, a container keeps the CPUs it is on, if they can be its own."""
        state = self._without_ended(state)
        for container in self.live.values():
            if self._entry(state, container) is None:
                pod, finished = self._request(container, state)
                alone = tuple(each for each in pod.containers if each.name == container.name)
                cpus = self._cgroups.cpuset(container.cgroup) or container.applied or 0
                state = state.without_containers(pod.uid, finished)
                with contextlib.suppress(Refusal):  # `settle` reports it
                    state = self._allocator.policy.adopt(
                        state, replace(pod, containers=alone), cpus
                    )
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
            over = pod.finished or pod.terminating if pod else uid not in sandboxed
            return over and uid not in running

        for uid in list(filter(ended, self._exited)):
            del self._exited[uid]
        return self._without_inits(state.without_pods(set(filter(ended, state.pods))))

    def _without_inits(self, state: State) -> State:
        """For pods whose apps started while we were away."""
        for container in self.live.values():
            if (entry := self._entry(state, container)) and entry.kind is Kind.APP:
                siblings = state.of_pod(entry.pod_uid).values()
                if inits := [each.container for each in siblings if each.kind is Kind.INIT]:
                    state = state.without_containers(entry.pod_uid, inits)
        return state

    def _request(self, container: Container, state: State) -> tuple[PodRequest, set[str]]:
        """What to admit for `container`, and which of its pod's containers are done for good."""
        sandbox = container.sandbox
        pod = PodRequest(
            sandbox.uid,
            (ContainerRequest(container.name, container.cpu_milli or 0),),
            sandbox.guaranteed,
            sandbox.namespace,
            sandbox.name,
            sandbox.annotations,
        )
        running = {c.name for c in self.live.values() if c.sandbox.uid == sandbox.uid}
        spec = self._spec(sandbox.uid)
        if spec is None:
            # A container that exits before the next one first starts is taken for an init
            # container. If that is wrong, it is given CPUs again when it restarts.
            exited = self._exited.get(sandbox.uid, set())
            first_start = container.name not in exited and self._entry(state, container) is None
            return with_promise(pod), exited - running if first_start else set()
        names = [each.name for each in spec.containers]
        if container.name not in names:  # an ephemeral container
            return replace(pod, guaranteed=False, main=spec.main), set()
        position = names.index(container.name)
        # A sidecar that restarts comes before init containers that are long done.
        apps_started = any(c.kind is Kind.APP and c.name in running for c in spec.containers)
        earlier = spec.containers if apps_started else spec.containers[:position]
        finished = {each.name for each in earlier if each.kind is Kind.INIT} - {container.name}
        # After a resize the runtime's figure is the one in force.
        own = spec.containers[position]
        own = replace(own, cpu_milli=container.cpu_milli or own.cpu_milli)
        remaining = tuple(
            own if each.name == own.name else each
            for each in spec.containers
            if each.name not in finished
        )
        pod = replace(pod, containers=remaining, guaranteed=spec.guaranteed, main=spec.main)
        return with_promise(pod), finished

    def _spec(self, uid: str) -> PodRequest | None:
        pod = self._pods.by_uid.get(uid)
        return request_of(pod) if pod else None
