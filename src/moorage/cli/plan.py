from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli._inputs import All, Files, need_input, run_with_progress, warn
from moorage.cli._options import Config, Kubeconfig, Plugins, Queues, QueueSource, Seed
from moorage.cli._output import Format, Output, print_json
from moorage.objects.errors import InputError, MoorageError

if TYPE_CHECKING:
    from moorage.offline.whatif import Result


_FAILURES = ("pending", "evicted")
_MOST_GAPS = 20

Add = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="What if these manifests were applied? Repeatable."),
]
Drain = Annotated[
    list[str] | None,
    typer.Option(metavar="NODE", help="What if this node, or all with KEY=VALUE, were drained?"),
]
AddNodes = Annotated[
    list[str] | None,
    typer.Option(metavar="NODE:COUNT", help="What if there were COUNT more nodes like this one?"),
]
TryQueues = Annotated[
    Path | None, typer.Option(metavar="FILE", help="What if this were the queues.yaml?")
]
TryConfig = Annotated[
    Path | None, typer.Option(metavar="FILE", help="What if this were the configuration?")
]
HowMany = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Count how many more of this pod or gang would fit."),
]
Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write the result as a dashboard.")
]
FailOn = Annotated[
    list[str] | None,
    typer.Option(
        metavar="pending,evicted",
        help="Exit with 1 if pods stay pending, or are evicted, or if the plan cannot tell.",
        autocompletion=lambda: _FAILURES,
    ),
]
IgnoreKind = Annotated[
    list[str] | None,
    typer.Option(metavar="KIND", help="Objects of this unread kind make no pods. Repeatable."),
]


def command(
    files: Files = None,
    kubeconfig: Kubeconfig = None,
    config: Config = None,
    queues: Queues = None,
    queue_source: QueueSource = "",
    plugin: Plugins = None,
    add: Add = None,
    drain: Drain = None,
    add_nodes: AddNodes = None,
    try_queues: TryQueues = None,
    try_config: TryConfig = None,
    how_many: HowMany = None,
    html: Html = None,
    fail_on: FailOn = None,
    ignore_kind: IgnoreKind = None,
    seed: Seed = 0,
    everything: All = False,
    output: Output = Format.TEXT,
) -> None:
    """Schedule a dump, or a copy of a cluster, until nothing changes. Nothing is written.

    With any what-if option it prints the difference from the plan without them, and --fail-on
    counts only that difference. Files given beside --kubeconfig are taken as --add.
    """
    from moorage.cli._plan_output import as_json, print_text
    from moorage.offline.policy import Setup
    from moorage.offline.whatif import Changes, Question, answer

    need_input(files, kubeconfig)
    files, add = (
        (files or [], add or []) if kubeconfig is None else ([], (files or []) + (add or []))
    )
    failures = _failures(fail_on or [])
    more_nodes = [_node_and_count(each) for each in add_nodes or ()]
    changes = Changes(add, drain or (), more_nodes, try_config, try_queues)
    policy = Setup.read(config, queues, plugin or [], seed, queue_source)
    ignored = [*filter(None, ignore_kind or ())]
    question = Question(
        files, kubeconfig, policy, changes, how_many, ignored, output is Format.TEXT
    )
    if html is not None:
        from moorage.offline.report import answer_with_report

        result = run_with_progress(
            lambda life, show: answer_with_report(life, question, html, show)
        )
    else:
        result = run_with_progress(lambda lifetime, progress: answer(lifetime, question, progress))
    if output is Format.JSON:
        print_json(as_json(result))
    else:
        warn(result.outcome.warnings)
        print_text(result, everything)
    _fail_if(result, failures)


def _node_and_count(text: str) -> tuple[str, int]:
    node, colon, count = text.partition(":")
    if colon and not (count.isascii() and count.isdigit() and len(count) < 10):
        raise InputError(f"--add-nodes: {text!r} does not end in a count; write it like gpu-1:2")
    return node, int(count or 1)


def _failures(given: list[str]) -> list[str]:
    failures = [name.strip() for each in given for name in each.split(",")]
    for name in failures:
        if name not in _FAILURES:
            raise InputError(f"--fail-on: {name!r} is neither {' nor '.join(_FAILURES)}")
    return failures


def _fail_if(result: "Result", failures: list[str]) -> None:
    outcome, difference = result.outcome, result.difference
    pods = {
        "pending": difference.waits if difference else outcome.pending,
        "evicted": difference.evicted if difference else outcome.evicted,
    }
    found = [f"{len(pods[each]):,} {each}" for each in pods if each in failures and pods[each]]
    lines = [" and ".join(found)] if found else []
    for gap in outcome.gaps[:_MOST_GAPS] if failures else ():
        fix = f"; if it makes none, pass --ignore-kind {gap.kind}" if gap.kind else ""
        lines.append(f"cannot pass: {gap.note}{fix}")
    if lines:
        raise MoorageError("\n".join(f"--fail-on: {line}" for line in lines))
