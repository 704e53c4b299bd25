"""How much a node lends to reclaimed pods: what its services are unlikely to use."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from moorage.cpus.cpulist import Cpus
from moorage.cpus.dynamic import DynamicPolicy
from moorage.cpus.policy import Pool
from moorage.cpus.state import State
from moorage.cpus.usage import CPU_CAUTION, MEMORY_CAUTION, Usage

# What is held back unless a flag says otherwise: a fraction of the machine, and the least amount.
_MARGINS = {"cpu": (0.01, 250), "memory": (0.05, 512 << 20)}
_STALE_AFTER_PERIODS = 4
_HOST = ""


@dataclass(frozen=True)
class ReclaimSettings:
    """Each mapping takes `cpu` to millicores and `memory` to bytes."""

    period_seconds: float = 5.0
    held_from_allocation: Mapping[str, int] = field(default_factory=dict)
    held_from_report: Mapping[str, int] = field(default_factory=dict)
    least_reported: Mapping[str, int] = field(default_factory=dict)
    pools_not_lending: Collection[str] = ()


class Readings(NamedTuple):
    """What each pod uses, by UID, and what the host uses outside pods. Unknowns are left out."""

    cpu_milli: Mapping[str, int] = {}
    memory_bytes: Mapping[str, int] = {}
    host_cpu_milli: int | None = None
    host_memory_bytes: int | None = None


class Lender:
    """Follows the use of each pool's CPUs, and of the node's memory.

    Each amount comes in two forms. What is offered counts every doubtful pod at its request.
    What is `known` does so only for new pods, so that nobody is evicted for a lack of readings.
    """

    def __init__(self, policy: DynamicPolicy, settings: ReclaimSettings) -> None:
        self.settings = settings
        self._policy = policy
        self._stale_seconds = _STALE_AFTER_PERIODS * settings.period_seconds
        self._pools: dict[Pool, Usage] = {}
        self._host_cpu = Usage(CPU_CAUTION, self._stale_seconds)
        self._memory = Usage(MEMORY_CAUTION, self._stale_seconds)
        self._found: frozenset[str] | None = None
        """The pods that were there before our first reading."""

    def observe(
        self, state: State, memory_requests: Mapping[str, int], readings: Readings, now: float
    ) -> None:
        if self._found is None:
            self._found = frozenset((_HOST, *state.pods, *memory_requests))
        requests = self._policy.layout(state).requests
        self._pools = {pool: self._usage(pool) for pool in requests}
        for pool, members in requests.items():
            self._pools[pool].observe(members, readings.cpu_milli, now)
        self._host_cpu.observe({_HOST: 0}, _of_host(readings.host_cpu_milli), now)
        memory = {**readings.memory_bytes, **_of_host(readings.host_memory_bytes)}
        self._memory.observe({_HOST: 0, **memory_requests}, memory, now)

    def cpus(self, state: State, now: float, *, known: bool = False) -> Cpus:
        policy, layout = self._policy, self._policy.layout(state)
        needs = {}
        for pool, members in layout.requests.items():
            needs[pool] = self._need(self._usage(pool), members, now, known)
            if pool.name in self.settings.pools_not_lending:
                needs[pool] = 1000 * layout.pools[pool].bit_count()
        host = self._need(self._host_cpu, {_HOST: 0}, now, known)
        host -= 1000 * (policy.reserved & ~policy.shared(state)).bit_count()
        margin = self._margin("cpu", 1000 * policy.topology.cpus.bit_count())
        return policy.lend(state, needs, max(0, host) + margin)

    def offer(
        self, state: State, memory_requests: Mapping[str, int], now: float, *, known: bool = False
    ) -> dict[str, int]:
        """Millicores of `cpu`, and bytes of `memory`."""
        total = sum(self._policy.topology.memory_bytes.values())
        needed = self._need(self._memory, {_HOST: 0, **memory_requests}, now, known)
        spare = total - needed - self._margin("memory", total)
        lendable = 1000 * self._policy.layout(state).lendable.bit_count()
        lent = 1000 * self.cpus(state, now, known=known).bit_count()
        # In steps, or the Node would be written at every reading.
        step = max(1, total >> 27) << 20
        return {
            "cpu": self._reported("cpu", lent, lendable),
            "memory": self._reported("memory", spare // step * step, total),
        }

    def _usage(self, pool: Pool) -> Usage:
        return self._pools.get(pool) or Usage(CPU_CAUTION, self._stale_seconds)

    def _need(self, usage: Usage, requests: Mapping[str, int], now: float, known: bool) -> int:
        if known:
            return usage.known(requests, requests if self._found is None else self._found)
        return usage.expected(requests, now)

    def _margin(self, resource: str, total: int) -> int:
        fraction, least = _MARGINS[resource]
        return self.settings.held_from_allocation.get(resource, max(least, int(fraction * total)))

    def _reported(self, resource: str, spare: int, total: int) -> int:
        spare -= self.settings.held_from_report.get(resource, 0)
        return min(total, max(spare, self.settings.least_reported.get(resource, 0)))


def _of_host(amount: int | None) -> dict[str, int]:
    return {} if amount is None else {_HOST: amount}
