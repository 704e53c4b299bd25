"""The agent's metrics, read from its parts at each scrape."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage.agent.allocator import Allocator
from moorage.web.probes import Check


@dataclass(eq=False)
class AgentMetrics(Collector):
    allocator: Allocator
    checks: dict[str, Check]
    drifts: Callable[[], int]
    evictions: Mapping[str, int] = field(default_factory=dict)
    offer: Callable[[], Mapping[str, int]] = dict

    def collect(self) -> Iterator[Metric]:
        policy, state = self.allocator.policy, self.allocator.state
        cpus = GaugeMetricFamily(
            "moorage_agent_cpus", "CPUs by NUMA node and use.", labels=["numa_node", "use"]
        )
        uses = {
            "reserved": policy.reserved,
            "exclusive": state.exclusive,
            "assignable": policy.assignable(state),
        }
        for node, own in sorted(policy.topology.numa_nodes.items()):
            for use, used in uses.items():
                cpus.add_metric([str(node), use], (own & used).bit_count())
        yield cpus
        pools = {name: pool.bit_count() for name, pool in self.allocator.pools().items()}
        healthy = {name: int(not check()) for name, check in self.checks.items()}
        outcomes = self.allocator.outcomes
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield _family(gauge, "pool_cpus", "The size of each pool.", "pool", pools)
        offer = self.offer()
        yield _family(gauge, "offered", "Millicores and bytes on offer.", "resource", offer)
        yield _family(gauge, "healthy", "1 if this part works.", "part", healthy)
        yield _family(counter, "admissions", "Containers admitted or refused.", "result", outcomes)
        yield counter("moorage_agent_drifts", "Cgroup settings found to be wrong.", self.drifts())
        yield _family(counter, "evictions", "Pods evicted.", "rule", self.evictions)


def _family(kind: Any, name: str, text: str, label: str, values: Mapping[str, int]) -> Metric:
    family = kind(f"moorage_agent_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family  # type: ignore[no-any-return]
