"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="A KubeSchedulerConfiguration.")
]
Queues = Annotated[
    Path | None, typer.Option("--queues", metavar="FILE", help="A YuniKorn queues.yaml.")
]
QueueSource = Annotated[
    str,
    typer.Option(
        "--queue-source",
        metavar="NAME",
        help="If there are several, read only the queues of volcano, kai, kueue or yunikorn.",
    ),
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE", help="Turn on the plugins in this file. Repeatable."),
]
Kubeconfig = Annotated[
    Path | None, typer.Option("--kubeconfig", metavar="FILE", help="How to reach the cluster.")
]
Seed = Annotated[int, typer.Option("--seed", min=0, help="Breaks ties between equal nodes.")]
Server = Annotated[
    str, typer.Option(metavar="URL", help="Ask a running Moorage, like http://127.0.0.1:9080.")
]
TokenFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Holds the token that --server requires.")
]
