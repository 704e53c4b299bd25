"""Installs the last commit as users would, for each Python on PATH. Needs a package index."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.peers
ROOT = Path(__file__).parents[2]


def run(*args, **options):
    result = subprocess.run(list(map(str, args)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, clone)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_package(clone, wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("moorage/")}
    assert packed == set(run("git", "ls-files", cwd=clone / "src").split())


@pytest.mark.parametrize("version", ["3.11", "3.13"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_does_the_main_job(clone, wheel, tmp_path, version, source):
    python = shutil.which(f"python{version}")
    # pyenv puts a shim on PATH even for a version that is not selected.
    if python is None or subprocess.run([python, "--version"], capture_output=True).returncode:
        pytest.skip(f"python{version} is not on PATH")
    run(python, "-m", "venv", tmp_path / "env")
    programs = tmp_path / "env/bin"
    wanted = wheel if source == "wheel" else f"git+{clone.as_uri()}"
    run(programs / "pip", "install", "--no-compile", wanted)

    def moorage(*args):
        return run(programs / "moorage", *args, cwd=tmp_path, env={})

    (tmp_path / "cluster.yaml").write_text(moorage("example"))
    moorage("snapshot", "cluster.yaml", "--to", "snapshot.json.gz")
    plan = json.loads(moorage("plan", "snapshot.json.gz", "--html", "plan.html", "-o", "json"))
    assert [len(plan[each]) for each in ("placed", "pending", "evicted")] == [9, 2, 1]
    assert "<script" in (tmp_path / "plan.html").read_text()
    assert "To start" in moorage("explain", "cluster.yaml")
    assert "valid" in moorage("validate", "cluster.yaml")
    programs_without_extras = "live.scheduler", "router.proxy", "admission.webhook", "testing"
    imports = ", ".join(f"moorage.{name}" for name in programs_without_extras)
    run(programs / "python", "-W", "error", "-c", f"import {imports}", cwd=tmp_path, env={})
