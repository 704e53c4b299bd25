"""Filter and prioritize."""

import asyncio
import ssl
from types import SimpleNamespace

import pytest
from aiohttp import web

from moorage.certificates import for_loopback
from moorage.engine.actions import Bind, Consult
from moorage.objects.errors import InputError
from moorage.objects.pod import with_allocations
from tests.framework.extenders.stand_in import names, only
from tests.support.builders import GPU, in_queue, members, node, pod, pod_group, queues
from tests.support.world import profiles, why

NODES = [node("a"), node("b"), node("c", cpu=2)]


async def test_a_pod_goes_only_where_every_extender_lets_it(serve, world):
    first, second = await serve(filter=only("b", "c")), await serve(filter=only("a", "c"))
    cluster = await world(*NODES, pod("p"), extenders=[first.entry(), second.entry()])

    assert (await cluster.settle()).placed == {"p": "c"}
    assert [names(each) for each in second.asked("filter")] == [["b", "c"]]
    assert cluster.of(Bind)[0].attempts == 1


async def test_its_reasons_are_counted_with_the_plugins_and_nobody_is_evicted(serve, world):
    extender = await serve(filter=only())
    running = pod("low", on="a")
    cluster = await world(*NODES, running, pod("p", 3, priority=9), extenders=[extender.entry()])

    await cluster.settle()

    message = "0/3 nodes are available: 1 Insufficient cpu, 2 node(s) lack the licence."
    assert cluster.why("p").startswith(message)
    assert why(cluster.engine, "uid-p").cause.message.startswith(message)
    assert cluster.evicted == []


@pytest.mark.parametrize(("weight", "chosen"), [(1, "big"), (5, "small")])
async def test_a_score_counts_ten_times_its_weight(serve, world, weight, chosen):
    """The plugins favour the big node by 44 points."""
    extender = await serve(prioritize=lambda request: [{"host": "small", "score": 1}])
    objects = node("big", cpu=100), node("small", cpu=2), pod("p", 1)
    cluster = await world(*objects, extenders=[extender.entry(weight=weight)])

    assert (await cluster.settle()).placed == {"p": chosen}


async def test_whole_nodes_are_sent_to_an_extender_with_no_cache_of_its_own(serve, world):
    def ssd(request):
        items = request["Nodes"]["items"]
        return {"nodes": {"items": [n for n in items if "ssd" in n["metadata"]["labels"]]}}

    extender = await serve(filter=ssd)
    objects = *NODES, node("fast", cpu=1, labels={"ssd": ""}), pod("p")
    cluster = await world(*objects, extenders=[extender.entry(nodeCacheCapable=False)])

    assert (await cluster.settle()).placed == {"p": "fast"}


async def test_other_pods_go_on_while_an_extender_thinks_about_one_pod_at_a_time(serve, world):
    extender = await serve(filter=only("gpus"))
    waiting = [pod(f"gpu-{n}", gpu=1, at=n, priority=int(n == 3)) for n in range(4)]
    cluster = await world(node("gpus", 9, gpu=3), *waiting[:3], extenders=[extender.entry(GPU)])

    cluster.run().add(waiting[3], pod("plain")).run()
    assert cluster.placed == {"plain": "gpus"}
    assert len(cluster.open) == 1

    await cluster.settle()
    assert [each["Pod"]["metadata"]["name"] for each in extender.asked("filter")] == [
        "gpu-0",
        "gpu-3",
        "gpu-1",
    ]
    assert "Insufficient nvidia.com/gpu" in cluster.why("gpu-2")


async def test_queues_still_take_turns(serve, world):
    extender = await serve(filter=only("n"))
    config = queues(*({"name": name, "resources": {"guaranteed": {"vcore": 2}}} for name in "ab"))
    pods = [pod(f"{name}{n}", labels=in_queue(name)) for name in "ab" for n in range(4)]
    cluster = await world(node("n"), *pods, queues=config, extenders=[extender.entry()])

    assert sorted((await cluster.settle()).placed) == ["a0", "a1", "b0", "b1"]


async def test_an_answer_about_room_that_has_since_gone_is_not_used(serve, world):
    extender = await serve(filter=lambda request: {"NodeNames": names(request)[:1]})
    cluster = await world(node("a"), node("b"), pod("p", 3), extenders=[extender.entry()])

    cluster.run().add(pod("theirs", 3, on="a"))

    assert (await cluster.settle()).placed == {"theirs": "a", "p": "b"}


async def test_a_node_that_it_never_saw_is_not_used_until_it_has(serve, world):
    extender = await serve(filter=only("a"))
    cluster = await world(node("a"), pod("p", 3), extenders=[extender.entry()])

    cluster.run().add(pod("theirs", 3, on="a"), node("new"))

    assert "p" not in (await cluster.settle()).placed
    assert [names(each) for each in extender.asked("filter")] == [["a"], ["new"]]


async def test_it_sees_the_best_nodes_first_and_all_before_a_pod_is_given_up(serve, world):
    extender = await serve(filter=only("tiny"))
    objects = *(node(f"n{n}", 64) for n in range(150)), node("tiny", 1), pod("p")
    cluster = await world(*objects, extenders=[extender.entry()])

    assert (await cluster.settle()).placed == {"p": "tiny"}
    assert [len(names(each)) for each in extender.asked("filter")] == [100, 151]


@pytest.mark.parametrize("deleted", ["first", "second"])
async def test_a_deleted_pod_gives_up_its_turn(serve, world, deleted):
    extender = await serve(filter=only("a"))
    pods = {"first", "second", "third"}
    cluster = await world(node("a"), *map(pod, sorted(pods)), extenders=[extender.entry()])

    cluster.run().finish(deleted)

    assert (await cluster.settle()).placed.keys() == pods - {deleted}


async def test_an_answer_from_before_a_reload_is_dropped(serve, world, lifetime):
    old, new = await serve(filter=only("a")), await serve(filter=only("b"))
    cluster = await world(*NODES, pod("p"), pod("q"), extenders=[old.entry()])

    cluster.run().engine.configure(profiles(extenders=[new.entry()]), None)
    await cluster.start(lifetime)

    assert (await cluster.settle()).placed == {"p": "b", "q": "b"}


@pytest.mark.parametrize(("size", "placed"), [(2, ["b", "c"]), (4, [])])
async def test_a_gang_starts_whole_on_what_is_allowed_or_not_at_all(serve, world, size, placed):
    extender = await serve(filter=only("b", "c"))
    nodes = [node(name, 2) for name in "abcd"]
    gang = pod_group("g", size), *members("g", size, cpu=2)
    cluster = await world(*nodes, *gang, extenders=[extender.entry()])

    assert sorted((await cluster.settle()).placed.values()) == placed


async def hang(request):
    await asyncio.Event().wait()


FAILURES = {
    "no answer within 50ms": hang,
    "it answered with status 500": lambda request: web.Response(status=500),
    "it answered with status 307": lambda request: web.Response(
        status=307, headers={"Location": "/scheduler/elsewhere"}
    ),
    "its reply cannot be read: JSON is malformed": lambda request: web.Response(text="<html>"),
    "its reply cannot be read: Expected `array | null`": lambda request: {"NodeNames": 3},
    "the cache is cold": lambda request: {"Error": "the cache is cold"},
    "passed 'elsewhere', which it was not sent": lambda request: {"NodeNames": ["elsewhere"]},
}


@pytest.mark.parametrize("problem", FAILURES)
async def test_a_failure_is_an_error_for_that_pod_which_is_then_tried_again(serve, world, problem):
    extender = await serve(filter=FAILURES[problem])
    secret = extender.url.replace("//", "//user:secret@")
    timeout = "50ms" if "50ms" in problem else "60s"
    entry = extender.entry(GPU, httpTimeout=timeout, urlPrefix=secret)
    cluster = await world(node("a", gpu=1), pod("p", gpu=1), pod("plain"), extenders=[entry])

    assert (await cluster.settle()).placed == {"plain": "a"}
    assert cluster.why("p").startswith(f'running Filter plugin "Extenders": {extender.url}')
    assert problem in cluster.why("p")
    assert cluster.run(1).open


async def test_ignorable_extenders_come_last_and_may_fail(serve, world):
    broken = await serve(filter=FAILURES["the cache is cold"], prioritize=lambda request: "?")
    strict = await serve(filter=only("a", "c"))
    entries = [broken.entry(ignorable=True), strict.entry()]
    cluster = await world(*NODES, pod("p"), extenders=entries)

    assert (await cluster.settle()).placed == {"p": "a"}
    assert names(broken.asked("filter")[0]) == ["a", "c"]


@pytest.mark.parametrize(
    ("fields", "trusted"),
    [
        ({"tlsConfig": {"caFile": "server.crt"}}, True),
        ({"tlsConfig": {"caFile": "server.crt", "serverName": "other"}}, False),
        ({"tlsConfig": {"caFile": "other.crt"}, "enableHTTPS": True}, False),
        ({}, False),
        ({"enableHTTPS": True}, True),
    ],
)
async def test_tls(serve, world, tmp_path, monkeypatch, fields, trusted):
    monkeypatch.chdir(tmp_path)
    for name in ("server", "other"):
        pair = for_loopback()
        (tmp_path / f"{name}.crt").write_bytes(pair.public_pem)
        (tmp_path / f"{name}.key").write_bytes(pair.pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.crt", "server.key")
    extender = await serve(context, filter=only("a"))
    cluster = await world(*NODES, pod("p"), extenders=[extender.entry(**fields)])

    assert (await cluster.settle()).placed == ({"p": "a"} if trusted else {})
    assert trusted or "certificate verify failed" in cluster.why("p")


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({"urlPrefix": "extender:8888"}, r"extenders\[0\].urlPrefix: must be an address"),
        ({"urlPrefix": "http://e", "prioritizeVerb": "p"}, "weight: must be positive"),
        ({"urlPrefix": "http://e", "httpTimeout": "5"}, "httpTimeout"),
    ],
)
def test_a_bad_entry_is_refused_by_name(entry, problem):
    with pytest.raises(InputError, match=problem):
        profiles(extenders=[entry])


async def test_a_pod_that_left_while_the_extender_was_answering_is_not_missed(serve, world):
    extender = await serve(filter=only())
    cluster = await world(node("a"), pod("old", on="a"), pod("p"), extenders=[extender.entry()])

    await cluster.run().finish("old").answer()
    extender.verbs["filter"] = only("a")

    assert (await cluster.settle(1)).placed == {"p": "a"}


async def test_a_pod_that_arrives_with_an_answer_does_not_jump_the_line(serve, world):
    extender = await serve(filter=only("a"))
    cluster = await world(node("a", cpu=2), pod("first"), extenders=[extender.entry()])
    cluster.run().add(pod("important", priority=9, preemptionPolicy="Never")).run()

    (consult,) = cluster.of(Consult)
    cluster.open.clear()
    cluster.engine.consulted(consult.attempt, await consult.extenders.answer(consult.questions))
    await cluster.add(pod("latecomer")).settle()

    assert cluster.placed.keys() == {"first", "important"}


async def test_a_second_bind_replaces_what_was_allocated_for_the_first(serve, world):
    stored = {"example.com/theirs": "new"}

    class Api:
        async def request(self, method, path, body=None, **options):
            stored.update(body["metadata"]["annotations"] if body else {})
            return {"metadata": {"uid": "uid-p", "annotations": dict(stored)}}

    extender = await serve(bind=lambda request: {})
    cluster = await world(extenders=[extender.entry()])
    plugin = cluster.engine.profiles.default.extenders
    plugin.cluster = SimpleNamespace(api=Api())
    pending = pod("p", annotations={"example.com/theirs": "old"})
    for card in "03":
        await plugin.bind(with_allocations(pending, {"example.com/card": card}, {"Cards": 1}), "a")

    assert stored == {"example.com/theirs": "new", "example.com/card": "3"}


@pytest.mark.parametrize("allowed", ["A100", "H100"])
async def test_it_is_asked_about_the_nodes_of_every_model_that_has_quota(serve, world, allowed):
    models = ["A100", "H100"]
    nodes = [node(each, gpu=8, labels={"nvidia.com/gpu.product": each}) for each in models]
    tree = queues({"name": "a", "resources": {"max": {f"{GPU}@{each}": 8 for each in models}}})
    extender, asker = await serve(filter=only(allowed)), pod("p", gpu=1, labels=in_queue("a", "p"))
    cluster = await world(*nodes, asker, extenders=[extender.entry()], queues=tree)

    assert (await cluster.settle()).placed == {"p": allowed}
