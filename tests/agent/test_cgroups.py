import pytest

from moorage.agent.cgroups import Cgroups, kubepods_of
from moorage.agent.meters import LoadMeter
from moorage.cpus.batch import Limits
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


@pytest.mark.parametrize(
    ("marker", "before", "after"),
    [
        (
            V2,
            {"c/cpu.weight": "1", "c/cpu.max": "max 50000", "c/memory.max": "max"},
            ["39", "200000 100000", "4096"],
        ),
        (
            {},
            {
                "cpu/c/cpu.shares": "2",
                "cpu/c/cpu.cfs_period_us": "50000",
                "cpu/c/cpu.cfs_quota_us": "-1",
                "memory/c/memory.limit_in_bytes": "1024",
                "memory/c/memory.memsw.limit_in_bytes": "1024",
            },
            ["1024", "100000", "200000", "4096", "4096"],
        ),
        ({}, {"memory/c/memory.memsw.limit_in_bytes": "8192"}, ["8192"]),
    ],
)
def test_setting_limits(tmp_path, marker, before, after):
    Cgroups(write_files(tmp_path, marker | before)).set_limits("/c", Limits(1024, 200_000, 4096))
    assert [(tmp_path / name).read_text() for name in before] == after


def test_a_wrong_root_does_not_make_every_pod_look_ended(tmp_path):
    assert not Cgroups(tmp_path).is_removed("/kubepods/poda")
    assert Cgroups(write_files(tmp_path, {"cpu/kubepods/tasks": ""})).is_removed("/kubepods/poda")


def test_load_counts_runnable_and_blocked_threads_over_a_minute(tmp_path):
    stats = {"1/stat": "1 (a) R 0", "2/stat": "2 (b) D 0", "3/stat": "3 (x) R (y) S 0"}
    write_files(tmp_path, V2 | stats | {f"{SLICE}/c.scope/cgroup.threads": "1\n2\n3\n4\n"})
    cgroups = Cgroups(tmp_path)
    meter = LoadMeter(cgroups, tmp_path)
    for _ in range(12):
        meter.sample({uid: cgroups.find_pod(uid) for uid in ("a-b", "gone")}, 5)
    assert meter.loads == {"a-b": pytest.approx(1.264, abs=0.001), "gone": 0}


@pytest.mark.parametrize(
    "folder",
    ["outer/kubepods/poda", "outer.slice/outer-kubepods.slice/outer-kubepods-poda.slice"],
)
def test_pods_are_found_under_kubelets_cgroup_root(tmp_path, folder):
    cgroups = Cgroups(write_files(tmp_path, {f"cpu/{folder}/tasks": "7"}), "/outer")
    assert cgroups.threads(cgroups.find_pod("a")) == ["7"]
    assert kubepods_of(cgroups.find_pod("a")) == "/" + folder.rpartition("/")[0]


@pytest.mark.parametrize("junk", ["", "\0", "max", "-5", "usage_usec x", "9" * 5000])
def test_a_file_that_makes_no_sense_is_no_reading(tmp_path, junk):
    names = ("cpu.stat", "cpu.pressure", "memory.current", "memory.numa_stat")
    cgroups = Cgroups(write_files(tmp_path, V2 | {f"c/{name}": junk for name in names}))
    readers = cgroups.cpu_seconds, cgroups.stalled_seconds, cgroups.working_set_bytes
    assert ([read("/c") for read in readers], cgroups.bytes_on_node("/c", 0)) == (3 * [None], 0)
