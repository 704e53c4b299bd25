"""The code and commands in the docs on policies work as they stand."""

import inspect
import re
import runpy
import shlex
import sys
from pathlib import Path

import msgspec
import pytest

from moorage import Nodes, PodPlugin
from moorage.cli import main
from moorage.testing import check_plugin, node, place, pod

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    text = (ROOT / f"docs/{page}.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """A folder like the reader's, with the files that the docs tell them to save."""
    for name in ("examples", "src"):
        (tmp_path / name).symlink_to(ROOT / name)
    names = "policy.py", "test_policy.py", "freezes.py", "odd.wat"
    for name, text in zip(names, blocks("plugins", "python") + blocks("wasm", "wat"), strict=True):
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("policy", None)


def succeeds(*args):
    with pytest.raises(SystemExit) as stopped:
        main(list(args))
    return not stopped.value.code


def test_the_tutorials_tests_pass():
    tests = [each for name, each in runpy.run_path("test_policy.py").items() if "test_" in name]
    assert [each() for each in tests] == [None] * 3


@pytest.mark.parametrize("page", ["plugins", "wasm", "simulating"])
def test_the_commands_succeed(page, capfd):
    (commands,) = blocks(page, "sh")
    for line in commands.splitlines():
        assert succeeds(*shlex.split(line)[1:]), line
        out, err = capfd.readouterr()
        assert out and "running Filter plugin" not in out + err


@pytest.mark.parametrize("page", ["plugins", "wasm", "gpu-packing"])
def test_the_configurations_are_valid(page, tmp_path):
    (text,) = blocks(page, "yaml")
    guest = (tmp_path / "odd.wat").as_uri()
    Path("config.yaml").write_text(text.replace("file:///plugins/nodenumber.wasm", guest))
    assert succeeds("validate", "config.yaml", "--plugin", "examples/policies/keep_gpus_usable.py")


def test_the_guest_keeps_pods_off_odd_nodes():
    Path("nodes.csv").write_text("name,cpu,memory\nn1,8,1Gi\nn2,1,1Gi\n")
    Path("pods.csv").write_text("name,cpu,memory\na,1,0\nb,1,0\n")
    files = "--nodes", "nodes.csv", "--pods", "pods.csv", "--placements", "out.csv"
    assert succeeds("simulate", *files, "--plugin", "odd.wat")
    assert Path("out.csv").read_text().split()[1:] == ["a,n2,", "b,,"]


def test_a_custom_resource_steers_pods():
    module = runpy.run_path("freezes.py")
    manifest = {"metadata": {"name": "f", "namespace": "cold"}, "reason": "audit"}
    objects = [msgspec.convert(manifest, module["Freeze"]), node("n")]
    objects += [pod("a"), pod("b", namespace="cold")]
    assert place(module["RespectFreezes"], objects) == {"a": "n", "b": None}
    check_plugin(module["RespectFreezes"], objects)


@pytest.mark.parametrize("kind", [PodPlugin, Nodes])
def test_the_reference_names_every_public_method(kind):
    text = (ROOT / "docs/plugins.md").read_text()
    names = [name for name, _ in inspect.getmembers(kind) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"[` ]{name}\b", text)] == []
