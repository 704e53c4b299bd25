"""Sets of CPUs, and the kernel's way of writing them: `0-3,8`.

A set is an int whose bit n stands for CPU n. Allocation is mostly intersecting and counting, which
`&` and `bit_count` do in one step, however many CPUs there are.
"""

import re
from collections.abc import Iterable
from functools import reduce
from operator import or_

Cpus = int

# The most that Linux can be built for.
MAX_CPUS = 8192
_MAX_LENGTH = 6 * MAX_CPUS
_ITEM = re.compile(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", re.ASCII)


def parse_cpus(text: str) -> Cpus:
    """Read a CPU list, or raise ValueError."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"a CPU list cannot be longer than {_MAX_LENGTH} characters")
    text = text.strip(" \t\r\n\0")
    cpus = 0
    for item in text.split(",") if text else ():
        match = _ITEM.fullmatch(item)
        if match is None:
            raise ValueError(f"{text[:40]!r} is not a CPU list; write one like 0-3,8")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"the CPU range {first}-{last} runs backwards")
        if last >= MAX_CPUS:
            raise ValueError(f"there is no CPU {last}; ids end at {MAX_CPUS - 1}")
        cpus |= (2 << last) - (1 << first)
    return cpus


def format_cpus(cpus: Cpus) -> str:
    runs = []
    while cpus:
        first = lowest(cpus)
        # Adding a run's lowest bit clears the run and carries into the bit above it.
        carried = cpus + (1 << first)
        last = lowest(carried) - 1
        runs.append(f"{first}-{last}" if last > first else str(first))
        cpus &= carried
    return ",".join(runs)


def lowest(cpus: Cpus) -> int:
    return (cpus & -cpus).bit_length() - 1


def members(cpus: Cpus) -> list[int]:
    """The ids in ascending order."""
    ids = []
    while cpus:
        ids.append(lowest(cpus))
        cpus &= cpus - 1
    return ids


def union(sets: Iterable[Cpus]) -> Cpus:
    return reduce(or_, sets, 0)
