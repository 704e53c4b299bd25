"""Reading and writing cgroup files, of version 1 or 2. Cgroups vanish at any time.

Each reader returns None, or nothing, for a file that is missing or makes no sense.
"""

import contextlib
import logging
import os
import re
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

from moorage.cpus.batch import CPU_PERIOD_MICROS, FEWEST_SHARES, MOST_SHARES, Limits
from moorage.cpus.cpulist import Cpus, format_cpus, parse_cpus

log = logging.getLogger(__name__)

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_MAX_FILE_BYTES = 64 * 1024
_NUMBER = rb"([0-9]{1,20})\b"


class Cgroups:
    def __init__(self, root: Path, kubelet_root: str = "") -> None:
        """`kubelet_root` is kubelet's `cgroupRoot`."""
        self._root = str(root)
        self._unified = (root / "cgroup.controllers").exists()
        self._kubepods = f"{kubelet_root}/kubepods"

    def cpuset(self, cgroup: str, of: str = "cpus") -> Cpus | None:
        """The CPUs that the cgroup may use, or with `mems`, the NUMA nodes."""
        # In version 2 an empty file inherits, and only the effective file says what.
        for name in (f"cpuset.{of}", f"cpuset.{of}.effective") if cgroup else ():
            with contextlib.suppress(ValueError):
                if cpus := parse_cpus(self._read("cpuset", cgroup, name).decode()):
                    return cpus
        return None

    def cpu_seconds(self, cgroup: str) -> float | None:
        if self._unified:
            return _scaled(number_after(b"usage_usec ", self._read("", cgroup, "cpu.stat")), 1e-6)
        return _scaled(number_after(b"", self._read("cpuacct", cgroup, "cpuacct.usage")), 1e-9)

    def stalled_seconds(self, cgroup: str) -> float | None:
        """For how long some thread has waited for a CPU. Version 1 does not say."""
        pressure = self._read("", cgroup, "cpu.pressure") if self._unified else b""
        return _scaled(number_after(b"some .*total=", pressure), 1e-6)

    def working_set_bytes(self, cgroup: str) -> int | None:
        """As kubelet counts it: all but the page cache that has not been used lately."""
        name = "memory.current" if self._unified else "memory.usage_in_bytes"
        if (used := number_after(b"", self._read("memory", cgroup, name))) is None:
            return None
        key = b"inactive_file " if self._unified else b"total_inactive_file "
        return max(0, used - (number_after(key, self._read("memory", cgroup, "memory.stat")) or 0))

    def bytes_on_node(self, cgroup: str, node: int) -> int:
        """The memory there that the kernel cannot simply drop."""
        text = self._read("memory", cgroup, "memory.numa_stat")
        if self._unified:
            keys, unit = (b"anon ", b"shmem "), 1
        else:
            keys, unit = (b"hierarchical_anon=", b"hierarchical_unevictable="), PAGE_BYTES
        return unit * sum(number_after(key + rb".*\bN%d=" % node, text) or 0 for key in keys)

    def limits(self, cgroup: str) -> tuple[int | None, int | None]:
        """The CPU quota in microseconds and the memory limit in bytes, 0 where there is none."""
        v1, v2 = ("cpu.cfs_quota_us", "memory.limit_in_bytes"), ("cpu.max", "memory.max")
        names = v2 if self._unified else v1
        texts = (self._read(name.partition(".")[0], cgroup, name) for name in names)
        quota, memory = (number_after(b"", text) or 0 if text else None for text in texts)
        return quota, memory

    def is_removed(self, cgroup: str) -> bool:
        """False if even its parent is missing, since we may be looking in the wrong place."""
        with contextlib.suppress(OSError, ValueError):
            folder = Path(self._folder("cpu", cgroup))
            return bool(_parts(cgroup)) and not folder.is_dir() and folder.parent.is_dir()
        return False

    def set_cpuset(self, cgroup: str, cpus: Cpus, of: str = "cpus") -> None:
        if cpus:
            self._ensure(cgroup, f"cpuset.{of}", format_cpus(cpus))

    def set_limits(self, cgroup: str, limits: Limits) -> None:
        shares, quota, memory = limits
        if shares:
            self.set_shares(cgroup, shares)
        if quota and self._unified:
            self._ensure(cgroup, "cpu.max", f"{quota} {CPU_PERIOD_MICROS}")
        elif quota:
            self._ensure(cgroup, "cpu.cfs_period_us", CPU_PERIOD_MICROS)
            self._ensure(cgroup, "cpu.cfs_quota_us", quota)
        if memory and self._unified:
            self._ensure(cgroup, "memory.max", memory)
        elif memory:
            # The kernel refuses a limit above that of memory and swap together.
            both = "memory.memsw.limit_in_bytes"
            if (number_after(b"", self._read("memory", cgroup, both)) or memory) < memory:
                self._ensure(cgroup, both, memory)
            self._ensure(cgroup, "memory.limit_in_bytes", memory)

    def lift_quota(self, cgroup: str) -> None:
        name, unlimited = ("cpu.max", "max") if self._unified else ("cpu.cfs_quota_us", "-1")
        self._ensure(cgroup, name, unlimited)

    def set_shares(self, cgroup: str, shares: int) -> None:
        weight = 1 + (shares - FEWEST_SHARES) * 9999 // (MOST_SHARES - FEWEST_SHARES)
        self._ensure(cgroup, *(("cpu.weight", weight) if self._unified else ("cpu.shares", shares)))

    def set_idle(self, cgroup: str, idle: bool) -> None:
        """`cgroup` is named in cgroupfs's way, as if kubelet had no `cgroupRoot`."""
        below_root = self._kubepods.removesuffix("kubepods") + cgroup
        for name in {cgroup, _as_slice(cgroup), below_root, _as_slice(below_root)}:
            self._ensure(name, "cpu.idle", int(idle))

    def find_pod(self, uid: str) -> str:
        """The pod's cgroup, for when the runtime does not name it. Empty if there is none."""
        for qos in ("", "burstable/", "besteffort/"):
            cgroup = f"{self._kubepods}/{qos}pod{uid}"
            for name in (cgroup, _as_slice(cgroup)):
                with contextlib.suppress(OSError, ValueError):
                    if Path(self._folder("cpu", name)).is_dir():
                        return name
        return ""

    def threads(self, cgroup: str) -> list[str]:
        threads = []
        with contextlib.suppress(OSError, ValueError):
            folder = Path(self._folder("cpu", cgroup))
            for file in folder.rglob("cgroup.threads" if self._unified else "tasks"):
                threads += file.read_text().split()
        return threads

    def _read(self, controller: str, cgroup: str, name: str) -> bytes:
        try:
            return read_small(f"{self._folder(controller, cgroup)}/{name}")
        except ValueError:
            return b""

    def _ensure(self, cgroup: str, name: str, value: object) -> None:
        try:
            file = Path(self._folder(name.partition(".")[0], cgroup), name)
            if _parts(cgroup) and file.read_text().split()[:1] != [str(value)]:
                file.write_text(str(value))
        except FileNotFoundError:
            pass  # the cgroup is gone, or the kernel predates the file
        except (OSError, ValueError) as error:
            log.warning("cannot set %s of cgroup %s: %s", name, cgroup, error)

    def _folder(self, controller: str, cgroup: str) -> str:
        parts = _parts(cgroup)
        if not cgroup or ".." in parts:
            raise ValueError("it is not below the root")
        return "/".join((self._root, "" if self._unified else controller, *parts))


def kubepods_of(cgroup: str) -> str:
    """The cgroup of all pods, given one pod's. Empty if that is not in one."""
    parts = _parts(cgroup)
    depth = next((n for n, part in enumerate(parts, 1) if "kubepods" in part), 0)
    return "/" + "/".join(parts[:depth]) if depth else ""


@lru_cache(maxsize=2048)
def _parts(cgroup: str) -> tuple[str, ...]:
    """The folders of a cgroup, given as a path or as systemd's `a-b.slice:prefix:name`."""
    unit, *scope = cgroup.split(":")
    if "/" in cgroup or not unit.endswith(".slice"):
        return tuple(part for part in cgroup.split("/") if part not in ("", "."))
    names = accumulate(unit.removesuffix(".slice").split("-"), lambda a, b: f"{a}-{b}")
    return *(f"{name}.slice" for name in names), *(["-".join(scope) + ".scope"] if scope else [])


def _as_slice(path: str) -> str:
    return "-".join(part.replace("-", "_") for part in path.split("/") if part) + ".slice"


def read_small(path: str | Path) -> bytes:
    """A kernel file, or nothing. Thousands are read each round, so this skips Python's buffers."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, _MAX_FILE_BYTES)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def number_after(prefix: bytes, text: bytes) -> int | None:
    """The number that follows the pattern `prefix` at the start of a line."""
    match = _pattern(prefix).search(text)
    return int(match[1]) if match else None


@lru_cache(maxsize=256)
def _pattern(prefix: bytes) -> re.Pattern[bytes]:
    return re.compile(b"^" + prefix + _NUMBER, re.MULTILINE)


def _scaled(number: int | None, unit: float) -> float | None:
    return None if number is None else number * unit
