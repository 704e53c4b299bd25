"""Expected starts beside a real Slurm's, which runs in a network namespace of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench.forecast import RESOLUTION_SECONDS, Job, Scene, whole_nodes

pytestmark = pytest.mark.peers

COMPARE = """
import json, sys
from bench.forecast import Job, Scene, differences, enter_own_network
enter_own_network()
nodes, *jobs = json.loads(sys.argv[1])
print(json.dumps(differences(Scene(nodes, *([Job(*job) for job in each] for each in jobs)))))
"""


def whole(*sizes):
    return [Job(nodes, 8, minutes) for nodes, minutes in sizes]


# Slurm books nodes for every waiting job, and we for the first few. In these, that is the same.
SCENES = {
    "jobs of one width": whole_nodes(0, [2]),
    "a wide job first, and short ones in the gap before it": Scene(
        4, whole((1, 60), (1, 120), (2, 300)), whole((4, 100), (1, 400), (1, 200), (1, 90), (2, 30))
    ),
    "ever wider jobs": Scene(
        8, whole((2, 60), (2, 90), (4, 240)), whole((2, 120), (4, 60), (6, 200), (8, 30), (8, 50))
    ),
}


@pytest.fixture(scope="module", autouse=True)
def slurm():
    if os.geteuid():
        pytest.skip("Slurm's network namespace needs root")
    if not all(map(shutil.which, ("slurmctld", "squeue", "ip"))):
        pytest.skip("needs Debian's slurmctld, slurm-client and iproute2")


@pytest.mark.parametrize("name", SCENES)
def test_expected_starts_are_those_of_squeue(name):
    command = [sys.executable, "-c", COMPARE, json.dumps(SCENES[name])]
    gaps = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert len(gaps) == len(SCENES[name].waiting)
    assert max(map(abs, gaps)) <= RESOLUTION_SECONDS, gaps
