"""`moorage sandbox`, as a process."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from moorage.kube.client import connect
from moorage.kube.credentials import load_credentials
from moorage.kube.errors import Unauthorized
from moorage.lifetime import Lifetime
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.sandbox.control_plane import free_port
from tests.support.sandbox import eventually

COMMAND = [sys.executable, "-m", "moorage", "sandbox", "--ignore-path", "-o", "json"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


@contextlib.contextmanager
def sandbox(*flags):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *map(str, flags)], **pipes) as process:
        try:
            text = "".join(iter(process.stdout.readline, "}\n")) if process.stdout.read(1) else ""
            assert text, process.stderr.read()
            yield process, json.loads(f"{{{text}}}")
        finally:
            process.kill()


def programs_in(folder):
    """The living processes that work in `folder`, by name."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if str((entry / "cwd").readlink()).startswith(folder):
                found[(entry / "comm").read_text().strip()] = int(entry.name)
    return found


async def test_it_serves_its_nodes_to_its_token_alone_and_stops_cleanly(tmp_path):
    file = tmp_path / "kubeconfig"
    with sandbox("--nodes", 2, "--gpu-nodes", 1, "--write-kubeconfig", file) as (process, told):
        assert told["kubeconfig"] == str(file)
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        async with Lifetime() as lifetime:
            client = await connect(lifetime, load_credentials(file))
            assert [each.name for each in await client.list(Node)] == ["cpu-0", "cpu-1", "gpu-0"]
            stranger = tmp_path / "stranger"
            stranger.write_text(file.read_text().replace('"token": "', '"token": "wrong'))
            with pytest.raises(Unauthorized):
                await (await connect(lifetime, load_credentials(stranger))).list(Node)
        process.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(process.wait) == 0
    assert not programs_in(told["logs"])
    assert not file.exists()
    assert not await asyncio.to_thread(Path(told["logs"]).exists)


async def test_nothing_outlives_a_kill():
    with sandbox("--controllers", "--kube-scheduler") as (process, told):
        assert len(programs_in(told["logs"])) == 4
        process.kill()
    await eventually(lambda: not programs_in(told["logs"]) and not Path(told["logs"]).exists())


def test_it_fails_when_one_of_its_programs_does():
    with sandbox() as (process, told):
        os.kill(programs_in(told["logs"])["etcd"], signal.SIGKILL)
        assert process.wait() == 1
        assert "etcd exited with code -9" in process.stderr.read()
    assert not programs_in(told["logs"])


async def test_the_demo_runs_every_team_and_has_a_line_with_expected_starts_and_a_history():
    with sandbox("--demo", "--listen", f"127.0.0.1:{free_port()}") as (_, told):
        async with Lifetime() as lifetime:
            client = await connect(lifetime, load_credentials(Path(told["kubeconfig"])))

            async def every_team_runs():
                running = await client.list(Pod, fields="status.phase=Running")
                teams = {each.namespace for each in running}
                return teams == {"vision", "speech", "serving", "analytics"}

            await eventually(every_team_runs)

        async def ask(name):
            async with aiohttp.request("GET", f"{told['moorage']}/moorage/v1/{name}") as answer:
                return await answer.json()

        async def has_a_line():
            forecast = await ask("queue")
            untimed = [job for job in forecast["jobs"] if not job["expected_start"]]
            assert [job["cause"]["outlook"] for job in untimed] == ["never"]
            return len(forecast["jobs"]) > 10 and forecast["windows"]

        await eventually(has_a_line, pause=0.5)
        assert (await ask("history"))["complete_since"] is None


def refusal(*flags):
    done = subprocess.run([*COMMAND, *map(str, flags)], capture_output=True, text=True, timeout=120)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stderr


def test_it_never_overwrites_another_kubeconfig(tmp_path):
    file = tmp_path / "config"
    file.write_text(text := '{"contexts": [{"name": "production"}]}')
    code, message = refusal("--write-kubeconfig", file)
    assert (code, file.read_text()) == (2, text)
    assert "would be lost" in message


@pytest.mark.parametrize("flags", [["--port", "{}"], ["--demo", "--listen", "127.0.0.1:{}"]])
def test_a_port_in_use_is_named(flags):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, message = refusal(*(flag.format(port) for flag in flags))
    assert code == 1
    assert f"127.0.0.1:{port}" in message
    assert "in use" in message
