"""`moorage history`."""

from pathlib import Path
from typing import Annotated

import typer

from moorage.cli import _history
from moorage.cli._history import Form, History, Output, Queue, Since, Until, User
from moorage.cli._inputs import All, warn
from moorage.cli._options import Server, TokenFile
from moorage.cli._output import print_json
from moorage.cli._tables import counted

_ROWS = 40


def command(
    history: History = "",
    server: Server = "",
    token_file: TokenFile = None,
    job: Annotated[str, typer.Option(metavar="NS/NAME", help="A job, or one of its pods.")] = "",
    since: Since = "",
    until: Until = "",
    queue: Queue = "",
    user: User = "",
    limit: Annotated[int | None, typer.Option(min=1, help="Only the newest N jobs.")] = None,
    everything: All = False,
    trace: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Write them as --pods for `simulate`.")
    ] = None,
    output: Output = Form.TEXT,
) -> None:
    """Show jobs' waits, runs and evictions, the newest first."""
    from moorage.cli._history_output import csv_rows, print_jobs
    from moorage.history.questions import MOST_JOBS_SERVED, ask_history, ask_trace
    from moorage.history.stories import HistoryReport
    from moorage.history.trace import TRACE, TraceReport

    short = output is Form.TEXT and not (everything or trace or limit)
    most = _ROWS if short else limit or (MOST_JOBS_SERVED if server else "")
    words = {"job": job, "since": since, "until": until, "queue": queue, "user": user}
    words["limit"], where = str(most), (history, server, token_file)
    cut = f"only the newest {most} jobs are there; narrow it with --since and --until"
    if trace is not None:
        TRACE.kind.check(trace)
        made = _history.answer("trace", ask_trace, TraceReport, words, where)
        TRACE.write(trace, made.rows)
        warn([cut] if made.more and not limit else [])
        jobs = len({row[0] for row in made.rows})
        if output is Form.JSON:
            print_json({"trace": str(trace), "jobs": jobs})
        else:
            typer.echo(f"Wrote {counted(jobs, 'job')} to {trace}", err=True)
        return
    found = _history.answer("history", ask_history, HistoryReport, words, where)
    warn([cut] if found.more and not (short or limit) else [])
    if output is Form.JSON:
        print_json(found)
        return
    _history.warn_if_recent(found.complete_since)
    if output is Form.CSV:
        _history.print_csv(csv_rows(found.jobs))
    else:
        print_jobs(found.jobs, in_full=bool(job), cut_short=short and found.more)
