"""Measuring what pods and the host use. These read many files, so they run in a thread."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path

from moorage.agent.cgroups import Cgroups, kubepods_of, number_after, read_small
from moorage.cpus.batch import Memory
from moorage.cpus.reclaim import Readings

_LOAD_WINDOW_SECONDS = 60.0
_ROOT = "/"


class UsageMeter:
    def __init__(self, cgroups: Cgroups, sysfs: Path, procfs: Path) -> None:
        self._cgroups = cgroups
        self._sysfs = sysfs
        self._procfs = procfs
        self._counters: dict[str, tuple[float, float]] = {}
        """The seconds that each cgroup had used, and had waited, at the last reading."""
        self._read_at = math.inf

    def read(self, pods: Mapping[str, str], requests: Mapping[str, int], now: float) -> Readings:
        """`pods` gives each pod's cgroup, and `requests` the millicores of those in pools."""
        cgroups, kubepods = self._cgroups, next(filter(None, map(kubepods_of, pods.values())), "")
        rates = self._cpu_rates([_ROOT, kubepods, *(pods.get(uid, "") for uid in requests)], now)
        cpu = {}
        for uid, request in requests.items():
            if rate := rates.get(pods.get(uid, "")):
                # Use alone hides what a pod would use if it did not have to wait.
                cpu[uid] = max(rate[0], min(request, sum(rate)))
        used = {uid: cgroups.working_set_bytes(cgroup) for uid, cgroup in pods.items()}
        host_cpu = host_memory = None
        if _ROOT in rates and (kubepods in rates or not pods):
            host_cpu = max(0, rates[_ROOT][0] - rates.get(kubepods, (0, 0))[0])
        in_pods = cgroups.working_set_bytes(kubepods) if pods else 0
        if (machine := self._machine_memory()) and in_pods is not None:
            host_memory = max(0, machine.total_bytes - machine.available_bytes - in_pods)
        memory = {uid: amount for uid, amount in used.items() if amount is not None}
        return Readings(cpu, memory, host_cpu, host_memory)

    def memories(self, nodes: Collection[int]) -> dict[int | None, Memory]:
        """Under None the machine's, and then each NUMA node's."""
        found = [(None, self._machine_memory()), *((n, self._node_memory(n)) for n in nodes)]
        return {node: memory for node, memory in found if memory}

    def _cpu_rates(self, names: list[str], now: float) -> dict[str, tuple[int, int]]:
        """Millicores used, and waited for, since the last reading."""
        before, elapsed = self._counters, now - self._read_at
        if elapsed == 0:
            return {}
        self._counters, self._read_at, rates = {}, now, {}
        for name in names:
            if (used := self._cgroups.cpu_seconds(name)) is not None:
                counters = self._counters[name] = used, self._cgroups.stalled_seconds(name) or 0
                # A counter that fell belongs to a cgroup that was made anew.
                if elapsed > 0 and name in before and used >= before[name][0]:
                    used, stalled = (a - b for a, b in zip(counters, before[name], strict=True))
                    rates[name] = round(1e3 * used / elapsed), round(1e3 * stalled / elapsed)
        return rates

    def _machine_memory(self) -> Memory | None:
        text = read_small(self._procfs / "meminfo")
        total, available = (
            number_after(key, text) for key in (rb"MemTotal: *", rb"MemAvailable: *")
        )
        return Memory(total << 10, available << 10) if total and available is not None else None

    def _node_memory(self, node: int) -> Memory | None:
        """The kernel gives no MemAvailable here, so add up what it could free."""
        text = read_small(self._sysfs / f"devices/system/node/node{node}/meminfo")
        keys = (b"MemTotal", b"MemFree", rb"Active\(file\)", rb"Inactive\(file\)", b"SReclaimable")
        total, free, *cached = (number_after(rb"Node \d+ %s: *" % key, text) for key in keys)
        if not total or free is None:
            return None
        return Memory(total << 10, (free + sum(filter(None, cached))) << 10)


class LoadMeter:
    """A load average for each pod, which Linux does not keep."""

    def __init__(self, cgroups: Cgroups, procfs: Path) -> None:
        self.loads: Mapping[str, float] = {}
        self._cgroups = cgroups
        self._procfs = procfs

    def sample(self, pods: Mapping[str, str], elapsed_seconds: float) -> None:
        """`pods` gives each pod's cgroup."""
        kept = math.exp(-elapsed_seconds / _LOAD_WINDOW_SECONDS)
        self.loads = {
            uid: kept * self.loads.get(uid, 0.0) + (1 - kept) * self._count_active(cgroup)
            for uid, cgroup in pods.items()
        }

    def _count_active(self, cgroup: str) -> int:
        """The threads that count towards load: runnable, or in uninterruptible sleep."""
        stats = (read_small(self._procfs / each / "stat") for each in self._cgroups.threads(cgroup))
        # The state follows the command's name, which may itself hold brackets.
        return sum(stat.rpartition(b") ")[2][:1] in (b"R", b"D") for stat in stats)
