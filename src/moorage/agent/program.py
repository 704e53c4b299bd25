"""Putting the agent together."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector

from moorage.agent.allocator import Allocator
from moorage.agent.cgroups import Cgroups
from moorage.agent.checkpoint import Checkpoint
from moorage.agent.eviction import (
    LOAD_SAMPLE_SECONDS,
    SUPPRESSION_PERIOD_SECONDS,
    Evictor,
    LoadMeter,
)
from moorage.agent.flags import DEFAULT_NRI_SOCKET, Flags
from moorage.agent.machine import read_online
from moorage.agent.metrics import AgentMetrics
from moorage.agent.nri.containers import Containers
from moorage.agent.nri.plugin import NriPlugin
from moorage.agent.pods import RESIDUE_PERIOD_SECONDS, Pods, Residue
from moorage.agent.publishing import (
    NodeReport,
    Publisher,
    topology_manifest,
    write_node,
    write_topology,
)
from moorage.agent.qrm.plugin import QrmPlugin
from moorage.agent.settings import build_settings, comma_separated
from moorage.cpus.cpulist import format_cpus
from moorage.cpus.dynamic import DynamicPolicy, end_ramp_ups
from moorage.cpus.pressure import LoadRule, SuppressionRule
from moorage.cpus.reclaim import reclaimed_capacity
from moorage.cpus.request import Kind
from moorage.cpus.state import State
from moorage.kube.client import Client, connect
from moorage.kube.credentials import load_credentials
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError, MoorageError
from moorage.web.probes import Check, health_routes, metrics_route
from moorage.web.server import Address, serve

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_CPU_IDLE_PERIOD_SECONDS = 30.0


class Agent:
    address: Address
    """Where health and metrics are served, once started."""

    def __init__(
        self, lifetime: Lifetime, flags: Flags, clock: Callable[[], float] = time.time
    ) -> None:
        general = flags.general
        self._lifetime = lifetime
        self._flags = flags
        self._settings = settings = build_settings(flags)
        self._node = general.node_name or os.environ.get("NODE_NAME", "")
        if general.kubeconfig and not self._node:
            self._node = socket.gethostname().lower()
        if not self._node and (settings.reclaim or settings.load or settings.suppression):
            raise InputError("reclaiming and eviction need the API server; give --node-name")
        self._credentials = load_credentials(general.kubeconfig) if self._node else None
        self._listen = Address.parse(general.listen)
        checkpoint = Checkpoint(general.qrm_state_dir, settings.policy)
        lifetime.defer("checkpoint", checkpoint.close)
        self.allocator = Allocator(
            lifetime,
            settings.policy,
            checkpoint,
            checkpoint.load(lenient=general.skip_cpu_state_corruption),
            debug_keys=comma_separated(general.qrm_pod_debug_anno_keys),
            clock=clock,
        )
        self.pods = Pods()
        self._cgroups = Cgroups(general.cgroup_root)
        self._containers = Containers(self.allocator, self.pods, self._cgroups)
        self._nri: NriPlugin | None = None
        self._residue = Residue()
        self._checks: dict[str, Check] = {"checkpoint": lambda: self.allocator.problem}
        self._metrics = AgentMetrics(self.allocator, {}, lambda: self._containers.drifts)

    async def start(self) -> None:
        policy = self._settings.policy
        registry = CollectorRegistry()
        registry.register(self._metrics)
        ProcessCollector(registry=registry)
        await self._tick()
        self._every(_TICK_SECONDS, "ramp-ups", self._tick)
        self._every(self._settings.reconcile_seconds, "online CPUs", self._check_online)
        if self._credentials:
            self._join_cluster(await connect(self._lifetime, self._credentials))
        else:
            log.info("no --node-name: not watching pods, and publishing nothing")
        await self._reach_containers()
        if self._settings.cpu_idle is not None:
            self._every(_CPU_IDLE_PERIOD_SECONDS, "cpu.idle", self._sync_cpu_idle)
        self._metrics.checks |= self._checks
        routes = [*health_routes(ready=self._checks), metrics_route(registry)]
        self.address = await serve(self._lifetime, self._listen, routes)
        log.info(
            "the %s policy manages CPUs %s with %s reserved; health and metrics on http://%s",
            policy.NAME,
            format_cpus(policy.topology.cpus),
            format_cpus(policy.reserved) or "none",
            self.address,
        )

    async def _reach_containers(self) -> None:
        general = self._flags.general
        if folders := comma_separated(general.qrm_socket_dirs):
            from moorage.agent.qrm.server import serve_qrm  # gRPC's memory is spent only if needed

            for folder in folders:
                await serve_qrm(self._lifetime, Path(folder), QrmPlugin(self.allocator))
            return
        path = general.nri_socket or DEFAULT_NRI_SOCKET
        self._nri = nri = NriPlugin(path, self._containers, self._settings.reconcile_seconds)
        self._checks["runtime"] = lambda: nri.problem
        self.allocator.on_change.append(nri.waker.wake)
        self.pods.on_change.append(nri.waker.wake)
        self._lifetime.spawn("NRI plugin", nri.run())

    def _join_cluster(self, client: Client) -> None:
        self.pods.watch(self._lifetime, client, self._node)
        self._checks["pods"] = lambda: None if self.pods.current else "cannot watch the node's pods"
        self._every(RESIDUE_PERIOD_SECONDS, "residue", self.release_residue)
        self._publish("topology", self._describe_topology, partial(write_topology, client))
        if not isinstance(self._settings.policy, DynamicPolicy):
            return
        meter = LoadMeter(self._cgroups, self._flags.general.procfs)
        grace_seconds = self._flags.dynamic.eviction_cpu_grace_period
        evictor = Evictor(self.allocator, self.pods, client, meter, grace_seconds)
        self._metrics.evictions = evictor.evictions
        write = partial(write_node, client, self._node)
        wake = self._publish("node", partial(self._describe_node, evictor), write)
        self.pods.on_change.append(wake)
        evictor.on_change.append(wake)
        if load := self._settings.load:
            seconds = min(LOAD_SAMPLE_SECONDS, load.period_seconds)
            self._every(seconds, "load meter", partial(evictor.measure, seconds))
            self._every(load.period_seconds, "load", partial(evictor.judge_load, LoadRule(load)))
        if suppression := self._settings.suppression:
            judge = partial(evictor.judge_suppression, SuppressionRule(suppression))
            self._every(SUPPRESSION_PERIOD_SECONDS, "suppression", judge)

    @property
    def _knows_containers(self) -> bool:
        """While the runtime is away, the state may lack containers that are running."""
        return self._nri is None or self._nri.synchronized.is_set()

    def _describe_topology(self) -> dict[str, Any] | None:
        if not self._knows_containers:
            return None
        return topology_manifest(self._node, self._settings.policy, self.allocator.state)

    def _describe_node(self, evictor: Evictor) -> NodeReport | None:
        if not (self._knows_containers and self.pods.current):
            return None
        capacity = {}
        if reclaim := self._settings.reclaim:
            pods = self.pods.by_uid.values()
            memory = sum(pod.requests.get("memory", 0) for pod in pods if not pod.finished)
            policy, state = self._settings.policy, self.allocator.state
            capacity = reclaimed_capacity(reclaim, policy, state, memory)
        return NodeReport(capacity, evictor.overloaded_pools)

    async def _tick(self) -> None:
        """Also retries a checkpoint that could not be written."""

        def advance(state: State) -> State:
            # QRM never says that a pod's init containers are done, but the pod's phase does.
            for entry in state if self._nri is None else ():
                pod = self.pods.by_uid.get(entry.pod_uid)
                if entry.kind is Kind.INIT and pod and pod.status.phase == "Running":
                    state = state.without_containers(entry.pod_uid, [entry.container])
            return end_ramp_ups(state, self.allocator.clock())

        await self.allocator.decide(advance)

    async def release_residue(self) -> None:
        if not (self._knows_containers and self.pods.current):
            return
        present = {uid for uid, pod in self.pods.by_uid.items() if not pod.finished}
        present |= {container.sandbox.uid for container in self._containers.live.values()}
        if gone := self._residue.check(self.allocator.state.pods, present):
            log.info("releasing the CPUs of vanished pods: %s", ", ".join(sorted(gone)))
            await self.allocator.decide(lambda state: state.without_pods(gone))

    async def _check_online(self) -> None:
        known, online = self._settings.policy.topology.cpus, read_online(self._flags.general.sysfs)
        if online and online != known:
            raise MoorageError(
                f"the online CPUs changed from {format_cpus(known)} to {format_cpus(online)}; "
                "the next start will work from the new ones"
            )

    async def _sync_cpu_idle(self) -> None:
        cgroup = self._flags.dynamic.reclaim_relative_root_cgroup_path
        self._cgroups.set_idle(cgroup, bool(self._settings.cpu_idle))

    def _publish(
        self, what: str, describe: Callable[[], Any], write: Callable[[Any], Awaitable[None]]
    ) -> Callable[[], None]:
        """Returns the function that makes it look again."""
        publisher = Publisher(what, describe, write)
        # Not a matter of readiness: containers get their CPUs all the same.
        self._metrics.checks[what] = lambda: publisher.problem
        self.allocator.on_change.append(publisher.waker.wake)
        self._lifetime.spawn(f"{what} publisher", publisher.run())
        return publisher.waker.wake

    def _every(self, seconds: float, name: str, work: Callable[[], Awaitable[None]]) -> None:
        async def repeat() -> None:
            while True:
                await work()
                await asyncio.sleep(seconds)

        self._lifetime.spawn(name, repeat())
