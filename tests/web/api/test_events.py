import asyncio
import json
from dataclasses import replace

from tests.support.builders import GPU, START, in_queue, node, pod
from tests.support.readers import reclaim, team_queues
from tests.support.sandbox import eventually

BATCH, STREAM = "/ws/v1/events/batch", "/ws/v1/events/stream"


def brief(event):
    codes = (event.get(name, 0) for name in ("type", "eventChangeType", "eventChangeDetail"))
    return (*codes, event["objectID"], event.get("referenceID", ""))


def configure(world, config=None, **keys):
    extra = {f"event.{key}": value for key, value in keys.items()}
    world.engine.configure(world.engine.profiles, replace(config or team_queues(), extra=extra))
    world.run()


async def since(site, start):
    return (await site.json(f"{BATCH}?start={start}"))["EventRecords"]


async def test_the_life_of_an_application(world, site):
    start = world.finish("tune").run(30).records.events.next_id
    world.add(pod("p", gpu=1, labels=in_queue("b", "job"))).run().finish("p").run(30)
    events = await since(site, start)
    assert list(map(brief, events)) == [
        (2, 2, 203, "job", ""),
        (4, 2, 405, "root.b", "job"),
        (2, 1, 204, "job", ""),
        (2, 2, 201, "job", "uid-p"),
        (2, 2, 200, "job", "uid-p"),
        (3, 2, 303, "n2", "uid-p"),
        (5, 2, 603, "nobody", "root.b"),
        (2, 1, 206, "job", ""),
        (2, 3, 500, "job", "uid-p"),
        (3, 3, 303, "n2", "uid-p"),
        (5, 3, 603, "nobody", "root.b"),
        (2, 1, 207, "job", ""),
        (2, 1, 208, "job", ""),
        (4, 3, 405, "root.b", "job"),
        (2, 3, 0, "job", ""),
    ]
    values = {"vcore": {"value": 1000}, GPU: {"value": 1}, "pods": {"value": 1}}
    assert events[4]["resource"] == {"resources": values}
    assert events[4]["timestampNano"] == (START + 40) * 10**9


async def test_preemptions_nodes_and_reloads(world, site):
    start = world.records.events.next_id
    reclaim(world).finish(*world.evicted).run()
    world.add(node("n3", 6), node("n4")).driver.delete(node("n1"))
    configure(world.finish("train-0"), team_queues(most_for_a=9))
    assert set(map(brief, await since(site, start))) >= {
        (1, 0, 0, "uid-serve", "serve"),
        (2, 3, 501, "train", "uid-train-1"),
        (3, 1, 302, "n3", ""),
        (3, 1, 304, "n3", ""),
        (3, 2, 0, "n4", ""),
        (3, 3, 300, "n1", ""),
        (2, 3, 504, "train", "uid-train-0"),
        (4, 1, 403, "root.a", ""),
    }


async def test_the_ring_and_each_batch_are_bounded(world, site):
    everything = await since(site, 0)
    configure(world, ringBufferCapacity="10", RESTResponseSize="4", maxStreams="many")
    batch, last = await site.json(f"{BATCH}?count=99"), len(everything) - 1
    assert (batch["LowestID"], batch["HighestID"]) == (last - 9, last)
    assert batch["EventRecords"] == everything[-10:-6]
    for start in range(last - 11, last + 2):
        expected = everything[start : start + 4] if start >= last - 9 else []
        assert await since(site, start) == expected
    configure(world, trackingEnabled="false")
    assert [(await site.ask(path)).status for path in (BATCH, STREAM)] == [500, 500]


async def test_a_stream_gives_past_events_and_then_new_ones(world, site):
    async def read(stream):
        return json.loads(await asyncio.wait_for(stream.content.readline(), 60))

    batch = await site.json(BATCH)
    async with site.session.get(f"{site.url}{STREAM}?count=2") as stream:
        assert await read(stream) == {"InstanceUUID": batch["InstanceUUID"]}
        assert [await read(stream), await read(stream)] == batch["EventRecords"][-2:]
        world.add(node("n4"))
        assert brief(await read(stream)) == (3, 2, 0, "n4", "")

        configure(world, ringBufferCapacity="2")
        world.add(*(node(f"m{n}") for n in range(3)))
        assert await asyncio.wait_for(stream.read(), 60) == b""  # it would have missed one


async def test_streams_are_limited_and_a_closed_one_frees_its_place(world, site):
    async def opens():
        async with site.session.get(site.url + STREAM) as stream:
            return stream.status == 200

    configure(world, maxStreamsPerHost="1")
    async with site.session.get(site.url + STREAM) as first:
        assert first.status == 200 and not await opens()
    await eventually(opens)
