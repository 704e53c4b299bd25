"""`moorage usage`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli import _history
from moorage.cli._history import Form, History, Output, Queue, Since, Until, User
from moorage.cli._options import Server, TokenFile
from moorage.cli._output import print_json
from moorage.cli._tables import heading, table

if TYPE_CHECKING:
    from moorage.history.usage import UsageReport


def command(
    history: History = "",
    server: Server = "",
    token_file: TokenFile = None,
    by: Annotated[str, typer.Option(metavar="queue|user|namespace", help="Whose use.")] = "queue",
    since: Since = "",
    until: Until = "",
    step: Annotated[str, typer.Option(metavar="1d", help="Split it into times this long.")] = "",
    queue: Queue = "",
    user: User = "",
    output: Output = Form.TEXT,
) -> None:
    """Show who used what: pods' requests, times the hours for which they held a node."""
    from moorage.history.questions import ask_usage
    from moorage.history.usage import UsageReport

    words = {"by": by, "since": since, "until": until, "step": step, "queue": queue, "user": user}
    found = _history.answer("usage", ask_usage, UsageReport, words, (history, server, token_file))
    if output is Form.JSON:
        print_json(found)
        return
    _history.warn_if_recent(found.complete_since)
    if output is Form.CSV:
        _history.print_csv(_rows(found, by, "{:.6f}"))
    elif found.usage:
        heading("Hours, with cpu in cores and memory in GiB")
        header, *rows = _rows(found, by, "{:,.2f}")
        table([[cell if "/" in cell else cell.upper() for cell in header], *rows])
    else:
        print("Nothing ran in that time.")


def _rows(found: "UsageReport", by: str, form: str) -> Iterator[list[str]]:
    names = {name for use in found.usage for name in use.hours}
    resources = sorted(names, key=lambda name: ("/" not in name, name))
    yield [*(["from"] if found.buckets else ()), by, *resources]
    for use in () if found.buckets else found.usage:
        yield [use.name, *(form.format(use.hours.get(name, 0)) for name in resources)]
    for index, start in enumerate(found.buckets):
        for use in found.usage:
            hours = {name: series[index] for name, series in (use.series or {}).items()}
            if any(hours.values()):
                cells = (form.format(hours.get(name, 0)) for name in resources)
                yield [_history.rfc3339(start), use.name, *cells]
