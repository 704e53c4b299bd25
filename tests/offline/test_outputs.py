"""No output replaces an input or a file of another kind, and none is left half-written."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from moorage.objects.errors import MoorageError
from moorage.objects.outputs import OutputKind
from tests.support import manifests

CASES = Path(__file__).parents[1] / "cases"
FILES = CASES / "files"
SIMULATE = "simulate", "--nodes", FILES / "nodes.csv", "--pods", FILES / "jobs-hash-id.csv"
COMMANDS = {
    "out.json": ("snapshot", FILES / "small.yaml", "--to"),
    "out.json.gz": ("snapshot", FILES / "small.yaml", "--to"),
    "out.html": ("plan", FILES / "small.yaml", "--html"),
    "out.csv": (*SIMULATE, "--placements"),
    "out.png": (*SIMULATE, "--plot"),
    "out.svg": (*SIMULATE, "--plot"),
    "out.pdf": (*SIMULATE, "--plot"),
    "out.yaml": ("run", "--write-config-to"),
}


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("link", [shutil.copy, os.symlink, os.link])
def test_a_file_of_another_kind_is_left_alone(moorage, tmp_path, name, link):
    (theirs := tmp_path / "theirs").write_text("<!doctype html>a year of work")
    link(theirs, tmp_path / name)
    result = moorage(*COMMANDS[name], tmp_path / name)
    assert (result.code, result.out) == (2, "")
    assert "would be lost" in result.err
    assert (tmp_path / name).read_text() == theirs.read_text() == "<!doctype html>a year of work"


@pytest.mark.parametrize("name", COMMANDS)
def test_an_earlier_output_is_replaced_through_a_link(moorage, tmp_path, name):
    real, link = tmp_path / name, tmp_path / f"latest-{name}"
    assert moorage(*COMMANDS[name], real).code == 0
    link.symlink_to(real)
    before = real.stat().st_ino
    assert moorage(*COMMANDS[name], link).code == 0
    assert link.is_symlink() and real.stat().st_ino != before
    assert {*tmp_path.iterdir()} == {real, link}


def test_the_kubeconfig_is_not_overwritten(moorage, tmp_path):
    (kubeconfig := tmp_path / "kc").write_text("kind: Config")
    result = moorage("snapshot", "--kubeconfig", kubeconfig, "--to", kubeconfig)
    assert "is an input" in result.err and kubeconfig.read_text() == "kind: Config"


@pytest.mark.parametrize("given", ["in/s.json", "in", "hard.json", "soft.json"])
def test_a_snapshot_that_is_an_input_is_not_overwritten(moorage, tmp_path, given):
    (tmp_path / "in").mkdir()
    stored = Path(shutil.copy(CASES / "snapshot-v1.json", tmp_path / "in/s.json"))
    (tmp_path / "hard.json").hardlink_to(stored)
    (tmp_path / "soft.json").symlink_to(stored)
    result = moorage("snapshot", tmp_path / given, "--to", stored)
    assert result.code == 2 and "is an input" in result.err


def test_the_shells_redirections_count_too(tmp_path):
    command = sys.executable, "-m", "moorage", "snapshot", "-"
    stored, copy = Path(shutil.copy(CASES / "snapshot-v1.json", tmp_path)), tmp_path / "copy"
    with stored.open() as stdin, copy.open("w") as stdout:
        assert subprocess.run([*command, "--to", stored], stdin=stdin).returncode == 2
        assert subprocess.run(command, stdin=stdin, stdout=stdout).returncode == 0
    assert copy.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("error", "seen"), [(OSError(28, "full"), MoorageError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path, error, seen):
    (path := tmp_path / "out").write_text("ours, whole")
    with pytest.raises(seen), OutputKind("--to", "ours", b"ours").open(path) as stream:
        stream.write(b"ours, half")
        raise error
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "ours, whole"


def test_a_result_is_whole_though_a_pipe_takes_it_in_parts(tmp_path):
    pods = [manifests.pod(f"p{number}") for number in range(3000)]
    (tmp_path / "in.json").write_text(json.dumps({"kind": "List", "items": pods}))
    command = [sys.executable, "-m", "moorage", "plan", tmp_path / "in.json", "-o", "json"]
    unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=unbuffered) as process:
        first = process.stdout.read(1)
        process.send_signal(signal.SIGSTOP)  # as Ctrl-Z does, which ends the write under way
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        process.send_signal(signal.SIGCONT)
        assert len(json.loads(first + process.stdout.read())["pending"]) == 3000
