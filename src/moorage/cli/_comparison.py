"""What `moorage simulate` prints."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.table import Table

from moorage.cli._inputs import warn
from moorage.cli._output import Format, console, print_json, printable
from moorage.offline.simulation.comparing import Run, by_policy, means

_WIDEST = 240


def _seconds(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.3g} s"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "gpu_allocation": ("GPUs used", "{:.2%}".format),
    "range": ("min-max", str),
    "cpu_allocation": ("cpu used", "{:.1%}".format),
    "fragmentation": ("fragmented", "{:.2%}".format),
    "unplaced": ("unplaced", "{:,.0f}".format),
    "wait_mean": ("mean wait", _seconds),
    "wait_p95": ("p95 wait", _seconds),
    "wait_max": ("max wait", _seconds),
    "large_wait_mean": ("large jobs wait", _seconds),
    "completion_mean": ("mean completion", _seconds),
    "fairness": ("fairness", "{:.3f}".format),
    "preemptions": ("preempted", "{:,.0f}".format),
    "lost_gpu_hours": ("GPU hours lost", "{:,.1f}".format),
    "refused": ("refused", "{:,.0f}".format),
    "ttft_p50": ("TTFT p50", _seconds),
    "ttft_p90": ("TTFT p90", _seconds),
    "ttft_p99": ("TTFT p99", _seconds),
    "latency_p50": ("latency p50", _seconds),
    "cache_hit_ratio": ("cache hits", "{:.1%}".format),
    "output_tokens_per_second": ("tokens/s", "{:,.0f}".format),
}


def report(runs: Sequence[Run], warnings: Sequence[str], output: Format) -> None:
    groups = by_policy(runs)
    averages = {name: means([run.figures for run in own]) for name, own in groups.items()}
    warn(warnings)
    if output is Format.JSON:
        rows = [{"policy": run.policy, "seed": run.seed, **run.figures} for run in runs]
        print_json({"runs": rows, "means": averages, "warnings": warnings})
        return
    seeds = len(runs) // len(groups)
    queues: dict[tuple[str, str], Any] = {}
    for name, figures in averages.items():
        if seeds > 1 and "gpu_allocation" in figures:
            percents = [100 * run.figures["gpu_allocation"] for run in groups[name]]
            figures["range"] = f"{min(percents):.2f}-{max(percents):.2f}"
        if len(figures.get("queues", ())) > 1:
            queues |= {(name, queue): own for queue, own in figures["queues"].items()}
        else:
            figures.pop("fairness", None)
        if "makespan" not in figures:
            figures.pop("preemptions", None)
        if not any(run.figures.get("preemptions") for run in runs):
            figures.pop("lost_gpu_hours", None)
    print(f"Simulated; means over {seeds} seeds." if seeds > 1 else "Simulated; one seed.")
    _print_table(["policy"], {(name,): figures for name, figures in averages.items()})
    if queues:
        _print_table(["policy", "queue"], queues)


def _print_table(keys: Sequence[str], rows: Mapping[Any, Mapping[str, Any]]) -> None:
    shown = [name for name in _COLUMNS if all(name in figures for figures in rows.values())]
    table = Table(*keys, box=None, pad_edge=False)
    for name in shown:
        table.add_column(_COLUMNS[name][0], justify="right")
    for key, figures in rows.items():
        table.add_row(*map(printable, key), *(_COLUMNS[name][1](figures[name]) for name in shown))
    terminal = console()
    terminal.width = _WIDEST  # a wrapped row is better than a figure cut short
    terminal.print("", table)
