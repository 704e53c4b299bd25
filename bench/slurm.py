"""A real Slurm controller on pretend nodes, full, with a backlog. Needs root, and Debian's
slurmctld, slurm-client and iproute2.

    python -m bench.slurm NODES JOBS

Its nodes are cloud nodes that never power up, so jobs hold them and nothing runs. A CPU stands for
a GPU. Backfill is set to plan every job, every 5 s. Slurm listens on all addresses and is given no
authentication, so it runs in a network namespace of its own.
"""

import os
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_INSIDE = "MOORAGE_BENCH_OWN_NETWORK"
# With loopback as its only interface, Slurm resolves no address at all.
_NETWORK = (
    "link set lo up",
    "link add name near type veth peer name far",
    "addr add 192.0.2.1/24 dev near",
    "link set near up",
)
_SETTINGS = {
    "ClusterName": "bench",
    "SlurmUser": "root",
    "AuthType": "auth/none",
    "CredType": "cred/none",
    "ProctrackType": "proctrack/linuxproc",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU",
    "SchedulerParameters": "bf_interval=5,bf_max_time=300,bf_max_job_test=10000,bf_window=43200",
    "MaxJobCount": 100_000,
    "SlurmdTimeout": 0,
    "ResumeRate": 0,
    "ResumeTimeout": 60_000,
    "SuspendTime": 86_400,
} | dict.fromkeys(("MailProg", "ResumeProgram", "SuspendProgram"), "/bin/true")


class Slurm:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    @property
    def pid(self) -> int:
        return int((self._folder / "pid").read_text())

    def ask(self, *command: str) -> str:
        done = subprocess.run(
            command,
            env=self.environment,
            cwd=self._folder,
            capture_output=True,
            text=True,
            timeout=300,
        )
        return done.stdout.strip()

    def submit(self, nodes: int, each: int, minutes: int) -> str:
        size = f"--nodes={nodes}", f"--ntasks-per-node={each}", f"--time={minutes}"
        return self.ask("sbatch", "--parsable", *size, "--wrap=true")

    def backfill(self, figure: str) -> int:
        found = re.search(
            rf"{figure}:\s+(\d+)", self.ask("sdiag").partition("Backfilling stats")[2]
        )
        return int(found[1]) if found else 0


def enter_own_network() -> None:
    """Starts this program afresh in a new network namespace, unless it is in that already."""
    if os.environ.get(_INSIDE) != str(os.getpid()):
        os.environ[_INSIDE] = str(os.getpid())
        os.execvp("unshare", ["unshare", "--net", *sys.orig_argv])
    for step in _NETWORK:
        subprocess.run(["ip", *step.split()], check=True)


@contextmanager
def controller(nodes: int, *parameters: str) -> Iterator[Slurm]:
    """Call `enter_own_network` first. `parameters` go before the SchedulerParameters, and win."""
    with tempfile.TemporaryDirectory() as name:
        slurm, host = Slurm(Path(name)), socket.gethostname().partition(".")[0]
        settings = _SETTINGS | {
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SchedulerParameters": ",".join((*parameters, str(_SETTINGS["SchedulerParameters"]))),
            "StateSaveLocation": name,
            "SlurmctldPidFile": f"{name}/pid",
            "SlurmctldLogFile": f"{name}/log",
            "NodeName": f"n[1-{nodes}] CPUs=8 State=CLOUD NodeAddr="
            + ",".join(["127.0.0.1"] * nodes),
            "PartitionName": "all Nodes=ALL Default=YES MaxTime=INFINITE",
        }
        Path(name, "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        with subprocess.Popen(
            ["slurmctld", "-D"], env=slurm.environment, stderr=subprocess.DEVNULL
        ) as process:
            try:
                while "UP" not in slurm.ask("scontrol", "ping") and process.poll() is None:
                    time.sleep(0.2)
                yield slurm
            finally:
                process.kill()


def measure(nodes: int, jobs: int) -> str:
    rng, waits = random.Random(1), []
    with controller(nodes) as slurm:
        for _ in range(nodes // 2):
            slurm.submit(2, rng.choice([7, 8, 8]), rng.randint(60, 1440))
        while slurm.ask("squeue", "--noheader", "--states=PENDING"):
            time.sleep(1)
        for _ in range(jobs):
            slurm.submit(
                rng.choices([2, 4, 8], [4, 2, 1])[0],
                rng.choice([2, 4, 8, 8]),
                rng.randint(60, 1440),
            )
        slurm.ask("sdiag", "--reset")
        for _ in range(5):
            began, job = time.monotonic(), slurm.submit(1, 1, 10)
            while slurm.ask("squeue", "--noheader", f"--jobs={job}", "--format=%T") == "PENDING":
                if time.monotonic() > began + 180:
                    break
                time.sleep(0.2)
            waits.append(time.monotonic() - began)
        seconds = slurm.backfill("Mean cycle") / 1e6
    return f"small jobs: median {statistics.median(waits):.1f} s; a planning pass: {seconds:.1f} s"


if __name__ == "__main__":
    enter_own_network()
    size, backlog = map(int, sys.argv[1:])
    print(f"Slurm, {size:,} nodes: {measure(size, backlog)}")
