from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from moorage.kube.lease import Lease
from moorage.objects.node import Node
from tests.support.sandbox import eventually

POD_LISTS = r"GET /api/v1/pods\?limit"
STATUS_PATCHES = r"PATCH .*/status$"
SHORT_LEASE = (
    "--leader-elect",
    "--leader-elect-lease-duration=9s",
    "--leader-elect-renew-deadline=8s",
    "--leader-elect-retry-period=250ms",
)

_PLUGINS = """
import asyncio, time
from pathlib import Path
import moorage

def note(text):
    with open({path!r}, "a") as file:
        print(text, file=file)

class Witness(moorage.PodPlugin):
    spun = False

    def __init__(self, tag="first", fail_start=False, wait_for=""):
        self.tag, self.fail_start = tag, fail_start
        note(f"built {{tag}}")
        while wait_for and not Path(wait_for).exists():
            time.sleep(0.01)

    def start(self):
        if self.fail_start:
            raise RuntimeError("no database")

    def filter(self, pod, nodes):
        note(f"filter {{self.tag}} {{pod.name}}")
        if pod.name == "spins" and not self.spun:
            self.spun = True
            while True:
                pass
        if pod.name in ("raises", "spins"):
            raise ValueError("a bug")

    def unreserve(self, pod, node):
        note(f"unreserve {{self.tag}} {{pod.name}}")

    async def permit(self, pod, node):
        note(f"permit {{self.tag}} {{pod.name}}")
        while pod.name.startswith("waits") and not Path({path!r} + ".open").exists():
            await asyncio.sleep(0.01)

    def post_bind(self, pod, node):
        note(f"bound {{self.tag}} {{pod.name}}")

    def close(self):
        note(f"close {{self.tag}}")
"""
BAD_CLOSERS = """
class Hangs(moorage.PodPlugin):
    async def close(self):
        note("close Hangs")
        await asyncio.Event().wait()

class Raises(moorage.PodPlugin):
    def close(self):
        note("close Raises")
        raise OSError("disk full")
"""


class Journal:
    """A plugin that writes down its calls. A pod's name tells it how to misbehave."""

    def __init__(self, folder):
        self._path = folder / "journal"
        self._path.touch()
        self._policy = folder / "policy.py"

    def flags(self, more=""):
        self._policy.write_text(_PLUGINS.format(path=str(self._path)) + more)
        return "--plugin", self._policy

    def lines(self, start=""):
        return [line for line in self._path.read_text().splitlines() if line.startswith(start)]

    async def wait(self, line):
        await eventually(lambda: line in self.lines(), what=line)

    def permit_all(self):
        self._path.with_suffix(".open").touch()


def settings(**fields):
    return {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        **fields,
    }


async def metric(moorage, name, **labels):
    """The sum of the samples that have these labels."""
    _, text = await moorage.get("/metrics")
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


async def wait_metric(moorage, name, value, **labels):
    async def reached():
        assert await metric(moorage, name, **labels) == value, f"{name} {labels}"
        return True

    await eventually(reached)


async def holder(cluster):
    lease = await cluster.client.get_manifest(Lease, "moorage", "default")
    return lease["spec"].get("holderIdentity", "")


async def assert_sound(cluster, moorage):
    """No node is overfilled, and at rest the scheduler counts the pods that the server has."""
    placed = [each for each in (await cluster.pods()).values() if each.spec.node_name]
    used = Counter()
    for each in placed:
        used[each.spec.node_name] += each.requests["cpu"]
    for node in await cluster.client.list(Node):
        assert used[node.name] <= node.allocatable["cpu"], f"{node.name} is overfilled"
    await wait_metric(moorage, "scheduler_cache_size", 0, type="assumed_pods")
    await wait_metric(moorage, "scheduler_cache_size", len(placed), type="pods")
