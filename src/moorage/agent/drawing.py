"""A map of CPUs as a picture: a column for each core, a row for each of its threads, and a key."""

from collections.abc import Callable, Iterator, Mapping
from itertools import cycle, zip_longest
from string import ascii_letters

from rich.console import Group
from rich.table import Table
from rich.text import Text

from moorage.agent.cpu_map import CpuMap
from moorage.cpus.cpulist import members, parse_cpus
from moorage.cpus.policy import SHARE
from moorage.cpus.pools import RECLAIM

_COLOURS = ("green", "cyan", "yellow", "magenta", "blue", "red")
_RESERVED, _ISOLATED, _LENT = Text("#", "bold"), Text("!", "bold"), Text("+", "yellow")
_SHARED = Text(".", "dim")


def draw(
    cpu_map: CpuMap,
    width: int,
    printable: Callable[[str], str],
    refusals: Mapping[str, tuple[int, str]] = {},
) -> Group:
    """`refusals` gives the CPUs that each refused pod asked for, and why it has none."""
    marks: dict[int, Text] = {}
    letters = (Text(a, f"bold {b}") for a, b in zip(cycle(ascii_letters), cycle(_COLOURS)))
    key = Table(box=None, pad_edge=False)
    for heading in ("", "owner", "count", "CPUs"):
        key.add_column(heading, justify="right" if heading == "count" else "left", overflow="fold")

    def add(mark: Text | None, owner: str, cpuset: str, note: str = "") -> None:
        cpus = members(parse_cpus(cpuset))
        for cpu in cpus if mark else ():
            if cpu not in marks or marks[cpu] is _ISOLATED or mark is _LENT:
                marks[cpu] = mark or _SHARED
        text = Text(printable(f"{cpuset}  {note}".strip()))
        key.add_row(mark or "", Text(printable(owner)), str(len(cpus)), text)

    if cpu_map.reserved:
        add(_RESERVED, "reserved", cpu_map.reserved)
    if cpu_map.isolated:
        add(_ISOLATED, "isolated", cpu_map.isolated)
    for row in cpu_map.pods:
        if row.pool is None:
            add(next(letters), row.pod, row.cpuset, _notes(row.memory_nodes, row.refused))
    for pod, (count, why) in refusals.items():
        key.add_row("", pod, str(count), Text(why, "red"))
    for pool in cpu_map.pools:
        mark = {SHARE: _SHARED, RECLAIM: _LENT}.get(pool.name) or next(letters)
        requested = f"({pool.requested_milli / 1000:g} requested)" if pool.requested_milli else ""
        add(mark, "shared" if pool.name == SHARE else f"pool {pool.name}", pool.cpuset, requested)
    return Group(*_machine(cpu_map, marks, width), Text(), key, *_pooled(cpu_map, printable))


def _notes(memory_nodes: str, refused: bool) -> str:
    notes = [f"memory on NUMA node {memory_nodes}"] if memory_nodes else []
    notes += ["not as it asks"] if refused else []
    return f"({'; '.join(notes)})" if notes else ""


def _pooled(cpu_map: CpuMap, printable: Callable[[str], str]) -> Iterator[Text | Table]:
    table = Table("pool", "pod", "request", "CPUs", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in sorted(cpu_map.pods, key=lambda row: row.pool or ""):
        if row.pool is not None:
            cpus = f"{row.cpuset}  {_notes(row.memory_nodes, row.refused)}".strip()
            cells = row.pool, row.pod, f"{row.requested_milli / 1000:g}", cpus
            table.add_row(*(Text(printable(cell)) for cell in cells))
    if table.rows:
        yield from (Text(), table)


def _machine(cpu_map: CpuMap, marks: Mapping[int, Text], width: int) -> Iterator[Text]:
    nodes = [(n, [members(parse_cpus(core)) for core in n.cores]) for n in cpu_map.numa_nodes]
    highest = max((cpu for _, cores in nodes for core in cores for cpu in core), default=0)
    cell, socket = len(str(highest)) + 2, None
    per_line = max(1, (width - 4) // (cell + 1))
    for node, cores in nodes:
        if node.socket != socket:
            yield Text(f"socket {(socket := node.socket)}", "bold")
        yield Text(f"  NUMA node {node.id}")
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
