"""Times `moorage plan` from start to exit, parsing included, on synthetic dumps.

Cases:
  small                       the example cluster
  plain spread affinity       150,000 pending pods on 5,000 empty nodes, and a tenth of that;
  queues unique               in apps of 50 equal pods, except in `unique`, where all differ
  whatif                      a drain and 100 new pods, on kubectl's JSON and YAML for 500 nodes
                              and 20,000 running pods
  dump                        kubectl's JSON for 5,000 nodes and 150,000 running pods (1.4 GB)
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

from bench import dumps

BACKLOGS = ("plain", "spread", "affinity", "queues", "unique")
CASES = ("small", *BACKLOGS, "whatif", "dump")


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
        self.plan(files("moorage") / "examples/cluster.yaml")

    def plan(self, *args: object) -> tuple[float, float, float, int]:
        """Seconds on the clock, seconds of CPU, peak MiB, and how many pods were placed."""
        command = [*self._profiler, sys.executable, "-m", "moorage", "plan", *args, "-o", "json"]
        output = self.folder / "plan.json"
        start = time.perf_counter()
        with output.open("wb") as out, (self.folder / "log").open("wb") as log:
            child = subprocess.Popen(
                map(str, command), stdout=out, stderr=log, env=self._environment
            )
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if status and not self._profiler:
            sys.exit((self.folder / "log").read_text())
        text = output.read_text()
        plan, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
        peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return seconds, usage.ru_utime + usage.ru_stime, peak, len(plan["placed"])

    def report(self, name: str, expected: int, *args: object, tenth: float = 0) -> float:
        seconds, cpu, peak, placed = self.plan(*args)
        if placed != expected:
            sys.exit(f"{name}: placed {placed:,} pods of {expected:,}")
        ratio = f"{cpu / tenth:9.1f}" if tenth else ""
        print(f"{name:<34}{placed:>8,}{seconds:>9.2f}{cpu:>8.2f}{peak:>8.0f}{ratio}", flush=True)
        return cpu


def run(case: str, runner: Runner, scale: float) -> None:
    path = runner.folder / "dump.json"
    nodes, pods = round(5000 * scale), round(150_000 * scale)
    if case == "small":
        runner.report("small", 9, files("moorage") / "examples/cluster.yaml")
    elif case in BACKLOGS:
        cpu = 0.0
        for part in (10, 1):
            dumps.write_backlog(path, nodes // part, pods // part, case)
            cpu = runner.report(f"{case}, {nodes // part:,} nodes", pods // part, path, tenth=cpu)
    elif case == "dump":
        dumps.write_kubectl(path, nodes, pods)
        runner.report(f"dump, {path.stat().st_size / 1e6:,.0f} MB", 0, path)
    else:
        more = runner.folder / "more.json"
        dumps.write_backlog(more, 0, 100, "spread")
        for each in (path, path.with_suffix(".yaml")):
            dumps.write_kubectl(each, 500, 20_000)
            name = f"whatif, {each.stat().st_size / 1e6:,.0f} MB of {each.suffix[1:].upper()}"
            runner.report(name, 140, each, "--add", more, "--drain", "node-0")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="all of them if none is given")
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks the large cases")
    parser.add_argument("--profile", type=Path, help="write py-spy's stacks of the last run here")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(Path(folder), args.profile)
        print(f"{'case':<34}{'placed':>8}{'wall s':>9}{'CPU s':>8}{'MiB':>8}{'x tenth':>9}")
        for case in args.cases or CASES:
            run(case, runner, args.scale)


if __name__ == "__main__":
    main()
