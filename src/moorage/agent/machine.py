"""Reading this machine's topology."""

from pathlib import Path

from moorage.cpus.cpulist import Cpus, parse_cpus
from moorage.cpus.sysfs import ONLINE, PATTERNS, parse_topology
from moorage.cpus.topology import Topology
from moorage.objects.errors import InputError

# The kernel's own files are far smaller. Anything longer fails to parse.
_MAX_FILE_BYTES = 64 * 1024


def read_topology(sysfs: Path) -> Topology:
    files = {}
    try:
        if not sysfs.is_dir():
            raise InputError(f"{sysfs}: no such folder; give the root of a sysfs, such as /sys")
        for path in (path for pattern in PATTERNS for path in sysfs.glob(pattern)):
            if path.is_file():
                with path.open("rb") as file:
                    text = file.read(_MAX_FILE_BYTES).decode(errors="replace")
                files[path.relative_to(sysfs).as_posix()] = text
        return parse_topology(files)
    except OSError as error:
        raise InputError(f"{error.filename or sysfs}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{sysfs}: {error}") from None


def read_online(sysfs: Path) -> Cpus | None:
    try:
        return parse_cpus((sysfs / ONLINE).read_text())
    except (OSError, ValueError):
        return None
