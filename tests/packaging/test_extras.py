"""Without any extra the main job runs, and whatever needs one says what to install."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.plugins.storage import manifests as storage
from tests.support.manifests import write
from tests.support.router import chat, dock

__all__ = ["dock"]

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
WITHOUT_EXTRAS = """
import sys

ABSENT = "cel_expr_python envoy google grpc grpc_health matplotlib rattler wasmtime zmq".split()
ABSENT += "alembic", "opentelemetry", "psycopg", "redis", "sqlalchemy"

class Absent:
    def find_spec(self, name, path=None, target=None):
        if name in ABSENT:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Absent())
from moorage.cli import main
main()
"""
EXAMPLE = ROOT / "src/moorage/examples/cluster.yaml"
TRACE = ["--nodes", ROOT / "examples/traces/nodes.csv", "--pods", ROOT / "examples/traces/jobs.csv"]
NO_HOST = ["--sysfs", "none", "--nri-socket", "none", "--qrm-state-dir", "state"]
ANY_PORTS = ["--grpc-port", "0", "--grpc-health-port", "0", "--metrics-port", "0"]
NEEDING = {
    "agent": ["agent", *NO_HOST, "--kubelet-root-dir", "none", "--listen", "127.0.0.1:0"],
    "devices": ["plan", "devices.yaml"],
    "history": ["usage", "--history", "sqlite:///history.db"],
    "plot": ["simulate", *TRACE, "--policy", "default", "--plot", "runs.png"],
    "router": ["route", "--pretend", "1", *ANY_PORTS],
    "sandbox": ["sandbox", "--ignore-path"],
    "tracing": ["route", "--pretend", "1", "--listen", "127.0.0.1:0", "--tracing"],
    "wasm": ["plan", EXAMPLE, "--plugin", "guest.wasm"],
}


def moorage(folder, *args, stdin=None):
    return subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS, *map(str, args)],
        cwd=folder,
        env=os.environ | {"XDG_CACHE_HOME": str(folder)},
        input=stdin,
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_the_main_job_needs_no_extra(tmp_path):
    example = moorage(tmp_path, "example").stdout
    assert "9 pods placed" in moorage(tmp_path, "plan", "-", stdin=example).stdout
    assert "sandbox" in moorage(tmp_path, "--help").stdout


async def test_nor_does_the_plain_proxy(dock):
    flags = "--pretend", "1", "--listen", "127.0.0.1:0"
    _, dock.url = await dock.command(*flags, python=["-c", WITHOUT_EXTRAS])
    assert (await dock.post(chat(model="pretend"))).status == 200


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_is_named(tmp_path, extra):
    (tmp_path / "guest.wasm").write_bytes(b"\0asm\1\0\0\0")
    cluster = storage.flatten(
        storage.nodes(),
        storage.device_class("gpu", f'device.driver == "{storage.GPUS}"'),
        storage.devices("n1", storage.device("a")),
        storage.device_claim("c", storage.want()),
        storage.pod("p", claims=["c"]),
    )
    write(tmp_path / "devices.yaml", *cluster)
    result = moorage(tmp_path, *NEEDING[extra])
    assert f"pip install '.[{extra}]'" in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
