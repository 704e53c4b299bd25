"""Trying a placement plugin on the real engine."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from moorage.engine import actions
from moorage.engine.engine import Engine
from moorage.framework.pod_plugin import PodPlugin
from moorage.framework.profile import build_profiles
from moorage.framework.registry import Registry
from moorage.framework.settings import PluginConfig, ProfileSettings, Settings
from moorage.framework.step import PluginError
from moorage.lifetime import Lifetime
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.offline.driver import Driver
from moorage.plugins import BUILT_IN
from moorage.plugins.dynamic_resources.allocatable import DevicesAsAllocatable

T = TypeVar("T")
Args = Mapping[str, Any] | None


def judge(
    plugin: type[PodPlugin], pod: Pod, objects: Iterable[Object], *, args: Args = None
) -> dict[str, int | str]:
    """For each node, the plugin's score for `pod`, unweighted, or why the node is ruled out.

    The built-in filters run too. `objects` are the nodes, running pods and anything else.
    """

    async def main(lifetime: Lifetime) -> dict[str, int | str]:
        engine = await settled(lifetime, plugin, objects, args)
        engine.profiles.default.steps[plugin.name].weight = 1
        names, judged = engine.view.nodes.names, engine.view.judge(pod, raising=True)
        verdicts: dict[str, int | str] = {
            name: int(scores.get(plugin.name, 0)) for name, scores in judged.scores.items()
        }
        for rejection in judged.diagnosis.rejections if judged.diagnosis else ():
            for name in map(names.__getitem__, rejection.rows):
                earlier = verdicts.get(name)
                verdicts[name] = f"{earlier}, {rejection.reason}" if earlier else rejection.reason
        return {name: verdicts[name] for name in names}

    return run(main)


def place(
    plugin: type[PodPlugin], objects: Iterable[Object], *, args: Args = None, seed: int = 0
) -> dict[str, str | None]:
    """Schedule the pending pods among `objects`, in order, with the default plugins and this one.

    Returns the node of every pod, by name: None if it is left pending, or was evicted.
    """
    objects = list(objects)
    pods = [each for each in objects if isinstance(each, Pod)]
    nodes = {each.name: each.spec.node_name or None for each in pods}
    if len(nodes) < len(pods):
        raise ValueError("give each pod a name of its own")

    def observe(action: actions.Action) -> None:
        if isinstance(action, actions.Bind | actions.Evict):
            nodes[action.pod.name] = action.node if isinstance(action, actions.Bind) else None
        raise_errors(action)

    async def main(lifetime: Lifetime) -> None:
        driver = Driver(await load(lifetime, plugin, objects, args, seed), observe)
        await driver.run()
        await driver.run()  # an error in `pod_added` is reported a step later

    run(main)
    return nodes


async def load(
    lifetime: Lifetime,
    plugin: type[PodPlugin],
    objects: Iterable[Object],
    args: Args,
    seed: int = 0,
) -> Engine:
    """An engine with the plugin started, which holds the objects and has decided nothing."""
    if not (isinstance(plugin, type) and issubclass(plugin, PodPlugin)):
        raise TypeError(f"pass a subclass of moorage.PodPlugin, not {plugin!r}")
    profile = ProfileSettings(plugin_config=(PluginConfig(plugin.name, dict(args or {})),))
    registry = Registry(BUILT_IN, classes=[plugin])
    profiles = await build_profiles(lifetime, Settings(profiles=(profile,)), registry)
    engine = Engine(profiles, seed=seed, take_all=True, planning=True)
    apply = DevicesAsAllocatable(engine.apply, engine.delete).apply
    for each in sorted(objects, key=_order):
        apply(each)
    return engine


async def settled(
    lifetime: Lifetime, plugin: type[PodPlugin], objects: Iterable[Object], args: Args
) -> Engine:
    """Like `load`, but without the pending pods, and with any error so far raised."""
    present = [each for each in objects if not isinstance(each, Pod) or each.spec.node_name]
    engine = await load(lifetime, plugin, present, args)
    for action in engine.step():
        raise_errors(action)
    return engine


def raise_errors(action: actions.Action) -> None:
    """What a scheduler would report and survive should fail a test."""
    if isinstance(action, actions.SetCondition) and action.reason == "SchedulerError":
        raise AssertionError(action.message)
    if isinstance(action, actions.Record) and action.reason == "PluginFailed":
        raise AssertionError(action.note)


def _order(obj: Object) -> int:
    if isinstance(obj, Pod):
        return 2 if obj.spec.node_name else 3
    return isinstance(obj, Node)


def run(main: Callable[[Lifetime], Awaitable[T]]) -> T:
    """From a plain test or an async one. An error in a hook becomes a failed assertion."""

    async def within_lifetime() -> T:
        async with Lifetime() as lifetime:
            try:
                return await main(lifetime)
            except PluginError as error:
                raise AssertionError(str(error)) from error.__cause__

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, within_lifetime()).result()
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(within_lifetime())
