"""Running several policies over several seeds."""

import csv
import io
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError
from moorage.objects.outputs import OutputKind
from moorage.offline.progress import Progress
from moorage.offline.simulation.sheet import spelling

PACKERS = ("pack", "fgd", "best-fit", "random")
AS_CONFIGURED = "default"

PLOT_CREATOR = "moorage simulate"
PLOT = OutputKind(
    "--plot", "an earlier plot", rb"(?s)\A(?:\x89PNG|<\?xml|%PDF).*[\0>(]moorage simulate"
)
_PLACEMENTS = OutputKind("--placements", "a list of placements", rb"\Atrace_pod,node,cards\r?\n")
_FORMULA = re.compile(r"(?:^|(?<=[;\t]))(?=[ \"]*[-+=@])")

Curve = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Run:
    policy: str
    seed: int
    figures: dict[str, Any]
    curve: Curve = ()
    """GPU allocation, against the demand so far or against time."""
    placements: Sequence[tuple[str, str, list[int]]] = ()
    """Each pod's name in the trace, its node, and its cards."""


Contender = Callable[[Lifetime, int, Progress], Awaitable[Run]]
"""Makes one run, with one seed."""


class Experiment(Protocol):
    def contender(self, name: str, config: Path | None, plugins: Sequence[Path]) -> Contender:
        """Raises InputError, so that a wrong name or file is reported before any run."""


def canonical(name: str) -> str:
    """`BestFit` is `best-fit`."""
    return next((each for each in PACKERS if spelling(each) == spelling(name)), name)


def files_of(
    name: str, known: Collection[str], config: Path | None, plugins: Sequence[Path]
) -> tuple[Path | None, Sequence[Path]]:
    """A policy that is a file takes the place of `config`, or joins `plugins`."""
    suffix = Path(name).suffix.lower()
    if suffix in (".yaml", ".yml", ".json"):
        return Path(name), plugins
    if suffix in (".py", ".wasm", ".wat"):
        return config, list(dict.fromkeys([*plugins, Path(name)]))
    if name not in known:
        raise InputError(
            f"--policy: {name!r} is none of {', '.join(known)}, nor a plugin or configuration file"
        )
    return config, plugins


def check_outputs(
    names: Sequence[str],
    seeds: Sequence[int],
    placements: Path | None,
    plot: Path | None,
    inputs: Sequence[Path | None],
) -> None:
    """Refuse now what would otherwise fail after all the runs."""
    paths = [_path_for(placements, name, seed) for name in names for seed in seeds if placements]
    if len(set(paths)) < len(paths):
        raise InputError("--placements: for several runs, put {policy} and {seed} in the name")
    if plot is not None:
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InputError(f"--plot: {plot} must end in .png, .svg or .pdf")
        import_module("matplotlib")
        if plot.absolute() in map(Path.absolute, paths):
            raise InputError(f"--plot and --placements both name {plot}")
        PLOT.check(plot, inputs)
    for path in paths:
        _PLACEMENTS.check(path, inputs)


async def compare(
    contenders: Mapping[str, Contender],
    seeds: Sequence[int],
    placements: Path | None,
    lifetime: Lifetime,
    progress: Progress,
) -> list[Run]:
    def show(name: str, seed: int, line: str) -> None:
        progress(f"{name}, seed {seed}: {line}")

    runs = []
    for name, contender in contenders.items():
        for seed in seeds:
            async with lifetime.child(f"policy {name}") as own:
                run = await contender(own, seed, partial(show, name, seed))
            if placements is not None:
                _write_placements(run, _path_for(placements, name, seed))
            runs.append(replace(run, placements=()))
    return runs


def by_policy(runs: Sequence[Run]) -> dict[str, list[Run]]:
    names = dict.fromkeys(run.policy for run in runs)
    return {name: [run for run in runs if run.policy == name] for name in names}


def means(figures: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Of each figure, over the runs that have it."""
    result = {}
    for name in dict.fromkeys(name for each in figures for name in each):
        values = [each[name] for each in figures if name in each]
        result[name] = means(values) if isinstance(values[0], dict) else fmean(values)
    return result


def _path_for(pattern: Path, policy: str, seed: int) -> Path:
    return Path(str(pattern).replace("{seed}", str(seed)).replace("{policy}", Path(policy).stem))


def _write_placements(run: Run, path: Path) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(("trace_pod", "node", "cards"))
    for pod, node, cards in run.placements:
        writer.writerow((_as_text(pod), _as_text(node), " ".join(map(str, cards))))
    with _PLACEMENTS.open(path) as stream:
        stream.write(text.getvalue().encode())


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running the cell as a formula.

    Where spreadsheets split at semicolons or tabs, what follows one begins a cell too.
    """
    return _FORMULA.sub("'", cell)
