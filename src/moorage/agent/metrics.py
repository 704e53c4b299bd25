"""The agent's metrics, read from its parts at each scrape."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from moorage.agent.allocator import Allocator
from moorage.web.metric_lines import metric_family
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
        uses = {
            "reserved": policy.reserved,
            "exclusive": state.exclusive,
            "assignable": policy.assignable(state),
        }
        cpus = {
            (str(node), use): (own & used).bit_count()
            for node, own in sorted(policy.topology.numa_nodes.items())
            for use, used in uses.items()
        }
        pools = {name: pool.bit_count() for name, pool in self.allocator.pools().items()}
        healthy = {name: int(not check()) for name, check in self.checks.items()}
        families: list[tuple[str, str, str, Mapping[Any, int]]] = [
            ("cpus", "CPUs by NUMA node and use.", "numa_node use", cpus),
            ("pool_cpus", "The size of each pool.", "pool", pools),
            ("offered", "Millicores and bytes on offer.", "resource", self.offer()),
            ("healthy", "1 if this part works.", "part", healthy),
            ("admissions_total", "Containers, by outcome.", "result", self.allocator.outcomes),
            ("drifts_total", "Cgroup settings found to be wrong.", "", {(): self.drifts()}),
            ("evictions_total", "Pods evicted.", "rule", self.evictions),
        ]
        for name, text, labels, values in families:
            yield metric_family(f"moorage_agent_{name}", text, labels, values)
