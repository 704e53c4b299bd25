"""`moorage check`."""

from typing import Annotated

import typer

from moorage.cli._options import Config, Kubeconfig, Plugins, Queues, QueueSource
from moorage.cli._output import Format, Output, print_json, printable


def command(
    kubeconfig: Kubeconfig = None,
    namespace: Annotated[
        str, typer.Option(metavar="NS", help="Where it would run, and look for queues.")
    ] = "",
    scheduler_name: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name to serve. Repeatable. [default: moorage]"),
    ] = None,
    service_account: Annotated[
        str, typer.Option(metavar="NS/NAME", help="Check this account's rights, not your own.")
    ] = "",
    config: Config = None,
    queues: Queues = None,
    queue_source: QueueSource = "",
    plugin: Plugins = None,
    output: Output = Format.TEXT,
) -> None:
    """Say what Moorage would meet on a cluster, and what to do about it. Changes nothing.

    Covers rights, custom resources, other schedulers, the queues, and pods that it does not model.
    Exits with 1 if there is a problem, and with 0 if there are only warnings.
    """
    from moorage import lifetime
    from moorage.live.checking.findings import Level
    from moorage.live.checking.program import check
    from moorage.live.options import Options

    options = Options.from_flags(locals())
    findings = lifetime.run(lambda life: check(life, options, service_account))
    ready = all(each.level is not Level.PROBLEM for each in findings)
    if output is Format.JSON:
        print_json({"ready": ready, "findings": findings})
    else:
        for each in findings:
            print(f"{each.level:<8} {each.topic:<11} {printable(each.message)}")
            if each.fix:
                print(f"{'':<20} fix: {printable(each.fix)}")
    if not ready:
        raise typer.Exit(1)
