"""Amounts of resources by name: millicores of cpu, and whole units of everything else."""

from collections.abc import Iterable, Mapping

Resources = Mapping[str, int]

MAX_AMOUNT = 2**63 - 1


def add(total: dict[str, int], more: Resources, times: int = 1) -> None:
    for name, amount in more.items():
        total[name] = total.get(name, 0) + amount * times


def total_of(parts: Iterable[Resources]) -> dict[str, int]:
    total: dict[str, int] = {}
    for part in parts:
        add(total, part)
    return total
