"""Each export and import of the guest ABI, through the real engine."""

import asyncio
import json
import struct
from types import SimpleNamespace

import pytest

from moorage.engine import actions
from moorage.framework import binding
from tests.plugins.wasm.guests import BUFFER, SCORE_BY_DIGIT, guest
from tests.support.builders import node, pod

NODES = node("n1"), node("n2"), node("n3")


def refuse(status, length):
    return f"(call $reason (i32.const 0) (i32.const {length})) (i32.const {status})"


def saying(getter, then="(i32.const 0)"):
    return f"(call $say (call {getter} {BUFFER})) {then}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (guest(score=SCORE_BY_DIGIT), "n3"),
        (guest(filter="(i32.mul (i32.const 2) (i32.ne (call $node_digit) (i32.const 2)))"), "n2"),
        (guest("n1\0", prefilter="(call $only (i32.const 0) (i32.const 3)) (i32.const 0)"), "n1"),
        (guest(prefilter="(i32.const 5)", filter="unreachable", score=SCORE_BY_DIGIT), "n3"),
        (
            guest(
                '{"n1": 90}',
                score=SCORE_BY_DIGIT,
                normalizescore="(call $normalized (i32.const 0) (i32.const 10)) (i32.const 0)",
            ),
            "n1",
        ),
        (guest(score=SCORE_BY_DIGIT, normalizescore="(i32.const 0)"), "n3"),
    ],
    ids=["score", "filter", "node names", "skipped filter", "normalised by name", "not normalised"],
)
async def test_a_guest_steers_the_pod(hosting, source, expected):
    assert (await hosting(source, *NODES, pod("p"))).run().placed == {"p": expected}


@pytest.mark.parametrize(
    ("exports", "message"),
    [
        ({"filter": refuse(2, 4)}, "0/3 nodes are available: 3 full."),
        ({"filter": "(i32.const 3)"}, "3 node(s) were rejected by Guest."),
        ({"prefilter": refuse(3, 4)}, "0/3 nodes are available: full."),
        ({"filter": refuse(1, 4)}, 'running Filter plugin "Guest": full'),
        ({"filter": "(i32.const 77)"}, "filter returned the status 77"),
        ({"score": "(i64.const -4294967296)"}, "returned -1; scores go from 0 to 100"),
        ({"reserve": refuse(2, 4)}, "full"),
        (
            {
                "score": SCORE_BY_DIGIT,
                "normalizescore": "(call $normalized (i32.const 0) (i32.const 4)) (i32.const 0)",
            },
            "wasm: normalizescore error: ",
        ),
    ],
)
async def test_refusals_and_errors_give_the_guests_reason(hosting, exports, message):
    world = (await hosting(guest("full", **exports), *NODES, pod("p"))).run()
    assert not world.placed
    assert message in world.why("p")


async def test_a_skip_from_prescore_skips_score(hosting):
    source = guest(prescore="(i32.const 5)", score="unreachable")
    assert (await hosting(source, *NODES, pod("p"))).run().placed


async def test_what_the_getters_give(hosting, said):
    images = f"(call $say (call $images (i32.const 0) (i32.const 2) {BUFFER}))"
    source = guest(
        "n1",
        _start=saying("$config", ""),
        prescore=images + saying("$feasible"),
        score=SCORE_BY_DIGIT,
        normalizescore=saying("$scores"),
    )
    held = [{"names": ["app:1"], "sizeBytes": 7}]
    nodes = node("n1", images=held), node("n2", images=held), node("n3", cpu=0)
    (await hosting(source, *nodes, pod("p"), guestConfig='{"é": 1}')).run()
    assert list(map(json.loads, said)) == [
        {"é": 1},
        {"app:1": {"Size": 7, "NumNodes": 2}},
        ["n1", "n2"],
        {"n1": 1, "n2": 2},
    ]


async def test_a_getter_writes_nothing_into_a_buffer_that_is_too_small(hosting):
    length = "(call $config (i32.const 0) (i32.const 3))"
    source = guest("kept", filter=f"(call $reason (i32.const 0) {length}) (i32.const 3)")
    world = (await hosting(source, *NODES, pod("p"), guestConfig="lost")).run()
    assert "3 kept." in world.why("p")


async def test_postfilter_sees_its_statuses_and_adds_to_the_message(hosting, said):
    note = "(call $reason (i32.const 0) (i32.const 5)) (i64.const 2)"
    source = guest("sorry", filter="(i32.const 3)", postfilter=saying("$statuses", note))
    world = (await hosting(source, *NODES[:2], pod("p"))).run()
    assert json.loads(said[0]) == {"n1": 3, "n2": 3}
    assert "sorry" in world.why("p")


async def test_postfilter_sees_the_other_plugins_rejections_too(hosting, said):
    source = guest(filter="(i32.const 2)", postfilter=saying("$statuses", "(i64.const 2)"))
    nodes = node("n1"), node("full", cpu=1), node("small", cpu=0)
    (await hosting(source, *nodes, pod("there", 1, on="full"), pod("p", 1))).run()
    assert json.loads(said[0]) == {"n1": 2, "full": 2, "small": 3}


@pytest.mark.parametrize(
    ("events", "by_label", "by_pod"),
    [([(1, 8)], 1, 0), ([(0, 2)], 0, 1), ([(1, 4), (3, 63)], 0, 0), ([(10, 63)], 1, 1), ([], 1, 1)],
    ids=["node labels", "pods", "others", "wildcard", "none"],
)
async def test_only_the_events_that_enqueue_names_retry_a_pod(hosting, events, by_label, by_pod):
    text = b"".join(struct.pack("<II", *each) for each in events).decode()
    enqueue = f"(call $events (i32.const 0) (i32.const {len(text)}))"
    source = guest(text, enqueue=enqueue, filter="(i32.const 3)")
    world = (await hosting(source, node("n1"), pod("there", on="n1"), pod("p"))).run(20)
    task = world.engine.view.tasks[world.pods["p"].uid]
    world.add(node("n1", labels={"new": "label"})).run(20)
    assert task.attempts == 1 + by_label
    world.finish("there").run(20)
    assert task.attempts == 1 + by_label + by_pod


async def test_logs_below_the_severity_are_dropped_and_floods_are_cut(hosting, said):
    info, warning = (f"(call $log (i32.const {n}) (i32.const {n}) (i32.const 1))" for n in (0, 1))
    source = guest("iw", prefilter=info + 500 * warning + "(i32.const 0)")
    (await hosting(source, *NODES, pod("p"), logSeverity=1)).run()
    assert set(said) == {"w"}
    assert len(said) <= 20


@pytest.mark.parametrize("point", ["multiPoint", "filter"])
async def test_a_retry_sees_the_pod_and_the_nodes_as_they_now_are(hosting, point):
    def short(getter, length):
        return f"(i32.lt_u (call {getter} (i32.const 0) (i32.const 0)) (i32.const {length}))"

    wants_both_long = f"(i32.or {short('$pod', 1000)} {short('$node_list', 1000)})"
    source = guest(filter=f"(i32.mul (i32.const 3) {wants_both_long})")
    world = (await hosting(source, node("n1"), pod("p"), point=point)).run()
    long = {f"label-{n}": 50 * "x" for n in range(20)}
    assert not world.edit("p", metadata={"labels": long}).run(20).placed
    assert world.add(node("n1", labels=long)).run(20).placed == {"p": "n1"}


async def test_preemption_tells_the_guest_of_the_victims(hosting):
    source = guest(
        prefilter="(global.set $n (i32.const 2)) (i32.const 0)",
        filter="(global.get $n)",
        removepod="(global.set $n (i32.const 0)) (i32.const 0)",
        addpod="(global.set $n (i32.const 2)) (i32.const 0)",
    )
    world = await hosting(source, node("n1"), pod("low", on="n1"), pod("high", priority=9))
    assert world.run().evicted == ["low"]


def bindings_of(world):
    return {
        bind.pod.name: SimpleNamespace(pod=bind.pod, node=bind.node, profile=bind.profile)
        for action in world.of(actions.Prepare)
        for bind in action.binds
    }


async def test_an_instance_stays_with_its_pod_through_binding(hosting, said):
    remembered = "(i32.store8 (i32.const 4096) (global.get $n)) (call $say (i32.const 1))"
    source = guest(
        prefilter="(global.set $n (call $initial)) (i32.const 0)",
        permit=remembered + "(i64.const 0)",
        prebind=remembered + "(i32.const 0)",
        postbind=remembered,
    )
    world = await hosting(source, *NODES, pod("p"), pod("q", at=1))
    world.answering = False
    for each in bindings_of(world.run()).values():
        await binding.prepare([each])
        await binding.post_bind(each)
    assert "".join(said) == "pppqqq"


async def test_a_waiting_pod_times_out_or_is_rejected_by_the_guest(hosting):
    # `a` waits 1 ms, `b` a minute, and `c` rejects `b`.
    wait = "(then (return (i64.const {})))".format
    source = guest(
        "uid-b",
        permit=f"(if (i32.eq (call $initial) (i32.const 97)) {wait(4 << 32 | 1)})"
        f"(if (i32.eq (call $initial) (i32.const 98)) {wait(4 << 32 | 60_000)})"
        f"(call $reject_waiting (i32.const 0) (i32.const 5) {BUFFER}) (i64.const 0)",
    )
    world = await hosting(source, *NODES, pod("a"), pod("b"), pod("c"))
    world.answering = False
    pods = bindings_of(world.run())
    waiting = asyncio.ensure_future(binding.prepare([pods["b"]]))
    with pytest.raises(binding.Refused, match="timeout after waiting 1ms at plugin Guest"):
        await binding.prepare([pods["a"]])
    await binding.prepare([pods["c"]])
    with pytest.raises(binding.Refused, match="rejected by Guest while it waited"):
        await waiting


async def test_a_bind_that_only_says_success_does_not_swallow_pods(hosting):
    world = await hosting(guest(bind="(i32.const 0)"), *NODES, pod("p"))
    (bind,) = world.run().of(actions.Bind)
    assert not await binding.bind_by_plugin(bind)
