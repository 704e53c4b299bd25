"""Tables for people. Only a terminal gets wrapped lines, so that piped output can be searched."""

import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from shutil import get_terminal_size

import typer

from moorage.cli._output import printable
from moorage.objects.quantity import format_amount
from moorage.objects.size import accelerator_unit

_NARROWEST = 30
_NAMES = 3


def heading(text: str, colour: str | None = None) -> None:
    typer.secho(printable(text), bold=True, fg=colour)


def table(rows: Iterable[Sequence[str]], total: int = 0, limit: int | None = None) -> None:
    """Indented columns, of which the last may wrap. `total` is for saying how many were cut."""
    cells = [[printable(cell) for cell in row] for row in islice(rows, limit)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for *first, last in cells:
        start = "  " + "".join(
            f"{cell:<{width}}  " for cell, width in zip(first, widths, strict=False)
        )
        room = get_terminal_size().columns - len(start)
        wraps = sys.stdout.isatty() and room >= _NARROWEST
        lines = textwrap.wrap(last, room, break_on_hyphens=False) if wraps else [last]
        print((start + f"\n{' ' * len(start)}".join(lines)).rstrip())
    if total > len(cells):
        print(f"  and {total - len(cells):,} more; --all or -o json shows them")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(names: Sequence[str], everything: bool = False) -> str:
    if everything or len(names) <= _NAMES + 1:
        return ", ".join(names)
    return f"{', '.join(names[:_NAMES])} and {len(names) - _NAMES:,} more"


def main_request(requests: Mapping[str, int]) -> str:
    """The accelerators, or else the CPUs."""
    names = [name for name in requests if accelerator_unit(name) and requests[name]] or ["cpu"]
    return ", ".join(f"{format_amount(name, requests.get(name, 0))} {name}" for name in names)


def roughly(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 60:
        return f"{seconds:.0f}s"
    if minutes < 60:
        return f"{minutes}m"
    if minutes < 24 * 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes // (24 * 60)}d{minutes // 60 % 24:02}h"
