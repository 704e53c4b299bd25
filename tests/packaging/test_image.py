"""The Dockerfile's steps, with a folder for each stage and this Python for the base image."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", " ")
STEPS = re.findall(r"^([A-Z]+) +(.*)", DOCKERFILE, re.M)
NOT_IN_THE_IMAGE = {"plot", "sandbox"}


def test_the_image_has_every_extra_that_runs_in_a_cluster_and_is_sent_what_it_copies():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    (installed,) = re.findall(r"/source\[(.*?)\]", DOCKERFILE)
    assert set(installed.split(",")) == extras.keys() - NOT_IN_THE_IMAGE
    sent = re.findall(r"^!(.*)", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.M)
    copies = [rest.split()[:-1] for step, rest in STEPS if step == "COPY" and "--from" not in rest]
    assert sorted(sent) == sorted(name for names in copies for name in names)


def copy(sources, target):
    for source in sources:
        if source.is_dir():
            shutil.copytree(source, target, True, shutil.ignore_patterns("__pycache__"))
        else:
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)


@pytest.mark.peers
@pytest.mark.timeout(900)
def test_the_steps_give_a_program_that_runs_every_part(tmp_path):
    root, build, base = tmp_path / "root", tmp_path / "build", tmp_path / "base"
    base.mkdir()
    (base / "python").symlink_to(Path(sys.executable).resolve())
    environment = {"PATH": f"{base}:{os.defpath}"}
    for step, rest in STEPS:
        rooted = re.sub(r"""(?<=[ ="])/(?=opt|source)""", f"{root}/", f" {rest}").strip()
        if step == "FROM":
            assert rest.startswith("python:{}.{}-".format(*sys.version_info))
            if root.exists():  # the last stage has only what it copies from this one
                root.rename(build)
        elif step == "COPY" and rest.startswith("--from=build"):
            copy([build / rest.split()[1][1:]], Path(rooted.split()[-1]))
        elif step == "COPY":
            copy([ROOT / name for name in rest.split()[:-1]], Path(rooted.split()[-1]))
        elif step == "RUN":  # pip's own settings may come from the environment
            subprocess.run(rooted, shell=True, check=True, env=os.environ | environment)
        elif step == "ENV":
            name, _, value = rooted.partition("=")
            environment[name] = value.replace(f"${name}", environment.get(name, ""))
        else:
            assert step in ("USER", "ENTRYPOINT", "CMD")
    shutil.rmtree(build)

    def run(*command, **options):
        options |= {"env": environment, "cwd": tmp_path, "text": True}
        return subprocess.check_output(command, **options)

    entrypoint = json.loads(dict(STEPS)["ENTRYPOINT"])
    assert "admission" in run(*entrypoint, *json.loads(dict(STEPS)["CMD"]))
    devices = (ROOT / "tests/cases/reports/dynamic-mig-partitions.yaml").read_text()
    assert "2 pods placed" in run(*entrypoint, "plan", "-", input=devices)
    parts = "live.program admission.webhook agent.program agent.qrm.server router.grpc_server"
    parts += " router.kv_events router.shared_state router.tracing plugins.wasm.runtime"
    run("python", "-c", "; ".join(f"import moorage.{name}" for name in parts.split()))
    # The image's user owns none of it.
    private = [each for each in root.rglob("*") if not each.stat().st_mode & 0o004]
    assert private == []
