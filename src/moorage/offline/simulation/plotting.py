"""Runs as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from moorage.offline.simulation.comparing import PLOT, PLOT_CREATOR, Run, by_policy, means


def draw(runs: Sequence[Run], path: Path) -> None:
    groups = {name.replace("$", r"\$"): own for name, own in by_policy(runs).items()}
    averages = {name: means([run.figures for run in own]) for name, own in groups.items()}
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle("Simulated")
    left, right = figure.subplots(1, 2)
    known = runs[0].figures
    if "ttft_p50" in known:
        _bars(left, averages, "Cache hit ratio, %", ["cache_hit_ratio"], 100)
        _bars(right, averages, "Seconds to first token", ["ttft_p50", "ttft_p90", "ttft_p99"], 1)
    elif "wait_p50" in known:
        _curves(left, groups, timed=True)
        _bars(right, averages, "Seconds of waiting", ["wait_p50", "wait_p95", "wait_max"], 1)
    else:
        _curves(left, groups, timed=False)
        _bars(right, averages, "Fragmentation at the end, %", ["fragmentation"], 100)
    figure.legend(*right.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    with PLOT.open(path) as stream:
        form = path.suffix[1:].lower()
        figure.savefig(stream, format=form, dpi=130, metadata={"Creator": PLOT_CREATOR})


def _curves(axes: Any, groups: dict[str, list[Run]], timed: bool) -> None:
    for colour, own in enumerate(groups.values()):
        for run in own:
            # Without time, allocation follows demand until pods are refused, so show the gap.
            points = [
                (x / 3600, 100 * y) if timed else (100 * x, 100 * (min(x, 1) - y))
                for x, y in run.curve
            ]
            axes.plot(*zip(*points, strict=True), color=f"C{colour}", linewidth=1)
    axes.set_xlabel("Hours" if timed else "GPUs asked for so far, % of all")
    axes.set_title("GPUs allocated, %" if timed else "GPUs wanted but left idle, %")


def _bars(
    axes: Any, averages: dict[str, dict[str, Any]], title: str, names: Sequence[str], scale: int
) -> None:
    width = 0.8 / len(averages)
    for index, (policy, figures) in enumerate(averages.items()):
        places = [n - 0.4 + width * (index + 0.5) for n in range(len(names))]
        bars = axes.bar(places, [scale * figures[each] for each in names], width, label=policy)
        axes.bar_label(bars, fmt=lambda n: f"{n:,.0f}" if n >= 100 else f"{n:.3g}", fontsize=7)
    axes.set_xticks(range(len(names)), [name.rpartition("_")[2] for name in names])
    axes.tick_params(bottom=False, labelbottom=len(names) > 1)
    axes.set_title(title)
