"""Running several policies over several seeds."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from moorage.lifetime import Lifetime
from moorage.objects.csv_output import CsvOutput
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
PLACEMENTS = CsvOutput("--placements", "a list of placements", "trace_pod,node,cards")
JOBS = CsvOutput(
    "--jobs-out", "a list of jobs", "job,queue,gpus,arrival,start,end,evictions,expected_start"
)

Curve = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Run:
    policy: str
    seed: int
    figures: dict[str, Any]
    curve: Curve = ()
    """GPU allocation, against the demand so far or against time."""
    tables: Mapping[CsvOutput, Iterable[Sequence[str]]] = field(default_factory=dict)
    """The rows of each file that may be asked for."""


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
    tables: Mapping[CsvOutput, Path],
    plot: Path | None,
    inputs: Sequence[Path | None],
) -> None:
    """Refuse now what would otherwise fail after all the runs."""
    outputs: list[tuple[OutputKind, Path]] = []
    for table, pattern in tables.items():
        paths = [_path_for(pattern, name, seed) for name in names for seed in seeds]
        if len(set(paths)) < len(paths):
            several = "for several runs, put {policy} and {seed} in the name"
            raise InputError(f"{table.flag}: {several}")
        outputs += [(table.kind, path) for path in paths]
    if plot is not None:
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InputError(f"--plot: {plot} must end in .png, .svg or .pdf")
        import_module("matplotlib")
        outputs.append((PLOT, plot))
    taken: dict[Path, OutputKind] = {}
    for kind, path in outputs:
        if (other := taken.setdefault(path.absolute(), kind)) != kind:
            raise InputError(f"{kind.flag} and {other.flag} both name {path}")
        kind.check(path, inputs)


async def compare(
    contenders: Mapping[str, Contender],
    seeds: Sequence[int],
    tables: Mapping[CsvOutput, Path],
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
            for table, pattern in tables.items():
                table.write(_path_for(pattern, name, seed), run.tables[table])
            runs.append(replace(run, tables={}))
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
