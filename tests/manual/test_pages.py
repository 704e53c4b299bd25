"""The manual as a reader meets it: its commands pasted into shells, its examples and its links."""

import os
import re
import shlex
import sys
from pathlib import Path

import aiohttp
import pytest
import yaml

from moorage.lifetime import Lifetime
from moorage.sandbox.control_plane import free_port
from moorage.sandbox.processes import ProcessGroup
from moorage.sandbox.programs import find_programs
from tests.support.builders import node, pod
from tests.support.router import Scripted, reply
from tests.support.sandbox import eventually
from tests.support.world import World

ROOT = Path(__file__).parents[2]
ADDRESS = "127.0.0.1:9080"
SERVERS = "moorage sandbox", "moorage run", "moorage route"
QUESTIONS = "kubectl get", "moorage queue", "moorage explain"
# What differs from run to run: the ends of pods' names, ports, and times.
VARYING = re.compile(
    r"(?<=-)[b-df-hj-np-tv-z2-9]{5}\b|(?<=:)\d{5}|\d{4}-\d\d-\d\d \d\d:\d\d|\d+m\)"
)


class Terminals:
    def __init__(self, lifetime, kubectl):
        self.lifetime, self.processes = lifetime, ProcessGroup(lifetime)
        self.folder, self.address = self.processes.folder, None
        for name in ("examples", "src"):
            (self.folder / name).symlink_to(ROOT / name)
        path = [str(Path(each).parent) for each in (sys.executable, kubectl)]
        cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        self.environment = {"HOME": str(self.folder), "XDG_CACHE_HOME": cache, "COLUMNS": "250"}
        self.environment["PATH"] = os.pathsep.join([*path, os.environ["PATH"]])

    def start(self, command):
        """A server gets a port of its own in place of the default."""
        if command.startswith(SERVERS):
            self.address = f"127.0.0.1:{free_port()}"
            plain_sandbox = command.startswith(SERVERS[0]) and "--demo" not in command
            command = f"exec {command}" + f" --listen {self.address}" * (not plain_sandbox)
        script = command.replace(ADDRESS, self.address or ADDRESS)
        shell = ["bash", "-o", "pipefail", "-c", script]
        return self.processes.start(self.lifetime, "sh", shell, environment=self.environment)

    async def run(self, command):
        process = self.start(command)
        assert await process.wait() == 0, f"{command}\n{process.log()}"
        return process.log()

    async def serve(self, command, expected):
        process = self.start(command)
        await eventually(lambda: process.check() or shows(process.log(), expected))
        return process


@pytest.fixture
async def terminals():
    async with Lifetime() as lifetime:
        programs = await find_programs(["kubectl"], use_path=False)
        yield Terminals(lifetime, programs["kubectl"])


def shows(output, expected):
    """Each expected line is in the output, in order. `...` stands for anything."""

    def even(line):
        return " ".join(VARYING.sub("*", line).split())

    lines = map(even, output.splitlines())
    for line in expected:
        pattern = ".*".join(re.escape(part.strip()) for part in even(line).split("..."))
        assert any(re.fullmatch(pattern, each) for each in lines), f"no {line!r} in:\n{output}"
    return True


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


async def test_the_tutorial_gives_what_it_shows(terminals):
    steps = "".join(blocks("docs/tutorial.md", "console")).removeprefix("$ ").split("\n$ ")
    assert len(steps) > 10
    for command, *expected in map(str.splitlines, steps):
        if command.startswith("export "):
            name, value = command.removeprefix("export ").split("=")
            terminals.environment[name] = value
        elif command.startswith(SERVERS):
            await terminals.serve(command, expected)
        elif command.startswith(QUESTIONS):

            async def answered(command=command, expected=expected):
                return shows(await terminals.run(command), expected)

            await eventually(answered, pause=0.5)
        else:
            shows(await terminals.run(command), expected)


def test_the_tutorial_quotes_its_files():
    folder, page = ROOT / "examples/tutorial", (ROOT / "docs/tutorial.md").read_text()
    assert blocks("docs/tutorial.md", "yaml") == [(folder / "queues.yaml").read_text()]
    lines = re.findall(r"^\| `(.+?)` \|", page, re.M)
    assert [line for line in lines if line in (folder / "detector.yaml").read_text()] == lines != []


async def test_the_commands_of_the_readme_work(terminals):
    """The demo stands in for the reader's cluster, and scripted servers for their GPUs."""
    lines = "".join(blocks("README.md", "sh")).splitlines()
    commands = [line.partition("#")[0].strip() for line in lines]
    (terminals.folder / ".kube").mkdir()
    targets = (ROOT / "Makefile").read_text()
    for command in commands:
        if command.startswith("make "):  # they made this environment, and run this test
            assert re.search(rf"^{command.split()[1]}:", targets, re.M)
        elif command.startswith(". "):
            assert Path(sys.executable).with_name("activate").exists()
        elif command.startswith("helm "):  # that page's test runs it
            assert command.partition(" --set")[0] in (ROOT / "docs/deploying.md").read_text()
        elif command.startswith("moorage sandbox"):
            await terminals.serve(f"{command} --write-kubeconfig .kube/config", ["Logs are in ..."])
            await answers(terminals, "/")
        elif command.startswith(SERVERS):
            for url in [each for each in shlex.split(command) if each.startswith("http://")]:
                server = await Scripted(reply()).start(terminals.lifetime)
                command = command.replace(url, f"http://{server.address}")
            process = terminals.start(command)
            await answers(terminals, "/metrics", process)
            await process.kill()
        else:
            assert await terminals.run(command)


async def answers(terminals, path, process=None):
    async def served():
        if process:
            process.check()
        try:
            async with aiohttp.request("GET", f"http://{terminals.address}{path}") as answer:
                return answer.ok
        except aiohttp.ClientConnectionError:
            return False

    await eventually(served)


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda each: each.name
)
def test_links_lead_somewhere(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [each.name for each in ROOT.glob("docs/*.md") if f"docs/{each.name}" not in readme] == []


@pytest.mark.parametrize(("cpus", "starts"), [(16, False), (17, True)])
def test_a_driver_annotated_as_shown_starts_only_with_room_for_its_workers(cpus, starts):
    template, annotations = map(yaml.safe_load, blocks("docs/spark-and-flink.md", "yaml"))
    driver = pod("driver", 1, labels=template["metadata"]["labels"], annotations=annotations)
    assert ("driver" in World(node("n", cpus, memory="128Gi"), driver).run(10).placed) == starts
