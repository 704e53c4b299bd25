"""Moorage on a full cluster, where hundreds of gangs wait. `full_cluster.py` describes it.

Cases:
  plan       200 nodes and 100 gangs, ten times that, and 150,000 plain pods for comparison
  huge       plan, 5,000 nodes and 10,000 gangs
  explain    200 nodes and 10 gangs
  simulate   the same jobs at 40% and at 130% load, and traces that grow
  helios     with --helios FILE, SenseTime's trace on 110 nodes
  victims    as in `victims.py`
  live       beside kube-scheduler, as in `full_live.py`
  slurm      a real Slurm controller, as in `slurm.py`, if it is installed
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from bench import dumps, full_live, traces, victims
from bench.full_cluster import FullCluster
from bench.plan import Runner, report
from moorage.lifetime import run

CASES = ("plan", "huge", "explain", "simulate", "helios", "victims", "live", "slurm")


def on_files(runner: Runner, command: str, nodes: int, gangs: int) -> None:
    files = FullCluster(nodes).write(runner.folder, gangs)
    report(
        f"{command}, {nodes:,} nodes, {gangs:,} gangs",
        runner.moorage(command, *files, "-o", "json"),
    )


def simulate(runner: Runner, name: str, files: list[object]) -> None:
    report(name, runner.moorage("simulate", *files, "--policy", "pack", "-o", "json"))
    result = json.loads((runner.folder / "out").read_text())["runs"][0]
    print(
        f"  simulated waits: mean {result['wait_mean']:,.0f} s, longest {result['wait_max']:,.0f} s"
    )


def measure(case: str, runner: Runner, options: argparse.Namespace) -> None:
    if case == "plan":
        on_files(runner, "plan", 200, 100)
        on_files(runner, "plan", 2000, 1000)
        dumps.write_backlog(path := runner.folder / "dump.json", 5000, 150_000, "plain")
        report("plan, 150,000 plain pods", runner.plan(150_000, path))
    elif case == "huge":
        on_files(runner, "plan", 5000, 10_000)
    elif case == "explain":
        on_files(runner, "explain", 200, 10)
    elif case == "simulate":
        for jobs, load in ((2000, 0.4), (2000, 1.3), (4000, 1.3), (8000, 1.3)):
            files = traces.made_up(runner.folder, jobs, load)
            simulate(runner, f"simulate, {jobs:,} jobs at {load:.0%}", files)
    elif case == "helios" and options.helios:
        for order in ("default", "shortest-first"):
            files = traces.helios(
                runner.folder, options.helios, 110, **{"moorage.dev/order": order}
            )
            simulate(runner, f"simulate, Helios, {order}", files)
    elif case == "victims":
        victims.main()
    elif case == "live":
        for nodes in options.nodes:
            rows = ["reclaim"] if nodes == 1000 else ["idle", "churn", "freed"]
            peer = nodes != 1000 and not options.alone
            run(partial(full_live.measure, nodes, rows, peer, options.seconds))
    elif case == "slurm" and shutil.which("slurmctld"):
        for nodes in set(options.nodes) - {1000}:
            subprocess.run([sys.executable, "-m", "bench.slurm", str(nodes), "1000"], check=True)
    else:
        print(f"{case}: skipped")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="all if none is given")
    add("--helios", type=Path, help="jobs.csv.gz, with job, user, gpus, arrival and duration")
    add("--nodes", type=int, nargs="+", default=[200, 2000, 1000], help="live; 1000 is the reclaim")
    add("--seconds", type=int, default=100, help="of churn")
    add("--alone", action="store_true", help="without kube-scheduler")
    add("--profile", type=Path, help="write py-spy's stacks of the last offline run here")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(Path(folder), options.profile)
        print(f"{'case':<42}{'wall s':>9}{'CPU s':>8}{'MiB':>8}")
        for case in options.cases or CASES:
            measure(case, runner, options)


if __name__ == "__main__":
    main()
