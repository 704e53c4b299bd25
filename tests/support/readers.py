"""The scheduler's real HTTP port, in front of a `World` in which the test decides what happens."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp

from moorage.lifetime import Lifetime
from moorage.live.driver import Driver
from moorage.live.faults import Faults
from moorage.live.metrics import Metrics
from moorage.live.options import Options
from moorage.live.recording import Recording
from moorage.live.serving import start_serving
from moorage.sandbox.control_plane import free_port
from moorage.web.pacing import at_once
from moorage.web.yunikorn.records import Records
from tests.support.builders import GPU, in_queue, node, pod, queues
from tests.support.world import World

USER = "yunikorn.apache.org/user.info"


class RecordedWorld(World):
    """Tells the records of everything, as the live driver and dispatcher do."""

    def __init__(self, *objects, **options):
        super().__init__(**options)
        self.records, self.metrics = Records(self.engine), Metrics()
        self.driver, self.reloader = Driver(self.engine, Faults()), SimpleNamespace(after_edit=[])
        self.driver.now = lambda: self.engine.now
        self.driver.after_change.append(self.records.changed)
        self.driver.after_step.append(self.metrics.decided)
        self.recording = Recording(self.engine.view, self.engine.now)
        self.driver.after_change.append(self.recording.changed)
        self.driver.after_step.append(self.recording.decided)
        self.driver.after_failure.append(self.recording.failed)
        self.add(*objects)

    def add(self, *objects):
        for each in objects:
            if each.KIND == "Pod":
                self.pods[each.name] = each
            self.driver.apply(each)
        return self

    def finish(self, *names):
        for name in names:
            self.driver.delete(self.pods.pop(name))
        return self

    def carry_out(self, action):
        self.driver.report([action], 0.002)
        super().carry_out(action)

    def run(self, seconds=0):
        super().run(seconds)
        at_once(self.records.tick(self.engine.now))
        return self


class Site:
    def __init__(self, url, session, scheduler):
        self.url, self.session, self.scheduler = url, session, scheduler

    async def ask(self, path, method="GET", **options):
        async with self.session.request(method, self.url + path, **options) as answer:
            await answer.read()
            return answer

    async def json(self, path, **options):
        answer = await self.ask(path, **options)
        assert answer.status == 200, await answer.text()
        return json.loads(await answer.text())


@asynccontextmanager
async def serving(world, **options):
    port = free_port()
    scheduler = SimpleNamespace(
        options=Options(listen=f"127.0.0.1:{port}", **options),
        driver=world.driver,
        reloader=world.reloader,
        dispatcher=SimpleNamespace(backlog={"binds": 0, "writes": 0}),
        metrics=world.metrics,
        records=world.records,
        shadow=None,
        leadership=None,
        faults=Faults(),
        stale=lambda: None,
        cut_off=lambda: None,
        database=None,
        recording=world.recording,
        problem=None,
        not_ready=lambda: scheduler.problem,
    )
    async with Lifetime() as lifetime, aiohttp.ClientSession() as session:
        await start_serving(lifetime, scheduler)
        yield Site(f"http://127.0.0.1:{port}", session, scheduler)


def by(user, *groups):
    return {USER: json.dumps({"user": user, "groups": groups})}


def team_queues(most_for_a=8):
    limits = [
        {"users": ["sue"], "maxresources": {"vcore": 20}, "maxapplications": 5},
        {"groups": ["dev"], "maxresources": {"vcore": 30}},
    ]
    a = {"guaranteed": {GPU: 2}, "max": {GPU: most_for_a, "vcore": 40}}
    return queues(
        {"name": "a", "resources": a, "limits": limits},
        {
            "name": "b",
            "resources": {"guaranteed": {GPU: 4}},
            "properties": {"preemption.delay": "1m30s"},
        },
    )


def two_teams():
    """Queue a has 7 of the 8 GPUs, and one more of its pods waits for quota."""

    def ours(name, app, **more):
        return pod(name, labels=in_queue("a", app), annotations=by("sue", "dev"), **more)

    zone = "topology.kubernetes.io/zone"
    return RecordedWorld(
        node("n1", 8, gpu=4, labels={zone: "west"}),
        node("n2", 8, gpu=4, labels={zone: "west"}),
        node("n3", 4, labels={zone: "east"}, unschedulable=True),
        pod("agent", "500m", on="n1", schedulerName="other"),
        ours("train-0", "train", cpu=2, gpu=4, on="n1"),
        ours("train-1", "train", cpu=2, gpu=3, at=1),
        ours("tune", "tune", gpu=2, at=2),
        queues=team_queues(),
        also_ours={"default-scheduler"},
    ).run()


def reclaim(world):
    """Queue b takes back its guarantee."""
    return world.add(pod("serve", gpu=3, labels=in_queue("b", "serve"), at=10)).run(91)
