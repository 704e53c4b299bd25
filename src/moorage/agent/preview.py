"""What the native policy would give a series of pods, as data and as a picture."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, zip_longest
from string import ascii_letters
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from moorage.cpus.cpulist import Cpus, format_cpus, members
from moorage.cpus.native import SHARED_POOL, NativePolicy
from moorage.cpus.request import ContainerRequest, PodRequest, Refusal
from moorage.cpus.state import State
from moorage.cpus.topology import Topology

_COLOURS = ("green", "cyan", "yellow", "magenta", "blue", "red")
_RESERVED, _SHARED = Text("#", "bold"), Text(".", "dim")


@dataclass(frozen=True)
class Outcome:
    count: int
    cpus: Cpus = 0
    refusal: Refusal | None = None


@dataclass(frozen=True)
class Preview:
    topology: Topology
    reserved: Cpus
    shared: Cpus
    pods: list[Outcome]

    def as_json(self) -> dict[str, Any]:
        pods = [
            {
                "cpuset": None if pod.refusal else format_cpus(pod.cpus),
                "rejected": pod.refusal and pod.refusal.reason,
            }
            for pod in self.pods
        ]
        return {
            "reserved": format_cpus(self.reserved),
            "pods": pods,
            "shared": format_cpus(self.shared),
        }


def preview(policy: NativePolicy, counts: Sequence[int]) -> Preview:
    state, pods = State(), []
    for index, count in enumerate(counts):
        pod = PodRequest(str(index), (ContainerRequest("main", 1000 * count),))
        try:
            state = policy.admit(state, pod)
            pods.append(Outcome(count, state.held_by(pod.uid)))
        except Refusal as refusal:
            pods.append(Outcome(count, refusal=refusal))
    return Preview(policy.topology, policy.reserved, policy.pools(state)[SHARED_POOL], pods)


def draw(result: Preview, width: int) -> Group:
    """A column for each core, a row for each of its threads, and a key to the owners."""
    marks = dict.fromkeys(members(result.reserved), _RESERVED)
    key = Table(box=None, pad_edge=False)
    for heading in ("", "owner", "count", "CPUs"):
        key.add_column(heading, justify="right" if heading == "count" else "left", overflow="fold")
    key.add_row(_RESERVED, "reserved", *_described(result.reserved))
    styles = zip(result.pods, cycle(ascii_letters), cycle(_COLOURS))
    for number, (pod, letter, colour) in enumerate(styles, 1):
        if pod.refusal:
            key.add_row("", f"pod {number}", str(pod.count), Text(str(pod.refusal), "red"))
        else:
            mark = Text(letter, f"bold {colour}")
            marks |= dict.fromkeys(members(pod.cpus), mark)
            key.add_row(mark, f"pod {number}", *_described(pod.cpus))
    key.add_row(_SHARED, "shared", *_described(result.shared))
    return Group(*_machine(result.topology, marks, width), Text(), key)


def _described(cpus: Cpus) -> tuple[str, str]:
    return str(cpus.bit_count()), format_cpus(cpus)


def _machine(topology: Topology, marks: dict[int, Text], width: int) -> Iterator[Text]:
    cell = len(str(topology.cpus.bit_length() - 1)) + 2
    per_line = max(1, (width - 4) // (cell + 1))
    for socket_id, socket in sorted(topology.sockets.items()):
        yield Text(f"socket {socket_id}", "bold")
        for node_id, node in sorted(topology.numa_nodes.items()):
            cores = [members(core) for core in topology.cores_in(socket & node)]
            if cores:
                yield Text(f"  NUMA node {node_id}")
            for start in range(0, len(cores), per_line):
                if start:
                    yield Text()
                for threads in zip_longest(*cores[start : start + per_line]):
                    line = Text("   ")
                    for cpu in threads:
                        line.append(f"{'' if cpu is None else cpu:>{cell}}", "dim")
                        line.append(" " if cpu is None else marks.get(cpu, _SHARED))
                    line.rstrip()
                    yield line
