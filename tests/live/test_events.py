import asyncio

from moorage.live import events
from moorage.live.events import Recorder
from moorage.objects.meta import ObjectMeta
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from tests.support.faults import hold, lose_reply
from tests.support.sandbox import eventually


def note_on(recorder, name, note="text"):
    about = Pod(ObjectMeta(name=name, namespace="default", uid=name))
    recorder.record("moorage", about, "Warning", "Test", "Testing", note)


async def started(cluster, client):
    recorder = Recorder(client)
    recorder.start(cluster.lifetime)
    return recorder


async def test_repeats_form_a_series_and_a_lost_reply_no_twin(cluster, proxy):
    proxy.inject("POST", lose_reply, times=1)
    recorder = await started(cluster, await proxy.client())
    note_on(recorder, "p")
    await eventually(lambda: len(proxy.calls) == 2)

    note_on(recorder, "p")
    note_on(recorder, "p")

    async def counted():
        (event,) = await cluster.events("Test")
        return event.get("series", {}).get("count") == 3

    await eventually(counted)


async def test_long_names_long_notes_and_nodes_are_all_accepted(cluster):
    recorder = await started(cluster, cluster.client)

    note_on(recorder, "p" * 235 + "." + "q" * 17, "x" + "é" * 600)
    recorder.record("moorage", Node(ObjectMeta(name="n")), "Normal", "Test", "Testing", "node")

    async def both():
        found = await cluster.events("Test")
        return len(found) == 2 and sorted(each["note"] for each in found)

    assert await eventually(both) == ["node", "x" + "é" * 509 + " ..."]


async def test_the_backlog_is_bounded_and_gives_way_until_half_full(cluster, proxy, monkeypatch):
    monkeypatch.setattr(events, "BACKLOG", 30)
    gate = asyncio.Event()
    proxy.inject("POST", hold(gate))
    recorder = await started(cluster, await proxy.client())
    recorder.give_way(True)

    for number in range(11):
        note_on(recorder, f"p{number}")
    await eventually(lambda: proxy.calls)
    assert (len(proxy.calls), len(recorder)) == (1, 11)

    for number in range(11, 100):
        note_on(recorder, f"p{number}")
    await eventually(lambda: len(proxy.calls) == events.WRITERS)
    assert (len(recorder), recorder.dropped) == (31, 69)
    gate.set()
    await eventually(lambda: len(proxy.calls) == 31)
