import asyncio
import os
import signal
import time

import pytest

from moorage import lifetime as lifetimes
from moorage.lifetime import Interrupted, Lifetime


def raises():
    raise OSError("disk on fire")


async def blocks():
    time.sleep(60)  # noqa: ASYNC251


async def ignores_cancellation():
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        await asyncio.sleep(0.4)


@pytest.mark.parametrize(
    "bad",
    [
        raises,
        exit,
        lambda: time.sleep(60),
        blocks,
        ignores_cancellation,
        lambda: asyncio.Event().wait(),
    ],
)
async def test_one_bad_close_skips_no_other(bad):
    closed, lifetime = [], Lifetime()
    lifetime.defer("first", lambda: closed.append("first"))
    lifetime.defer("bad", bad, timeout=0.05)
    lifetime.defer("last", lambda: closed.append("last"))
    (problem,) = await lifetime.stop()
    assert problem.startswith("bad failed to close: ")
    assert closed == ["last", "first"]


async def test_stopping_twice_and_concurrently_closes_once_and_leaves_no_task():
    before, closed, lifetime = asyncio.all_tasks(), [], Lifetime()
    lifetime.defer("thing", lambda: closed.append(1))
    lifetime.spawn("loop", asyncio.Event().wait())
    lifetime.spawn("a task that stops its own lifetime", lifetime.stop())
    await asyncio.gather(lifetime.stop(), lifetime.stop())
    await lifetime.stop()
    assert (closed, asyncio.all_tasks()) == ([1], before)
    with pytest.raises(RuntimeError, match="after the stop"):
        lifetime.defer("late", print)


async def test_past_the_deadline_every_close_still_gets_its_turn():
    closed, lifetime = [], Lifetime(deadline=0.01)
    lifetime.defer("first", lambda: closed.append(1))
    lifetime.defer("hangs", asyncio.Event().wait, timeout=60)
    assert len(await lifetime.stop()) == len(closed) == 1


async def test_a_child_stops_early_or_with_its_parent_but_once():
    closed, parent = [], Lifetime()
    children = [parent.child(name) for name in "ab"]
    for name, child in zip("ab", children, strict=True):
        child.defer(name, lambda name=name: closed.append(name))
    await children[0].stop()
    await parent.stop()
    assert closed == ["a", "b"]


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_program_and_a_second_changes_nothing(signum):
    closed = []

    async def close():
        os.kill(os.getpid(), signum)
        await asyncio.sleep(0)
        closed.append(1)

    async def main(lifetime):
        lifetime.defer("thing", close)
        os.kill(os.getpid(), signum)
        await asyncio.Event().wait()

    with pytest.raises(Interrupted):
        lifetimes.run(main)
    assert closed == [1]


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_computation_that_never_awaits(signum, monkeypatch):
    monkeypatch.setattr(lifetimes, "_DEAF_SECONDS", 0.05)
    events = []

    async def main(lifetime):
        lifetime.defer("thing", lambda: events.append("closed"))
        os.kill(os.getpid(), signum)
        events.append(sum(each for each in range(10**9)))

    with pytest.raises(Interrupted, match=signum.name):
        lifetimes.run(main)
    assert events == ["closed"]


def test_a_failing_task_ends_the_program_with_its_error():
    closed = []

    async def fail():
        raises()

    async def start(lifetime):
        lifetime.defer("thing", lambda: closed.append(1))
        lifetime.child("part").spawn("loop", fail())

    with pytest.raises(OSError, match="disk on fire"):
        lifetimes.serve(start)
    assert closed == [1]
