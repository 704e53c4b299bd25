import asyncio
import json
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from moorage.lifetime import Lifetime
from moorage.web import answers, pacing
from moorage.web.answers import Answers
from moorage.web.connections import Limits
from moorage.web.dashboard.model import Source
from moorage.web.dashboard.view import build_view
from moorage.web.explaining import explain
from moorage.web.pacing import Pacer
from moorage.web.server import serve
from moorage.web.yunikorn import health, nodes
from moorage.web.yunikorn.applications import applications
from moorage.web.yunikorn.metrics import Timings, exposition
from tests.support.builders import in_queue, node, pod
from tests.support.readers import two_teams
from tests.support.sandbox import eventually


class Clock:
    def __init__(self, monkeypatch):
        self.now, self.longest_slice, self._slice_began = 100.0, 0.0, 100.0
        real = asyncio.sleep

        async def sleep(seconds):
            self.longest_slice = max(self.longest_slice, self.now - self._slice_began)
            self._slice_began = self.now = self.now + seconds
            await real(0)

        monkeypatch.setattr(pacing.asyncio, "sleep", sleep)

    def work(self, seconds):
        for _ in range(round(seconds * 10_000)):
            self.now += 0.0001
            yield


@pytest.mark.parametrize(("busy", "share"), [(True, pacing.SHARE), (False, 1)])
async def test_all_readers_together_get_their_share_in_short_slices(monkeypatch, busy, share):
    clock = Clock(monkeypatch)
    pacer = Pacer(lambda: busy, lambda: clock.now)
    await asyncio.gather(*(pacer.run(clock.work(0.2)) for _ in range(5)))
    assert 1 / (clock.now - 100) == pytest.approx(share, rel=0.1)
    assert clock.longest_slice < 3 * pacing.SLICE_SECONDS


@asynccontextmanager
async def answering(body, busy=lambda: False):
    served = Answers(Pacer(busy))

    async def handle(request):
        return await served.send(request, body(), "page")

    async with Lifetime() as lifetime, aiohttp.ClientSession() as session:
        address = await serve(lifetime, "127.0.0.1:0", [web.get("/", handle)])
        yield served, session, f"http://{address}/"


async def test_an_answer_is_built_once_for_all_and_compressed_on_request(monkeypatch):
    monkeypatch.setattr(answers, "_KEPT_FOR_COSTS", 10**9)
    built, content = [], bytes(range(256)) * 4000

    def body():
        built.append(1)
        yield from (content[:9], None, content[9:])

    async with answering(body) as (_, session, url):

        async def get(query, encoding):
            async with session.get(url + query, headers={"Accept-Encoding": encoding}) as answer:
                assert await answer.read() == content
                return answer.headers.get("Content-Encoding")

        found = await asyncio.gather(*(get(f"?noise={n}", "gzip") for n in range(9)))
        assert (found, len(built)) == (["gzip"] * 9, 1)
        assert (await get("?page=2", "identity"), len(built)) == (None, 2)


async def test_a_crowd_is_refused_and_a_reader_that_stalls_is_dropped(monkeypatch):
    monkeypatch.setattr(answers, "MOST_REQUESTS", 1)
    monkeypatch.setattr("moorage.web.server.Limits", lambda: Limits(reading_seconds=0.05))
    released = False

    def body():
        while not released:
            yield None
        yield from [b"x" * 2**20] * 32

    async with answering(body) as (served, session, url):
        first = asyncio.ensure_future(session.get(url, headers={"Accept-Encoding": "identity"}))
        await eventually(lambda: served._open)
        assert (await session.get(url)).status == 503
        released = True
        unread = await first
        await eventually(lambda: not served._open)
        with pytest.raises(aiohttp.ClientError):
            await unread.read()


READS = {
    "nodes": lambda world: nodes.nodes(world.records),
    "applications": lambda world: applications(world.records.active.values(), "default"),
    "metrics": lambda world: exposition(world.records, Timings()),
    "health": lambda world: health.check(world.records),
    "view": lambda world: build_view(world.engine, Source("active", ""), 0),
    "explain": lambda world: explain(world.engine, [], [], []),
}


@pytest.mark.parametrize("name", READS)
def test_the_cluster_may_change_at_any_pause_of_a_read(name):
    for pause in range(30):
        world = two_teams().add(pod("wide", 7, labels=in_queue("b"))).run()
        read, pieces, result = READS[name](world), [], None
        try:
            while True:
                if len(pieces) == pause:
                    for gone in ("n1", "n2"):
                        world.records.delete(node(gone))
                    world.finish("train-0", "tune").add(node("n4", 2))
                    world.add(pod("new", memory="1Gi", labels=in_queue("a", "train"))).run(40)
                pieces.append(next(read) or b"")
        except StopIteration as done:
            result = done.value
        assert world.engine.recount() == []
        if name in ("nodes", "applications"):
            assert json.loads(b"".join(pieces))
        if name == "health":
            assert result["Healthy"]
