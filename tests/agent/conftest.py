from dataclasses import fields
from itertools import count

import aiohttp
import pytest

from moorage.agent.flags import DynamicFlags, Flags, GeneralFlags, NativeFlags
from moorage.agent.program import Agent
from moorage.lifetime import Lifetime
from tests.agent.joining import DEPLOY
from tests.agent.runtime import Runtime
from tests.support.machines import sysfs
from tests.support.sandbox import eventually, node


class Machine:
    """A stand-in runtime, and an agent beside it that can be stopped and started."""

    def __init__(self, lifetime, runtime):
        self.runtime = runtime
        self.now = 1000.0
        self._lifetime = lifetime

    async def start(self, policy="native", **flags):
        values = {"cpu_resource_plugin_policy": policy, "reconcile_period": "50ms"}
        values |= {"reserved": 2} if policy == "native" else {}
        values |= self.runtime.flags | flags
        groups = [
            group(
                **{
                    each.name: values.pop(each.name)
                    for each in fields(group)
                    if each.name in values
                }
            )
            for group in (GeneralFlags, NativeFlags, DynamicFlags)
        ]
        assert not values
        before = self.runtime.synchronizations
        self._running = self._lifetime.child("agent")
        self.agent = Agent(self._running, Flags(*groups), lambda: self.now)
        await self.agent.start()
        if not flags.get("qrm_socket_dirs"):
            await eventually(lambda: self.runtime.synchronizations > before)
        return self

    async def stop(self):
        assert await self._running.stop() == []
        await eventually(lambda: self.runtime.writer is None)

    async def page(self, path):
        async with aiohttp.request("GET", f"http://{self.agent.address}{path}") as answer:
            return answer.status, await answer.text()

    async def expect(self, cpus):
        def as_expected():
            assert self.runtime.cpus() == cpus
            return True

        await eventually(as_expected, timeout=20)


@pytest.fixture
async def make_machine(tmp_path, monkeypatch):
    monkeypatch.delenv("NODE_NAME", raising=False)
    numbers = count()

    async def make(files=None, **fields):
        runtime = Runtime(tmp_path / f"machine-{next(numbers)}", files or sysfs(), **fields)
        return Machine(lifetime, await runtime.start(lifetime))

    async with Lifetime() as lifetime:
        yield make
        lifetime.request_stop()
        await lifetime.wait()  # raises what any of the agent's tasks died of


@pytest.fixture
async def machine(make_machine):
    """NUMA node 0 has CPUs 0-3,8-11 and node 1 has 4-7,12-15. The native policy reserves 0,8."""
    return await make_machine()


@pytest.fixture
async def join(cluster, make_machine):
    """Start an agent for a new node, with only the rights that deploy/ gives it."""
    await cluster.apply(
        (DEPLOY / "namespace.yaml").read_text(), (DEPLOY / "agent/rbac.yaml").read_text()
    )
    kubeconfig = cluster.write_kubeconfig(token=await cluster.token("moorage", "moorage-agent"))

    async def start(name, policy="native", files=None, cpus="14", **flags):
        await cluster.apply(node(name, cpus, "1Ti"))
        fields = {key: flags.pop(key) for key in ("cgroup_version", "kubepods") if key in flags}
        machine = await make_machine(files, **fields)
        return await machine.start(policy, node_name=name, kubeconfig=kubeconfig, **flags)

    return start


@pytest.fixture
def loops(monkeypatch):
    """The agent's periodic work, by name. It runs only when the test calls it."""
    works = {}
    monkeypatch.setattr(Agent, "_every", lambda agent, _, name, work: works.update({name: work}))
    return works
