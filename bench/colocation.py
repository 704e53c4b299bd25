"""A service's latency alone and beside busy batch, with real containerd, kubelet and cgroups.

Needs root on Debian with cgroup v1, as `make test-peers` does.
"""

import asyncio
import json
import statistics
import tempfile
from pathlib import Path

from moorage.sandbox.programs import find_programs
from tests.agent.real_node.outside import install_programs, run_inside


def main():
    asyncio.run(find_programs(["kube-apiserver"], use_path=False))  # there is no network inside
    with tempfile.TemporaryDirectory() as folder:
        run_inside(install_programs(), Path(folder), "service_latencies")
        results = json.loads(Path(folder, "latencies.json").read_text())
    print(f"{'The service, in ms':40} median     p99  batch's CPUs")
    for name, result in results.items():
        cuts = statistics.quantiles(result["latencies"], n=100)
        batch = statistics.mean(result["batch_cpus"] or [0])
        print(f"{name:40} {1e3 * cuts[49]:6.2f} {1e3 * cuts[98]:7.2f} {batch:13.2f}")


if __name__ == "__main__":
    main()
