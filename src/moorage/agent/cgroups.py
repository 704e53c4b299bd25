"""Reading and writing cgroup files, of version 1 or 2. Cgroups vanish at any time."""

import contextlib
import logging
from itertools import accumulate
from pathlib import Path, PurePosixPath

from moorage.cpus.cpulist import Cpus, parse_cpus

log = logging.getLogger(__name__)


class Cgroups:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._unified = (root / "cgroup.controllers").exists()

    def cpuset(self, cgroup: str) -> Cpus | None:
        """The CPUs that the cgroup may use, or None if it cannot be read."""
        # In version 2 an empty cpuset.cpus inherits, and only the effective file says what.
        for name in ("cpuset.cpus", "cpuset.cpus.effective") if cgroup else ():
            with contextlib.suppress(OSError, ValueError):
                if cpus := parse_cpus((self._folder("cpuset", cgroup) / name).read_text()):
                    return cpus
        return None

    def is_removed(self, cgroup: str) -> bool:
        """False if even its parent is missing, since we may be looking in the wrong place."""
        with contextlib.suppress(OSError, ValueError):
            folder = self._folder("cpu", cgroup)
            return folder.parent.is_dir() and not folder.is_dir()
        return False

    def lift_quota(self, cgroup: str) -> None:
        name, unlimited = ("cpu.max", "max") if self._unified else ("cpu.cfs_quota_us", "-1")
        self._ensure(cgroup, name, unlimited)

    def set_idle(self, cgroup: str, idle: bool) -> None:
        # The flag names the cgroup in cgroupfs's way even where systemd is the driver.
        for name in (cgroup, _as_slice(cgroup)):
            self._ensure(name, "cpu.idle", str(int(idle)))

    def threads_of_pod(self, uid: str) -> list[str]:
        threads = []
        for qos in ("", "burstable/", "besteffort/"):
            cgroup = f"kubepods/{qos}pod{uid}"
            for name in (cgroup, _as_slice(cgroup)):
                with contextlib.suppress(OSError, ValueError):
                    folder = self._folder("cpu", name)
                    for file in folder.rglob("cgroup.threads" if self._unified else "tasks"):
                        threads += file.read_text().split()
        return threads

    def _ensure(self, cgroup: str, name: str, value: str) -> None:
        try:
            file = self._folder("cpu", cgroup) / name
            if file.read_text().split()[:1] != [value]:
                file.write_text(value)
        except FileNotFoundError:
            pass  # the cgroup is gone, or the kernel predates the file
        except (OSError, ValueError) as error:
            log.warning("cannot set %s of cgroup %s: %s", name, cgroup, error)

    def _folder(self, controller: str, cgroup: str) -> Path:
        parts = _parts(cgroup)
        if not parts or ".." in parts:
            raise ValueError("it is not below the root")
        return self._root.joinpath("" if self._unified else controller, *parts)


def _parts(cgroup: str) -> list[str]:
    """The folders of a cgroup, given as a path or as systemd's `a-b.slice:prefix:name`."""
    unit, *scope = cgroup.split(":")
    if "/" in unit or not unit.endswith(".slice"):
        return [part for part in PurePosixPath(cgroup).parts if part.strip("/")]
    names = accumulate(unit.removesuffix(".slice").split("-"), lambda a, b: f"{a}-{b}")
    return [f"{name}.slice" for name in names] + (["-".join(scope) + ".scope"] if scope else [])


def _as_slice(path: str) -> str:
    return "-".join(part.replace("-", "_") for part in path.split("/") if part) + ".slice"


def count_active(procfs: Path, threads: list[str]) -> int:
    """How many of these threads count towards load: runnable, or in uninterruptible sleep."""
    active = 0
    for thread in threads:
        with contextlib.suppress(OSError):
            # The state follows the command's name, which may itself hold brackets.
            state = (procfs / thread / "stat").read_bytes().rpartition(b") ")[2][:1]
            active += state in (b"R", b"D")
    return active
