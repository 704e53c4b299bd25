"""What an open dashboard costs the scheduler of a full cluster, and how quick the page is there.

The cluster is `full_live`'s, with time limits, and with small pods that make it 10,000 jobs. The
same churn is measured with no page and with one in Chromium. Forecasts run in child processes, so
their CPU is counted apart.
"""

import argparse
import asyncio
import os
import statistics
import time
from collections.abc import Awaitable
from pathlib import Path

from playwright.async_api import Page

from bench.full_cluster import TEAMS, FullCluster, Job
from bench.full_live import GANGS, PROBES, Trial, _new, _start
from moorage.jobs.conventions.coscheduling import CoschedulingPodGroup
from moorage.kube.client import Manifest
from moorage.lifetime import Lifetime
from moorage.sandbox.control_plane import ControlPlane, start_control_plane
from moorage.sandbox.manifests import Manifests, concurrently
from tests.support.browser import chromium
from tests.support.sandbox import definition

JOBS = 10_000
_PATIENCE_MS = 600_000
_STEPS = {
    "open Waiting": "view=waiting",
    "open Timeline": "view=timeline",
    "open Jobs": "view=jobs",
    "sort by GPU": "view=jobs&sort=gpu",
    "sort by name": "view=jobs&sort=job",
    "search for part of a name": "view=jobs&q=ew-1",
    "search for a pod": "view=jobs&q=new-17-1",
    "open Overview": "view=overview",
}
_GO = """(address) => {
    history.pushState(null, "", address);
    dispatchEvent(new PopStateEvent("popstate"));
    return document.body.offsetHeight;
}"""


def objects_of(cluster: FullCluster) -> list[Manifest]:
    objects = [*cluster.running, *cluster.backlog(GANGS)]
    pods = [each for each in objects if each["kind"] == "Pod"]
    names = (pod["metadata"]["labels"]["applicationId"] for pod in pods)
    limits = {name: cluster.rng.randint(1, 48) * 3600 for name in names}
    for pod in pods:
        pod["spec"]["activeDeadlineSeconds"] = limits[pod["metadata"]["labels"]["applicationId"]]
    for number in range(JOBS - len(limits)):
        job = Job(f"cpu-{number}", f"team-{number % TEAMS}", "routine", {"cpu": "100m"})
        objects.append(job.pod(0, f"node-{number % cluster.size}"))
    return objects


async def churn(trial: Trial, work: Awaitable[str]) -> str:
    def children() -> float:
        stat = Path(f"/proc/{trial.scheduler.pid}/stat").read_text().rpartition(")")[2]
        return sum(map(int, stat.split()[13:15])) / os.sysconf("SC_CLK_TCK")

    before, read, began = children(), await trial.metric("moorage_api_seconds"), time.monotonic()
    report = await work
    forecasts, seconds = children() - before, time.monotonic() - began
    read = await trial.metric("moorage_api_seconds") - read
    return (
        f"{report}; in {seconds:.0f} s, readers took {read:.1f} s and forecasts {forecasts:.1f} s"
    )


async def use(page: Page) -> None:
    """In CPU time of the page's own thread, with layout: the median of five."""
    session = await page.context.new_cdp_session(page)
    await session.send("Performance.enable", {"timeDomain": "threadTicks"})

    async def spent() -> float:
        metrics = (await session.send("Performance.getMetrics"))["metrics"]
        return next(each["value"] for each in metrics if each["name"] == "TaskDuration")

    await page.keyboard.press("p")
    costs: dict[str, list[float]] = {name: [] for name in _STEPS}
    for _ in range(5):
        for name, address in _STEPS.items():
            before = await spent()
            await page.evaluate(_GO, f"#{address}")
            costs[name].append(await spent() - before)
    for name, seconds in costs.items():
        print(f"{name}: {1000 * statistics.median(seconds):.0f} ms", flush=True)


async def compare(plane: ControlPlane, cluster: FullCluster, seconds: int) -> None:
    async with Lifetime() as lifetime, chromium() as browser:
        client = await plane.connect(lifetime)
        process, url = await _start(lifetime, plane, cluster.queues())
        trial = Trial(cluster, Manifests(client), client, process, url)
        await trial.flow.start(lifetime).synced.wait()
        await trial.settle()
        print("no page:", await churn(trial, trial.churn(seconds)), flush=True)
        page = await browser.new_page(viewport={"width": 1400, "height": 900})
        await page.goto(url, timeout=_PATIENCE_MS)
        print("one page:", await churn(trial, trial.churn(seconds)), flush=True)
        await page.locator("#tabs a", has_text="Waiting").click(timeout=_PATIENCE_MS)
        print(await page.locator(".note", has_text="Forecast").inner_text(timeout=_PATIENCE_MS))
        print(*await page.locator("#tabs a").all_inner_texts(), sep=", ")
        await use(page)


async def main(nodes: int, seconds: int) -> None:
    async with Lifetime() as lifetime:
        plane = await start_control_plane(lifetime, use_path=False)
        manifests, cluster = Manifests(await plane.connect(lifetime)), FullCluster(nodes)
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": PROBES}}
        await manifests.apply(definition(CoschedulingPodGroup, {"status": {}}))
        await concurrently(manifests.apply, [namespace, *cluster.classes, *cluster.nodes])
        await concurrently(manifests.apply, map(_new, objects_of(cluster)))
        await compare(plane, cluster, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2000)
    parser.add_argument("--seconds", type=int, default=120, help="of each measurement")
    asyncio.run(main(**vars(parser.parse_args())))
