import pytest

from moorage.agent.cgroups import Cgroups
from moorage.agent.eviction import LoadMeter
from moorage.cpus.cpulist import parse_cpus
from tests.support.machines import write_files

SLICE = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda_b.slice"
V2 = {"cgroup.controllers": ""}


@pytest.mark.parametrize(
    ("files", "cgroup", "cpus"),
    [
        ({"cpuset/kubepods/poda/c/cpuset.cpus": "1-2\n"}, "/kubepods/poda/c", "1-2"),
        (
            V2 | {f"{SLICE}/cri-containerd-c.scope/cpuset.cpus": "3\n"},
            "kubepods-burstable-poda_b.slice:cri-containerd:c",
            "3",
        ),
        (V2 | {"c/cpuset.cpus": "\n", "c/cpuset.cpus.effective": "0-7\n"}, "/c", "0-7"),
        ({"cpuset/c/cpuset.cpus": "junk"}, "/c", ""),
        ({"cpuset/x": "", "c/cpuset.cpus": "1"}, "/../c", ""),
        ({"cpuset/cpuset.cpus": "1"}, "", ""),
    ],
)
def test_reading_a_cpuset(tmp_path, files, cgroup, cpus):
    assert Cgroups(write_files(tmp_path, files)).cpuset(cgroup) == (parse_cpus(cpus) or None)


def test_a_wrong_root_does_not_make_every_pod_look_ended(tmp_path):
    assert not Cgroups(tmp_path).is_removed("/kubepods/poda")
    assert Cgroups(write_files(tmp_path, {"cpu/kubepods/tasks": ""})).is_removed("/kubepods/poda")


def test_load_counts_runnable_and_blocked_threads_over_a_minute(tmp_path):
    stats = {"1/stat": "1 (a) R 0", "2/stat": "2 (b) D 0", "3/stat": "3 (x) R (y) S 0"}
    write_files(tmp_path, V2 | stats | {f"{SLICE}/c.scope/cgroup.threads": "1\n2\n3\n4\n"})
    meter = LoadMeter(Cgroups(tmp_path), tmp_path)
    for _ in range(12):
        meter.sample(["a-b", "gone"], 5)
    assert meter.loads == {"a-b": pytest.approx(1.264, abs=0.001), "gone": 0}
