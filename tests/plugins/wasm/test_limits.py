"""A guest that misbehaves fails one pod, and a closed guest leaves nothing behind."""

import gc
import sys
import threading
from pathlib import Path

import pytest

from moorage.lifetime import Lifetime
from moorage.objects.errors import MoorageError
from tests.plugins.wasm.guests import for_bad_pods, guest, profile, started
from tests.support.builders import node, pod

GROW = "(loop (br_if 0 (i32.ne (memory.grow (i32.const 16)) (i32.const -1)))) unreachable"
PRINT = (
    "(i32.store (i32.const 104) (i32.const 4))"
    "(drop (call $write (i32.const 2) (i32.const 100) (i32.const 1) (i32.const 200)))"
)
TOUCH_8_MIB = (
    "(drop (memory.grow (i32.const 128)))"
    "(memory.fill (i32.const 65536) (i32.const 1) (i32.const 8388608))"
)
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("unreachable", "`unreachable` instruction executed"),
        (PRINT + "unreachable", "oops: wasm trap"),
        ("(loop (br 0))", "ran for longer than its timeout of 1 s"),
        ("(loop (drop (call $initial)) (br 0))", "ran for longer than its timeout of 1 s"),
        (GROW, "near its memory limit of 8 MiB"),
        ("(call $exit (i32.const 3))", "exited with 3"),
        ("(call $reason (i32.const 65535) (i32.const 2))", "outside its memory"),
        ("(call $reason (i32.const 0) (i32.const -1))", "over the limit"),
        ("(drop (call $pod (i32.const -8) (i32.const 4096)))", "outside its memory"),
    ],
    ids=["trap", "output", "loop", "calls", "grow", "exit", "read", "length", "write"],
)
async def test_a_guest_that_misbehaves_fails_that_pod_alone(hosting, body, problem):
    source = guest("oops", filter=for_bad_pods(body))
    pods = pod("a", at=0), pod("bad", at=1), pod("c", at=2)
    seconds = 1 if "timeout" in problem else 30
    world = await hosting(source, node("n1"), *pods, timeoutSeconds=seconds, memoryLimitMiB=8)
    assert world.run().placed == {"a": "n1", "c": "n1"}
    assert world.why("bad").startswith('running Filter plugin "Guest": wasm: filter error: ')
    assert problem in world.why("bad")


async def test_endless_recursion_is_a_trap(hosting):
    source = '(module (memory (export "memory") 1) (func (export "filter") (result i32) (call 0)))'
    assert "stack exhausted" in (await hosting(source, node("n1"), pod("p"))).run().why("p")


async def test_an_instance_that_trapped_is_not_used_again(hosting):
    spoil = for_bad_pods("(global.set $n (i32.const 3)) unreachable")
    source = guest(prefilter=spoil, filter="(global.get $n)")
    world = await hosting(source, node("n1"), pod("bad"), pod("good", at=1))
    assert world.run().placed == {"good": "n1"}


async def test_a_guest_finds_no_folder_file_or_socket(hosting):
    bad_descriptor = "(i32.ne (i32.const 8) (call {}))".format
    calls = (
        "$prestat (i32.const 3) (i32.const 0)",
        "$write (i32.const 3) (i32.const 0) (i32.const 0) (i32.const 0)",
        "$accept (i32.const 3) (i32.const 0) (i32.const 0)",
    )
    source = guest(filter=" ".join(map(bad_descriptor, calls)) + " i32.or i32.or")
    assert (await hosting(source, node("n1"), pod("p"))).run().placed


@pytest.mark.parametrize("body", ["unreachable", "(loop (br 0))"])
async def test_a_guest_that_cannot_start_stops_the_start(hosting, body):
    with pytest.raises(MoorageError, match=r"plugin Guest failed to start: .*wasm: _start error"):
        await hosting(guest(_start=body, filter="(i32.const 0)"), timeoutSeconds=0.05)


async def test_a_start_that_exits_with_zero_has_started(hosting):
    source = guest(_start="(call $exit (i32.const 0))", filter="(i32.const 0)")
    assert (await hosting(source, node("n1"), pod("p"))).run().placed


def footprint():
    """Mapped and resident MiB, and threads."""
    mapped, resident = Path("/proc/self/statm").read_text().split()[:2]
    return int(mapped) // 256, int(resident) // 256, threading.active_count()


@linux
async def test_pods_that_never_finish_binding_hold_few_instances(hosting):
    source = guest(_start=TOUCH_8_MIB, permit="(i64.const 0)")
    world = await hosting(source, node("n1", cpu=100), *(pod(f"p{n}") for n in range(100)))
    world.answering = False
    before = footprint()[1]
    world.run()
    assert 8 <= footprint()[1] - before < 20 * 8


@linux
async def test_closing_frees_everything_and_100_reloads_leave_memory_flat(url_of):
    async def reload(number):
        # Each guest differs, as after an edit, so each is compiled.
        source = guest(str(number), _start=TOUCH_8_MIB, filter=for_bad_pods("unreachable"))
        settings = profile(url_of(source), timeoutSeconds=30)
        async with Lifetime() as lifetime:
            world = await started(lifetime, settings, node("n1"), pod("bad"), pod("good", at=1))
            assert world.run().placed == {"good": "n1"}
            return world, footprint()

    for number in range(10):
        await reload(-number)
    gc.collect()
    before = footprint()
    kept, during = await reload(0)  # kept, so that only `close` can have freed anything
    closed = footprint()
    assert during[0] - closed[0] > 4096 and during[1] - closed[1] >= 7
    for number in range(1, 100):
        await reload(number)
    gc.collect()
    after = footprint()
    # One instance left behind would keep 4 GiB mapped.
    assert after[0] - before[0] < 1024 and after[1] - before[1] < 8 and after[2] <= before[2]
    kept.engine.profiles.default.steps["Guest"].plugin.close()
