"""Times `moorage plan` from start to exit, parsing included, on synthetic dumps.

Cases:
  start         `moorage --help`, and a plan of the example cluster; the median of five runs
  plain         150,000 pending pods on 5,000 empty nodes, and a tenth of both; in apps of 50
                equal pods, each app of another size
  mixed         the same, with pods of eight sizes taking turns
  spread        plain, each app spread over three zones
  affinity      plain, each app with at most one pod on a host
  queues        plain, in 20 queues that take turns
  whatif        a drain and 100 new pods, on kubectl's JSON and YAML for 500 nodes and 20,000
                running pods
Only when named:
  deployments   plain, given as Deployments, so with default spreading over hosts and zones
  unique        plain, every pod of another size
  dump          kubectl's JSON for 5,000 nodes and 150,000 running pods (1.4 GB)
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from bench import dumps

BACKLOGS = ("plain", "mixed", "spread", "affinity", "queues")
USUAL = ("start", *BACKLOGS, "whatif")
CASES = (*USUAL, "deployments", "unique", "dump")
EXAMPLE = files("moorage") / "examples/cluster.yaml"


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float


class Runner:
    def __init__(self, folder: Path, profile: Path | None) -> None:
        self.folder = folder
        self._profiler = []
        if profile:
            spy = Path(sys.executable).with_name("py-spy")
            self._profiler = [spy, "record", "--format", "raw", "--output", profile, "--"]
        # As in an installed package, the bytecode is cached; the first run fills the cache.
        self._environment = os.environ | {"PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
        self._environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self.plan(9, EXAMPLE)
        self.moorage("--help")

    def moorage(self, *args: object) -> Run:
        command = [*self._profiler, sys.executable, "-m", "moorage", *args]
        start = time.perf_counter()
        with (self.folder / "out").open("wb") as out, (self.folder / "log").open("wb") as log:
            child = subprocess.Popen(
                map(str, command), stdout=out, stderr=log, env=self._environment
            )
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if status and not self._profiler:
            sys.exit((self.folder / "log").read_text())
        peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return Run(seconds, usage.ru_utime + usage.ru_stime, peak)

    def plan(self, expected: int, *args: object) -> Run:
        """Stops the benchmark unless `expected` pods are placed."""
        run = self.moorage("plan", *args, "-o", "json")
        text = (self.folder / "out").read_text()
        placed = len(json.JSONDecoder().raw_decode(text, text.index("{"))[0]["placed"])
        if placed != expected:
            sys.exit(f"{args[0]}: placed {placed:,} pods of {expected:,}")
        return run


def report(name: str, run: Run, tenth: Run | None = None) -> None:
    ratio = f"{run.cpu_seconds / tenth.cpu_seconds:9.1f}" if tenth else ""
    figures = f"{run.seconds:>9.2f}{run.cpu_seconds:>8.2f}{run.peak_mib:>8.0f}"
    print(f"{name:<42}{figures}{ratio}", flush=True)


def measure(case: str, runner: Runner, scale: float) -> None:
    path = runner.folder / "dump.json"
    nodes, pods = round(5000 * scale), round(150_000 * scale)
    if case == "start":
        report("--help", sorted(runner.moorage("--help") for _ in range(5))[2])
        report("the example cluster", sorted(runner.plan(9, EXAMPLE) for _ in range(5))[2])
    elif case == "dump":
        dumps.write_kubectl(path, nodes, pods)
        report(f"dump, {path.stat().st_size / 1e6:,.0f} MB", runner.plan(0, path))
    elif case == "whatif":
        more = runner.folder / "more.json"
        dumps.write_backlog(more, 0, 100, "spread")
        for each in (path, path.with_suffix(".yaml")):
            dumps.write_kubectl(each, 500, 20_000)
            name = f"whatif, {each.stat().st_size / 1e6:,.0f} MB of {each.suffix[1:].upper()}"
            report(name, runner.plan(140, each, "--add", more, "--drain", "node-0"))
    else:
        tenth = None
        for part in (10, 1):
            dumps.write_backlog(path, nodes // part, pods // part, case)
            run = runner.plan(pods // part, path)
            report(f"{case}, {pods // part:,} pods, {nodes // part:,} nodes", run, tenth)
            tenth = run


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="the usual ones if none is given")
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks the large cases")
    parser.add_argument("--profile", type=Path, help="write py-spy's stacks of the last run here")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(Path(folder), args.profile)
        print(f"{'case':<42}{'wall s':>9}{'CPU s':>8}{'MiB':>8}{'x tenth':>9}")
        for case in args.cases or USUAL:
            measure(case, runner, args.scale)


if __name__ == "__main__":
    main()
