"""`moorage run` under real signals, alone and with a standby."""

import asyncio
import json
import signal

import pytest

from moorage.lifetime import Lifetime
from moorage.sandbox.control_plane import start_api_server, start_control_plane
from tests.live.tools import (
    BAD_CLOSERS,
    POD_LISTS,
    SHORT_LEASE,
    assert_sound,
    holder,
    metric,
    settings,
    wait_metric,
)
from tests.support.faults import BINDINGS, hold, lose_request, refuse
from tests.support.sandbox import Cluster, eventually, node, pod

WRITES = r"^(POST|PUT|PATCH|DELETE) "
LEADING = "leader_election_master_status"


async def start_leader(cluster, *flags, **options):
    leader = await cluster.run_moorage(*flags, **options)
    await wait_metric(leader, LEADING, 1)
    await leader.wait_ready()
    return leader


async def test_a_lagging_standby_catches_up_before_it_places(cluster, proxy):
    gate = {"schedulingGates": [{"name": "example.com/later"}]}
    await cluster.apply(node("n", cpu="1"), pod("known", "1", nodeSelector={"open": "yes"}))
    await cluster.apply(pod("gated", **gate))
    leader = await start_leader(cluster, "--leader-elect")
    await cluster.wait_unscheduled("default/known")
    standby = await cluster.run_moorage("--leader-elect", server=proxy.url)
    proxy.pause("pods")
    await cluster.apply(pod("unseen", "1"))
    await cluster.wait_bound("default/unseen")
    await cluster.apply(node("n", cpu="1", labels={"open": "yes"}))
    assert not proxy.seen(WRITES) and await metric(standby, LEADING) == 0

    assert await leader.stop() == 0

    await wait_metric(standby, "scheduler_schedule_attempts_total", 1, result="unschedulable")
    assert len(proxy.seen(POD_LISTS)) == 2 and not proxy.seen(BINDINGS)
    await assert_sound(cluster, standby)


async def test_a_frozen_leader_writes_nothing_when_it_wakes(cluster, proxy):
    count = 10
    await cluster.apply(node("n", cpu="100"))
    proxy.inject(BINDINGS, refuse(429, **{"Retry-After": "1"}))
    leader = await start_leader(cluster, *SHORT_LEASE, server=proxy.url)
    standby = await cluster.run_moorage(*SHORT_LEASE)
    await cluster.apply_many([pod(f"p-{i}") for i in range(count)])
    await eventually(lambda: len({call.line for call in proxy.seen(BINDINGS)}) == count)

    leader.process.send_signal(signal.SIGSTOP)
    await cluster.wait_bound(*(f"default/p-{i}" for i in range(count)))
    proxy.heal()
    proxy.calls.clear()
    leader.process.send_signal(signal.SIGCONT)

    assert await asyncio.wait_for(leader.process.wait(), 60) == 1
    assert "lost the Lease default/moorage" in leader.process.log()
    assert not proxy.seen(WRITES + ".*/(pods|events)")
    await assert_sound(cluster, standby)


async def test_a_leader_that_is_cut_off_exits_and_closes_its_plugins(cluster, proxy, journal):
    leader = await start_leader(cluster, *SHORT_LEASE, *journal.flags(), server=proxy.url)

    proxy.inject("/leases", lose_request)

    assert await asyncio.wait_for(leader.process.wait(), 60) == 1
    assert journal.lines("close") == ["close first"]


async def test_a_gang_killed_half_bound_is_completed(cluster, proxy):
    groups = [{"name": "workers", "minMember": 4, "minResource": {"cpu": "1"}}]
    annotations = {
        "yunikorn.apache.org/task-group-name": "workers",
        "yunikorn.apache.org/task-groups": json.dumps(groups),
    }
    members = [
        pod(f"member-{i}", "1", labels={"applicationId": "job"}, annotations=annotations)
        for i in range(4)
    ]
    await cluster.apply(node("n", cpu="4"), members)
    proxy.inject(r"POST .*/member-[23]/binding", hold(asyncio.Event()))
    first = await cluster.run_moorage("--leader-elect=false", server=proxy.url)
    await cluster.wait_bound("default/member-0", "default/member-1")
    await cluster.apply(pod("bystander", "1"))

    await first.stop(signal.SIGKILL)
    second = await cluster.run_moorage()

    await cluster.wait_bound("default/member-2", "default/member-3")
    await cluster.wait_unscheduled("default/bystander")
    assert len(await cluster.pods()) == 5
    await assert_sound(cluster, second)


async def test_sigterm_under_load_stops_in_order(cluster, proxy, journal):
    await cluster.apply(node("n"), pod("waits"), pod("hung"), pod("slow"))
    gate = asyncio.Event()
    proxy.inject("POST .*/hung/binding", hold(asyncio.Event()))
    proxy.inject("POST .*/slow/binding", hold(gate))
    moorage = await start_leader(
        cluster, "--leader-elect", *journal.flags(BAD_CLOSERS), server=proxy.url
    )
    await eventually(lambda: len(proxy.seen(BINDINGS)) == 2)
    await journal.wait("permit first waits")

    moorage.process.send_signal(signal.SIGTERM)
    await journal.wait("unreserve first waits")
    assert "stopping" in (await moorage.get("/readyz"))[1]
    gate.set()

    assert await moorage.stop(signal.SIGINT) == 0
    assert (
        journal.lines()[-3:]
        == journal.lines("close")
        == ["close Raises", "close Hangs", "close first"]
    )
    assert {"bound first slow", "unreserve first hung"} <= {*journal.lines()}
    assert await holder(cluster) == ""
    assert proxy.seen(WRITES)[-1].json["spec"]["holderIdentity"] == ""
    assert (await proxy.seen("POST .*/hung/binding")[0].forward()).status == 409
    assert await cluster.placements() == {"default/slow": "n"}
    assert len(await cluster.events("Scheduled")) == 1
    assert "Traceback" not in moorage.process.log()


@pytest.mark.parametrize("cold", [False, True], ids=["warm", "delayCacheUntilActive"])
async def test_a_standby_closes_its_plugins_and_leaves_the_lease(
    cluster, proxy, journal, tmp_path, cold
):
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
    spec = {"holderIdentity": "other", "leaseDurationSeconds": 3600}
    await cluster.apply(
        {**lease, "metadata": {"name": "moorage", "namespace": "default"}, "spec": spec}
    )
    await cluster.apply(node("n"), pod("p"))
    config = tmp_path / "config"
    config.write_text(
        json.dumps(settings(leaderElection={"leaderElect": True}, delayCacheUntilActive=cold))
    )
    standby = await cluster.run_moorage("--config", config, *journal.flags(), server=proxy.url)

    assert await standby.stop() == 0

    assert journal.lines() == ["built first", "close first"]
    assert await holder(cluster) == "other" and not proxy.seen(WRITES)
    assert bool(proxy.seen(POD_LISTS)) != cold


async def test_a_start_that_fails_half_way_closes_the_plugins(cluster, proxy, journal):
    taken = proxy.url.removeprefix("http://")

    moorage = await cluster.run_moorage(*journal.flags(), "--listen", taken, wait=False)

    assert await asyncio.wait_for(moorage.process.wait(), 60) == 1
    assert f"cannot listen on {taken}: Address already in use" in moorage.process.log()
    assert journal.lines() == ["built first", "close first"]


async def test_a_plugin_that_hangs_or_raises_fails_one_pod(cluster, journal):
    await cluster.apply(node("n"), pod("spins"), pod("raises"), pod("absurd", "1e30"), pod("fine"))

    moorage = await cluster.run_moorage(*SHORT_LEASE, *journal.flags(), wait=False)
    await journal.wait("filter first spins")
    await cluster.apply(pod("meanwhile"))

    hung = await cluster.wait_unscheduled("default/spins", 'Filter plugin "Witness"')
    raised = await cluster.wait_unscheduled("default/raises", "ValueError: a bug")
    assert hung.reason == raised.reason == "SchedulerError"
    await cluster.wait_unscheduled("default/absurd", "Insufficient cpu")
    await cluster.wait_bound("default/fine", "default/meanwhile")
    assert await metric(moorage, LEADING) == 1


async def test_a_hang_that_cannot_be_interrupted_gives_up_the_lease(cluster, journal):
    stubborn = """
import moorage.live.leadership

class Stubborn(moorage.PodPlugin):
    def filter(self, pod, nodes):
        import signal
        moorage.live.leadership.STUCK_SECONDS = 1.5
        signal.setitimer(signal.ITIMER_REAL, 0)
        time.sleep(600)
"""
    await cluster.apply(node("n"))
    stuck = await start_leader(cluster, *SHORT_LEASE, *journal.flags(stubborn))

    await cluster.apply(pod("p"))
    await cluster.run_moorage(*SHORT_LEASE)

    await cluster.wait_bound("default/p")
    assert "giving up the Lease" in stuck.process.log()


async def test_backoff_and_permit_ignore_a_jump_of_the_wall_clock(cluster, proxy, tmp_path):
    (tmp_path / "policy.py").write_text("""
import asyncio, time
import moorage

class SetsTheClockBack(moorage.PodPlugin):
    permit_timeout = 0.5

    async def permit(self, pod, node):
        now, now_ns = time.time, time.time_ns
        time.time, time.time_ns = lambda: now() - 3600, lambda: now_ns() - 3600 * 10**9
        if pod.name == "waits":
            await asyncio.Event().wait()
""")
    await cluster.apply(node("n"), pod("retried"), pod("waits"))
    proxy.inject(BINDINGS, refuse(403), times=1)

    await cluster.run_moorage("--plugin", tmp_path / "policy.py", server=proxy.url)

    await cluster.wait_bound("default/retried")
    await cluster.wait_unscheduled("default/waits", "rejected due to timeout")


async def test_a_thread_that_a_plugin_leaves_running_does_not_hold_up_the_exit(cluster, journal):
    careless = """
class Careless(moorage.PodPlugin):
    def start(self):
        import threading
        threading.Thread(target=time.sleep, args=[600], name="poller").start()
"""
    moorage = await cluster.run_moorage(*journal.flags(careless))

    assert await moorage.stop() == 0
    assert "poller" in moorage.process.log()


async def test_scheduling_goes_on_after_the_api_server_is_killed_and_started_again():
    async with Lifetime() as lifetime:
        plane = await start_control_plane(lifetime, use_path=False)
        cluster = Cluster(plane, lifetime, await plane.connect(lifetime))
        await cluster.apply(node("n", cpu="2"), pod("first", "1"), pod("second", "1"))
        moorage = await cluster.run_moorage()
        await cluster.wait_bound("default/first", "default/second")

        await plane.servers.pop().kill()
        await wait_metric(moorage, "moorage_watch_up", 0, resource="pods")
        await start_api_server(plane, lifetime)

        await cluster.delete_pod("default/first")
        await cluster.apply(pod("third", "1"), pod("one-too-many", "1"))
        await cluster.wait_bound("default/third")
        await cluster.wait_unscheduled("default/one-too-many", "Insufficient cpu")
        await assert_sound(cluster, moorage)
