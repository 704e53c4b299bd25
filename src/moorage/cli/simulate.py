"""`moorage simulate`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from moorage.cli._options import Plugins, Queues
from moorage.cli._output import Format, Output
from moorage.objects.errors import InputError


def _file(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def command(
    nodes: Annotated[Path | None, _file("CSV", "The nodes.")] = None,
    pods: Annotated[Path | None, _file("CSV", "The pods or jobs.")] = None,
    requests: Annotated[Path | None, _file("JSONL", "LLM requests to route instead.")] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="P",
            help="default (what `run` does), pack, fgd, best-fit, random, or a .py, .wasm or .yaml "
            "file. For requests: default, llm-d, upstream, original, least-load, random or a file. "
            "Repeatable. [default: default]",
        ),
    ] = None,
    inflate: Annotated[
        float | None,
        typer.Option(min=0, help="Shuffle and copy pods until they ask for this times all GPUs."),
    ] = None,
    timed: Annotated[bool, typer.Option("--timed", help="Follow Alibaba's timestamps.")] = False,
    speed: Annotated[float, typer.Option(min=0.001, max=1e9, help="Speed arrivals up.")] = 1.0,
    servers: Annotated[int, typer.Option(min=1, max=1000, help="Replicas, for --requests.")] = 8,
    seed: Annotated[list[int] | None, typer.Option(min=0, help="Repeatable. [default: 1]")] = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Run this many from each seed.")] = 1,
    config: Annotated[Path | None, _file("FILE", "The configuration of `default`.")] = None,
    queues: Queues = None,
    plugin: Plugins = None,
    placements: Annotated[Path | None, _file("CSV", "Write each pod's node and cards.")] = None,
    jobs_out: Annotated[Path | None, _file("CSV", "Write each job's start and end.")] = None,
    forecast: Annotated[
        bool, typer.Option("--forecast", help="Fill in expected_start, for --jobs-out.")
    ] = False,
    plot: Annotated[Path | None, _file("FILE", "Draw the runs: .png, .svg or .pdf.")] = None,
    output: Output = Format.TEXT,
) -> None:
    """Replay a trace through the real engine, on virtual time, and compare policies."""
    from moorage.cli._comparison import report
    from moorage.cli._inputs import run_with_progress
    from moorage.offline.simulation import comparing

    names = policy or [comparing.AS_CONFIGURED]
    names = list(dict.fromkeys(map(comparing.canonical, names)))
    all_seeds = list(dict.fromkeys(first + n for first in seed or [1] for n in range(seeds)))
    if not (speed > 0 and (inflate is None or 0 < inflate < 1e6)):
        raise InputError("--inflate and --speed take a number above 0, such as 1.3")
    if forecast and jobs_out is None:
        raise InputError("--forecast fills a column of --jobs-out; give that too")
    inputs = [nodes, pods, requests, config, queues, *(plugin or ()), *map(Path, names)]
    asked = (comparing.PLACEMENTS, placements), (comparing.JOBS, jobs_out)
    tables = {table: path for table, path in asked if path is not None}
    comparing.check_outputs(names, all_seeds, tables, plot, inputs)
    warnings: list[str] = []
    experiment: comparing.Experiment
    if requests is not None:
        from moorage.offline.simulation.requests import Routing

        if nodes or pods or inflate or timed or queues or tables:
            raise InputError("--requests goes with none of the options for nodes and pods")
        experiment = Routing(requests, servers, speed)
    elif nodes is not None and pods is not None:
        from moorage.offline.simulation.placement import Placement

        experiment = Placement(
            nodes, pods, queues, inflate, timed, speed, warnings.append, int(forecast)
        )
        if jobs_out and not experiment.timed:
            raise InputError(
                "--jobs-out needs a timed run: give the pods a duration, and no --inflate"
            )
    else:
        raise InputError("give --nodes and --pods, or --requests")
    contenders = {name: experiment.contender(name, config, plugin or []) for name in names}
    runs = run_with_progress(partial(comparing.compare, contenders, all_seeds, tables))
    report(runs, warnings, output)
    if plot is not None:
        from moorage.offline.simulation.plotting import draw

        draw(runs, plot)
