"""Putting the agent together."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from moorage.agent import cpu_map
from moorage.agent.allocator import Allocator
from moorage.agent.cgroups import Cgroups
from moorage.agent.checkpoint import Checkpoint
from moorage.agent.devices import DeviceLocator
from moorage.agent.events import Events
from moorage.agent.eviction import Evictor
from moorage.agent.flags import DEFAULT_NRI_SOCKET, Flags
from moorage.agent.katalyst_node import KatalystNode, status_of
from moorage.agent.lending import Lending
from moorage.agent.machine import read_online
from moorage.agent.meters import LoadMeter, UsageMeter
from moorage.agent.metrics import AgentMetrics
from moorage.agent.nri.applying import Applier
from moorage.agent.nri.containers import Containers
from moorage.agent.nri.plugin import NriPlugin
from moorage.agent.pods import RESIDUE_PERIOD_SECONDS, Pods, Residue
from moorage.agent.pressure import LOAD_SAMPLE_SECONDS, SUPPRESSION_PERIOD_SECONDS, CpuPressure
from moorage.agent.publishing import (
    NodeReport,
    Publisher,
    topology_manifest,
    write_node,
    write_topology,
)
from moorage.agent.qrm.plugin import QrmPlugin
from moorage.agent.settings import LendingSettings, build_settings, comma_separated
from moorage.cpus.cpulist import format_cpus
from moorage.cpus.dynamic import DynamicPolicy
from moorage.cpus.pressure import LoadRule, SuppressionRule
from moorage.cpus.request import Kind
from moorage.cpus.state import State
from moorage.kube.client import Client, connect
from moorage.kube.credentials import load_credentials
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError, MoorageError
from moorage.web.guard import is_local
from moorage.web.probes import Check, health_routes, metrics_route
from moorage.web.server import Address, serve

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_CPU_IDLE_PERIOD_SECONDS = 30.0


class _CpusChanged(MoorageError):
    """The one thing that ends a running agent."""


class Agent:
    address: Address
    """Where health, metrics and the map are served, once started."""

    def __init__(
        self, lifetime: Lifetime, flags: Flags, clock: Callable[[], float] = time.monotonic
    ) -> None:
        general = flags.general
        self._lifetime = lifetime
        self._flags = flags
        self._settings = settings = build_settings(flags)
        self._node = general.node_name or os.environ.get("NODE_NAME", "")
        if general.kubeconfig and not self._node:
            self._node = socket.gethostname().lower()
        if not self._node and (settings.lending or settings.load or settings.suppression):
            raise InputError("reclaiming and eviction need the API server; give --node-name")
        self._credentials = load_credentials(general.kubeconfig) if self._node else None
        self._listen = Address.parse(general.listen)
        self.pods = Pods()
        self._events = events = Events(self.pods)
        self.pods.on_error = events.failed
        checkpoint = Checkpoint(general.qrm_state_dir, settings.policy)
        lifetime.defer("checkpoint", checkpoint.close)
        self.allocator = allocator = Allocator(
            lifetime,
            settings.policy,
            checkpoint,
            checkpoint.load(lenient=general.skip_cpu_state_corruption),
            events,
            debug_keys=comma_separated(general.qrm_pod_debug_anno_keys),
            clock=clock,
        )
        self._cgroups = cgroups = Cgroups(general.cgroup_root, settings.kubelet_cgroup)
        nodes = settings.policy.topology.numa_nodes
        devices = DeviceLocator(general.kubelet_root_dir, general.sysfs, general.procfs, nodes)
        self._containers = Containers(allocator, self.pods, cgroups, devices, events)
        self._applier = Applier(allocator, self._containers, self.pods, cgroups, events)
        self._nri: NriPlugin | None = None
        self._lending: Lending | None = None
        self._evictor: Evictor | None = None
        self._residue = Residue()
        self._shortage: str | None = None
        self._checks: dict[str, Check] = {"checkpoint": lambda: allocator.problem}
        checks: dict[str, Check] = {"requests": lambda: self._shortage}
        self._metrics = AgentMetrics(allocator, checks, lambda: self._applier.drifts)

    async def start(self) -> None:
        policy = self._settings.policy
        registry = CollectorRegistry()
        registry.register(self._metrics)
        ProcessCollector(registry=registry)
        await self._tick()
        client = await connect(self._lifetime, self._credentials) if self._credentials else None
        await self._reach_containers()
        if client:
            self._join_cluster(client)
        else:
            log.info("no --node-name: not watching pods, and publishing nothing")
        self._every(_TICK_SECONDS, "tick", self._tick)
        self._every(self._settings.reconcile_seconds, "online CPUs", self._check_online)
        self._every(self._settings.reconcile_seconds, "shared CPUs", self._check_supply)
        if self._settings.cpu_idle is not None:
            self._every(_CPU_IDLE_PERIOD_SECONDS, "cpu.idle", self._sync_cpu_idle)
        self._metrics.checks |= self._checks
        routes = [*health_routes(ready=self._checks), metrics_route(registry)]
        routes.append(web.get(cpu_map.PATH, self._serve_map))
        self.address = await serve(self._lifetime, self._listen, routes)
        log.info(
            "the %s policy manages CPUs %s with %s reserved; health and metrics on http://%s",
            policy.NAME,
            format_cpus(policy.topology.cpus),
            format_cpus(policy.reserved) or "none",
            self.address,
        )

    async def _reach_containers(self) -> None:
        settings, allocator = self._settings, self.allocator
        if settings.qrm_folders:
            from moorage.agent.qrm.server import serve_qrm  # gRPC's memory is spent only if needed

            for folder in settings.qrm_folders:
                await serve_qrm(self._lifetime, folder, QrmPlugin(allocator), self._events)
            return
        self._nri = nri = NriPlugin(
            self._flags.general.nri_socket or DEFAULT_NRI_SOCKET,
            *(self._containers, self._applier, self._events),
            *(settings.reconcile_seconds, allocator.debug_keys),
        )
        self._checks["runtime"] = lambda: nri.problem
        allocator.on_change.append(nri.waker.wake)
        self.pods.on_change.append(nri.waker.wake)
        self._lifetime.spawn("NRI plugin", nri.run())

    def _join_cluster(self, client: Client) -> None:
        settings, policy, node = self._settings, self._settings.policy, self._node
        self.pods.watch(self._lifetime, client, node)
        self._checks["pods"] = lambda: None if self.pods.current else "cannot watch the node's pods"
        self._lifetime.spawn("events", self._events.send(client, node))
        self._every(RESIDUE_PERIOD_SECONDS, "residue", self.release_residue)
        self._publish("topology", self._describe_topology, partial(write_topology, client))
        write = KatalystNode(client, node).write
        wakes = [self._publish("customnoderesource", self._describe_katalyst_node, write)]
        if not isinstance(policy, DynamicPolicy):
            return
        clock, dry_run = self.allocator.clock, settings.dry_run_rules
        self._evictor = evictor = Evictor(self.pods, client, self._events, clock, dry_run)
        self._metrics.evictions = evictor.evictions
        pressure = self._watch_pressure(evictor)
        describe = partial(self._describe_node, pressure)
        wakes.append(self._publish("node", describe, partial(write_node, client, node)))
        pressure.on_change += wakes
        if settings.lending:
            self.pods.on_change += wakes
            self._lend(settings.lending, policy).on_change += wakes

    def _watch_pressure(self, evictor: Evictor) -> CpuPressure:
        meter = LoadMeter(self._cgroups, self._flags.general.procfs)
        grace = self._flags.dynamic.eviction_cpu_grace_period
        pressure = CpuPressure(self.allocator, self.pods, evictor, meter, self._pod_cgroups, grace)
        if load := self._settings.load:
            seconds = min(LOAD_SAMPLE_SECONDS, load.period_seconds)
            self._every(seconds, "load meter", partial(pressure.measure, seconds))
            self._every(load.period_seconds, "load", partial(pressure.judge_load, LoadRule(load)))
        if suppression := self._settings.suppression:
            judge = partial(pressure.judge_suppression, SuppressionRule(suppression))
            self._every(SUPPRESSION_PERIOD_SECONDS, "suppression", judge)
        return pressure

    def _lend(self, settings: LendingSettings, policy: DynamicPolicy) -> Lending:
        meter = UsageMeter(self._cgroups, self._flags.general.sysfs, self._flags.general.procfs)
        self._lending = lending = Lending(
            settings, policy, self.allocator, self.pods, self._cgroups, meter, self._pod_cgroups
        )
        self.allocator.lend = lending.cpus
        self._applier.offered_memory = lambda: lending.offer()["memory"]
        self._metrics.offer = lending.offer
        self._metrics.checks["usage"] = lambda: lending.problem
        if self._nri:
            lending.on_change.append(self._nri.waker.wake)
        # Apart, so that a slow API server does not keep CPUs from being taken back.
        self._every(settings.reclaim.period_seconds, "usage", self.measure_usage)
        self._every(settings.reclaim.period_seconds, "reclaimed pods", self.protect_services)
        return lending

    async def measure_usage(self) -> None:
        """The first reading must not wait a period: pods that come before it count as old."""
        await self.pods.listed()
        if self._nri:
            await self._nri.synchronized.wait()
        if self._lending:
            await self._lending.measure()

    async def protect_services(self) -> None:
        if self._lending and self._evictor and self._knows_containers and self.pods.current:
            await self._lending.protect(self._evictor)

    @property
    def _knows_containers(self) -> bool:
        """While the runtime is away, the state may lack containers that are running."""
        return self._nri is None or self._nri.synchronized.is_set()

    def _pod_cgroups(self) -> dict[str, str]:
        if self._nri:
            return self._containers.pod_cgroups()
        found = {uid: self._cgroups.find_pod(uid) for uid in self.allocator.state.pods}
        return {uid: cgroup for uid, cgroup in found.items() if cgroup}

    def _describe_topology(self) -> dict[str, Any] | None:
        if not self._knows_containers:
            return None
        return topology_manifest(self._node, self._settings.policy, self.allocator.state)

    def _describe_katalyst_node(self) -> dict[str, Any] | None:
        if not (self._knows_containers and self.pods.current):
            return None
        advertised = self._lending.advertised() if self._lending else {}
        return status_of(self._settings.policy, self.allocator.state, advertised)

    def _describe_node(self, pressure: CpuPressure) -> NodeReport | None:
        if not (self._knows_containers and self.pods.current):
            return None
        advertised = self._lending.advertised() if self._lending else {}
        return NodeReport(advertised, pressure.overloaded_pools)

    async def _serve_map(self, request: web.Request) -> web.Response:
        """The map names every tenant's pods, and the port is open to the cluster for its probes."""
        if not is_local(request):
            raise web.HTTPForbidden(reason="The map is served only at localhost")
        allocator = self.allocator
        borrowed = {uid: known.borrowed["cpu"] for uid, known in self.pods.known.items()}
        described = cpu_map.describe(allocator.policy, allocator.state, allocator.lent(), borrowed)
        return web.Response(body=msgspec.json.encode(described), content_type="application/json")

    async def _tick(self) -> None:
        """Also retries a checkpoint that could not be written."""

        def advance(state: State) -> State:
            # QRM never says that a pod's init containers are done, but the pod's phase does.
            for entry in state if self._nri is None else ():
                pod = self.pods.by_uid.get(entry.pod_uid)
                if entry.kind is Kind.INIT and pod and pod.status.phase == "Running":
                    state = state.without_containers(entry.pod_uid, [entry.container])
            return state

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
            raise _CpusChanged(
                f"the online CPUs changed from {format_cpus(known)} to {format_cpus(online)}; "
                "the next start will work from the new ones"
            )

    async def _check_supply(self) -> None:
        """Pods that started while no agent was there, or under another, may not all fit."""
        supplies = self._settings.policy.supplies(self.allocator.state).items()
        short = [
            f"{'the node' if node is None else f'NUMA node {node}'} has {supply}"
            for node, supply in supplies
            if supply.room_milli < 0
        ]
        if (shortage := "; ".join(short) or None) and shortage != self._shortage:
            log.error("%s; no more is admitted until a pod leaves", shortage)
        self._shortage = shortage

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
                try:
                    await work()
                except _CpusChanged:
                    raise
                except Exception:
                    # While the agent is down, containers start on every CPU.
                    log.exception("%s failed, and will be tried again", name)
                await asyncio.sleep(seconds)

        self._lifetime.spawn(name, repeat())
