"""Where the control plane's programs come from: PATH, or conda-forge through a user cache."""

import asyncio
import fcntl
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from moorage.objects.errors import MoorageError

log = logging.getLogger("moorage.sandbox")

KUBERNETES_VERSION = "1.34.3"
_PACKAGES = (
    f"kubernetes-server=={KUBERNETES_VERSION}",
    f"kubernetes-client=={KUBERNETES_VERSION}",
    "etcd>=3.4",
)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moorage"


async def find_programs(names: Sequence[str], *, use_path: bool = True) -> dict[str, Path]:
    """The path of each program. Those that PATH lacks are installed on first use."""
    found = {name: Path(path) for name in names if use_path and (path := shutil.which(name))}
    if len(found) == len(names):
        return found
    prefix = await installed_prefix(f"kubernetes-{KUBERNETES_VERSION}", _PACKAGES)
    return {name: found.get(name, prefix / "bin" / name) for name in names}


async def installed_prefix(name: str, packages: Sequence[str]) -> Path:
    """The cache's folder of this name, into which the packages are installed on first use."""
    cache = cache_folder()
    prefix = cache / name
    complete = prefix / "complete"
    if complete.exists():
        return prefix
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "install.lock").open("w") as lock:
            await _lock(lock.fileno())
            if not complete.exists():
                shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted install left
                await _install(packages, prefix, cache / "downloads")
                complete.touch()
    except OSError as error:
        raise MoorageError(
            f"cannot install into {cache}: {error.strerror}; set XDG_CACHE_HOME to another folder"
        ) from error
    return prefix


async def _lock(descriptor: int) -> None:
    """Polls, because a blocking flock would not let a signal stop us."""
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            await asyncio.sleep(0.1)


async def _install(packages: Sequence[str], prefix: Path, downloads: Path) -> None:
    import rattler

    log.info("installing %s into %s", ", ".join(packages), prefix)
    try:
        records = await rattler.solve(
            ["conda-forge"],
            packages,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=downloads, show_progress=False)
    except Exception as error:  # rattler's errors share no base class
        raise MoorageError(
            f"cannot install {prefix.name} from conda-forge: {error}\n"
            f"Check the network, or put the programs of {', '.join(packages)} on PATH."
        ) from error
    shutil.rmtree(downloads, ignore_errors=True)
