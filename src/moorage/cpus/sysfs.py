"""Working out the topology from the contents of sysfs files."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeVar

from moorage.cpus.cpulist import MAX_CPUS, Cpus, lowest, members, parse_cpus, union
from moorage.cpus.topology import Topology

T = TypeVar("T")
Files = Mapping[str, str]
"""Contents by path, relative to the root of sysfs."""

_CPU = "devices/system/cpu"
_NODE = "devices/system/node"
ONLINE = f"{_CPU}/online"
_ISOLATED = f"{_CPU}/isolated"

PATTERNS = (
    ONLINE,
    _ISOLATED,
    f"{_CPU}/cpu[0-9]*/online",
    f"{_CPU}/cpu[0-9]*/topology/physical_package_id",
    f"{_CPU}/cpu[0-9]*/topology/thread_siblings_list",
    f"{_CPU}/cpu[0-9]*/cache/index3/id",
    f"{_NODE}/node[0-9]*/cpulist",
    f"{_NODE}/node[0-9]*/distance",
    f"{_NODE}/node[0-9]*/meminfo",
)
"""Every file that `parse_topology` looks at."""


def parse_topology(files: Files) -> Topology:
    """Raises ValueError, naming the file, if one is missing or damaged, or if they disagree."""
    online = _online(files)
    sockets: dict[int, Cpus] = defaultdict(int)
    caches: dict[int, Cpus] = defaultdict(int)
    cores: dict[int, Cpus] = {}
    siblings = {cpu: _siblings(files, cpu) & online for cpu in members(online)}
    cache_files = {cpu: f"{_CPU}/cpu{cpu}/cache/index3/id" for cpu in siblings}
    has_caches = all(path in files for path in cache_files.values())
    for cpu, core in siblings.items():
        if not core >> cpu & 1 or any(siblings[other] != core for other in members(core)):
            path = f"{_CPU}/cpu{cpu}/topology/thread_siblings_list"
            raise ValueError(f"{path} leaves out CPU {cpu}, or its siblings' lists differ from it")
        cores[lowest(core)] = core
        socket = max(0, _read(files, f"{_CPU}/cpu{cpu}/topology/physical_package_id", _number))
        sockets[socket] |= 1 << cpu
        caches[_read(files, cache_files[cpu], _number) if has_caches else socket] |= 1 << cpu

    node_ids = _numbered(files, f"{_NODE}/node")
    nodes = {n: _read(files, f"{_NODE}/node{n}/cpulist", parse_cpus) & online for n in node_ids}
    return Topology(
        sockets=dict(sockets),
        numa_nodes={n: cpus for n, cpus in nodes.items() if cpus} if nodes else dict(sockets),
        caches=dict(caches),
        cores=cores,
        distances=_distances(files, node_ids),
        memory_bytes={
            n: _read(files, path, _memory_bytes)
            for n in node_ids
            if (path := f"{_NODE}/node{n}/meminfo") in files
        },
        isolated=_read(files, _ISOLATED, parse_cpus) & online if _ISOLATED in files else 0,
    )


def _online(files: Files) -> Cpus:
    if ONLINE in files:
        if online := _read(files, ONLINE, parse_cpus):
            return online
        raise ValueError(f"{ONLINE} is empty")
    online = union(
        1 << cpu
        for cpu in _numbered(files, f"{_CPU}/cpu", "/topology/")
        if cpu < MAX_CPUS
        and ((path := f"{_CPU}/cpu{cpu}/online") not in files or _read(files, path, _number))
    )
    if not online:
        raise ValueError(f"there are no CPUs under {_CPU}; give the root of a sysfs, such as /sys")
    return online


def _siblings(files: Files, cpu: int) -> Cpus:
    return _read(files, f"{_CPU}/cpu{cpu}/topology/thread_siblings_list", parse_cpus)


def _distances(files: Files, node_ids: list[int]) -> dict[int, dict[int, int]]:
    def row(text: str) -> dict[int, int]:
        numbers = [_number(word) for word in text.split()]
        if len(numbers) != len(node_ids):
            raise ValueError(f"has {len(numbers)} distances for {len(node_ids)} NUMA nodes")
        return dict(zip(node_ids, numbers, strict=True))

    paths = {node: f"{_NODE}/node{node}/distance" for node in node_ids}
    return {node: _read(files, path, row) for node, path in paths.items() if path in files}


def _numbered(files: Files, prefix: str, suffix: str = "/") -> list[int]:
    pattern = re.compile(f"{prefix}([0-9]{{1,9}}){suffix}")
    return sorted({int(match[1]) for path in files if (match := pattern.match(path))})


def _read(files: Files, path: str, parse: Callable[[str], T]) -> T:
    if path not in files:
        raise ValueError(f"{path} is missing")
    try:
        return parse(files[path].strip("\ufeff \t\r\n\0"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _number(text: str) -> int:
    if not re.fullmatch("-?[0-9]{1,18}", text):
        raise ValueError(f"{text[:40]!r} is not a number")
    return int(text)


def _memory_bytes(text: str) -> int:
    match = re.search(r"MemTotal:\s*([0-9]{1,15}) kB", text)
    if match is None:
        raise ValueError("has no MemTotal line")
    return int(match[1]) * 1024
