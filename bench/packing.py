"""GPU allocation on Alibaba's 2023 trace at 130% demand, beside the FGD paper's. Simulated.

    python -m bench.packing [--trace DIR] [--list NAME]... [--policy P]... [--seeds N]

DIR holds `openb_node_list_gpu_node.csv` and `openb_pod_list_NAME.csv`, from `data/csv` of
github.com/hkust-adsl/kubernetes-scheduler-simulator. Each run is one `moorage simulate`. Its
allocation is recounted here from `--placements`, with none of Moorage's code.
"""

import argparse
import csv
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean, median

POLICIES = ("random", "best-fit", "fgd", "pack")
# Means of ten seeds, from the results that the paper's authors keep beside their simulator.
PUBLISHED = {
    "default": {"random": 87.47, "best-fit": 93.08, "fgd": 95.39},
    "gpuspec33": {"random": 86.46, "best-fit": 93.09, "fgd": 94.55},
    "multigpu50": {"random": 90.27, "best-fit": 95.74, "fgd": 97.18},
    "gpushare100": {"random": 79.44, "best-fit": 85.01, "fgd": 86.90},
    "cpu250": {"random": 80.41, "best-fit": 91.45, "fgd": 93.41},
}


def rows(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def recount(nodes_file, pods_file, placements_file):
    """The share of all GPU that is allocated. Raises ValueError if a placement is illegal."""
    nodes = {row["sn"]: row for row in rows(nodes_file)}
    pods = {row["name"]: row for row in rows(pods_file)}
    used, allocated = Counter(), 0
    for row in rows(placements_file):
        if not row["node"]:
            continue
        pod, node = pods[row["trace_pod"]], nodes[row["node"]]
        cards = {int(each) for each in row["cards"].split()}
        if len(cards) != int(pod["num_gpu"]) or not cards <= set(range(int(node["gpu"]))):
            raise ValueError(f"wrong cards: {row}")
        if cards and pod.get("gpu_spec") and node["model"] not in pod["gpu_spec"].split("|"):
            raise ValueError(f"wrong model: {row}")
        asked = [(name, int(pod[name]), int(node[name])) for name in ("cpu_milli", "memory_mib")]
        asked += [(f"card {card}", int(pod["gpu_milli"]), 1000) for card in cards]
        for name, amount, capacity in asked:
            used[row["node"], name] += amount
            if used[row["node"], name] > capacity:
                raise ValueError(f"{name} is overfilled: {row}")
        allocated += len(cards) * int(pod["gpu_milli"])
    return allocated / (1000 * sum(int(node["gpu"]) for node in nodes.values()))


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(folder, name, policy, seed):
    """The allocation in percent, and the CPU seconds of the whole command."""
    nodes, pods = folder / "openb_node_list_gpu_node.csv", folder / f"openb_pod_list_{name}.csv"
    with tempfile.TemporaryDirectory() as scratch:
        placements = Path(scratch, "placements.csv")
        command = [sys.executable, "-m", "moorage", "simulate", "--nodes", nodes, "--pods", pods]
        command += ["--inflate", "1.3", "--policy", policy, "--seed", str(seed), "-o", "json"]
        before = cpu_seconds_of_children()
        done = subprocess.run([*command, "--placements", placements], capture_output=True)
        seconds = cpu_seconds_of_children() - before
        if done.returncode:
            raise RuntimeError(done.stderr.decode())
        counted = recount(nodes, pods, placements)
    claimed = json.loads(done.stdout)["runs"][0]["gpu_allocation"]
    if abs(claimed - counted) > 1e-9:
        raise ValueError(f"{policy}, seed {seed}: reported {claimed}, but recounted {counted}")
    return 100 * counted, seconds


def main():
    data = Path(os.environ.get("MOORAGE_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trace", type=Path, default=data / "gpu-trace", metavar="DIR")
    parser.add_argument("--list", action="append", metavar="NAME", help="such as gpuspec33")
    parser.add_argument("--policy", action="append", metavar="P")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 4))
    args = parser.parse_args()
    print(f"Simulated: GPUs allocated at 130% demand, in %, over {args.seeds} seeds.")
    print(f"{'pod list':12} {'policy':9} {'mean':>6} {'min-max':>12} {'paper':>6} {'CPU s/run':>9}")
    with ProcessPoolExecutor(args.jobs) as pool:
        runs = {
            key: [pool.submit(run, args.trace, *key, seed + 1) for seed in range(args.seeds)]
            for key in product(args.list or ["default"], args.policy or POLICIES)
        }
        try:
            for (name, policy), futures in runs.items():
                shares, seconds = zip(*[each.result() for each in futures], strict=True)
                paper = PUBLISHED.get(name, {}).get(policy)
                print(
                    f"{name:12} {policy:9} {fmean(shares):6.2f} "
                    f"{min(shares):6.2f}-{max(shares):5.2f} "
                    f"{f'{paper:.2f}' if paper else '':>6} {median(seconds):9.1f}",
                    flush=True,
                )
        finally:
            pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
