"""Getting containerd and kubelet, and running a scenario with them in namespaces of its own."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import rattler

from moorage.sandbox.programs import KUBERNETES_VERSION, cache_folder

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# bookworm's containerd has no NRI.
_PACKAGES = ("containerd/trixie", "runc/bookworm", "busybox-static/bookworm")
_UNSHARE = "unshare -m -n -p -u -i -C -f --kill-child --mount-proc --propagation private"


def install_programs():
    """Unpack them into the user's cache, and return the folders for PATH."""
    if os.geteuid() or not Path("/sys/fs/cgroup/cpuset").is_dir() or not Path(_KEYRING).exists():
        pytest.skip("needs root on Debian, with cgroup v1")
    prefix = cache_folder() / f"node-{KUBERNETES_VERSION}"
    if not (prefix / "complete").exists():
        _unpack_debian(prefix / "debian")
        asyncio.run(_install_kubelet(prefix))
        (prefix / "complete").touch()
    return [
        prefix / each for each in ("debian/usr/bin", "debian/usr/sbin", "debian/bin", "conda/bin")
    ]


def _unpack_debian(folder):
    apt = folder / "apt"
    for name in ("lists/partial", "cache/archives/partial", "parts"):
        (apt / name).mkdir(parents=True, exist_ok=True)
    uris = subprocess.check_output(["apt-get", "update", "--print-uris"], text=True).split("'")
    mirror = next(uri for uri in uris if "/debian/dists/" in uri).partition("/dists/")[0]
    suites = [
        f"deb [signed-by={_KEYRING}] {mirror} {each} main\n" for each in ("trixie", "bookworm")
    ]
    (apt / "sources.list").write_text("".join(suites))
    (apt / "status").touch()
    places = {
        "Etc::SourceList": "sources.list",
        "Etc::SourceParts": "parts",
        "State::Lists": "lists",
        "State::Status": "status",
        "Cache": "cache",
    }
    apt_get = ["apt-get", *(f"-oDir::{key}={apt / name}" for key, name in places.items())]
    subprocess.run([*apt_get, "update"], check=True)
    subprocess.run([*apt_get, "download", *_PACKAGES], cwd=apt, check=True)
    for package in apt.glob("*.deb"):
        subprocess.run(["dpkg-deb", "-x", package, folder], check=True)


async def _install_kubelet(prefix):
    records = await rattler.solve(
        ["conda-forge"],
        [f"kubernetes-node=={KUBERNETES_VERSION}"],
        gateway=rattler.Gateway(cache_dir=prefix / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, prefix / "conda", cache_dir=prefix / "downloads", show_progress=False
    )


@contextlib.contextmanager
def _own_cgroups():
    """One child of our cgroup in each hierarchy, by controller."""
    children = {}
    try:
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            for name in filter(None, names.removeprefix("name=").split(",")):
                parent = Path("/sys/fs/cgroup", name, path.lstrip("/"))
                children[name] = child = parent / f"moorage-test-{os.getpid()}"
                child.mkdir(exist_ok=True)
                for file in ("cpuset.cpus", "cpuset.mems") if name == "cpuset" else ():
                    (child / file).write_text((parent / file).read_text())
        yield children
    finally:
        for child in children.values():
            _remove_cgroup(child)


def _remove_cgroup(cgroup):
    deadline = time.monotonic() + 30
    while cgroup.exists():
        try:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                Path(folder).rmdir()
        except OSError:  # its last processes are still exiting
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def run_inside(programs, work, scenario):
    """Run a function of `scenarios.py`. When it returns, all that it started is gone."""
    here = Path(__file__).parent
    with _own_cgroups() as cgroups:
        join = "".join(f"echo $$ >'{child}/cgroup.procs' && " for child in cgroups.values())
        inside = [sys.executable, "-m", "tests.agent.real_node.scenarios", scenario]
        command = ["sh", "-c", f'{join} exec {_UNSHARE} sh "$@"', "-", here / "enter.sh", *inside]
        environment = {
            "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]),
            "XDG_CACHE_HOME": str(cache_folder().parent),
            "WORK": str(work),
            "CGROUPS": " ".join(f"{name}={child}" for name, child in cgroups.items()),
        }
        result = subprocess.run(command, env=environment, cwd=here.parents[2], timeout=280)
    if result.returncode:
        for log in sorted(work.glob("*.log")):
            print(f"--- {log.name}\n{log.read_text()[-3000:]}")
    assert result.returncode == 0
