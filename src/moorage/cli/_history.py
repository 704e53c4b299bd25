"""What `moorage usage` and `moorage history` share."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from moorage.cli._inputs import run_with_progress, warn
from moorage.objects.errors import InputError

if TYPE_CHECKING:
    from moorage.history.questions import Words
    from moorage.history.records import Source

T = TypeVar("T")


class Form(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


Output = Annotated[Form, typer.Option("--output", "-o", help="A table, JSON or CSV.")]
History = Annotated[
    str,
    typer.Option(metavar="URL", help="sqlite:///FILE or postgresql://... [env: MOORAGE_HISTORY]"),
]
Since = Annotated[str, typer.Option(metavar="T", help="Like 2026-01-05T09:00:00Z, or 7d for ago.")]
Until = Annotated[str, typer.Option(metavar="T", help="Likewise. [default: now]")]
Queue = Annotated[str, typer.Option(metavar="PATH", help="Only this queue, and those below it.")]
User = Annotated[str, typer.Option(metavar="NAME", help="Only this user.")]


def answer(
    name: str,
    question: Callable[["Words", float], Callable[["Source"], T]],
    kind: type[T],
    words: "Words",
    where: tuple[str, str, Path | None],
) -> T:
    """`where` is the values of `--history`, `--server` and `--token-file`."""
    (history, server, token_file), work = where, question(words, time.time())
    if server and history:
        raise InputError("give --history or --server, not both")
    if server:
        from moorage.web.asking import ask_for

        query = [(key, value) for key, value in words.items() if value]
        found: T = run_with_progress(lambda *_: ask_for(server, token_file, name, query, kind))
        return found
    if token_file is not None:
        raise InputError("--token-file goes with --server")
    if not (history := history or os.environ.get("MOORAGE_HISTORY", "")):
        raise InputError("give --history URL, or --server URL to ask a running Moorage")
    from moorage.history.database import Database

    database = Database(history)
    try:
        return work(database)
    finally:
        database.close()


def warn_if_recent(complete_since: datetime | None) -> None:
    if complete_since is not None:
        since = f"{complete_since:%Y-%m-%d %H:%M:%S} UTC"
        warn([f"that scheduler has no --history, so this is complete only since {since}"])


def print_csv(rows: Iterable[Sequence[str]]) -> None:
    from moorage.objects.csv_output import as_csv

    sys.stdout.write(as_csv(rows))


def rfc3339(time: datetime | None) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}" if time else ""
