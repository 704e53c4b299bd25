"""The hooks that may wait. Drivers run these, beside the engine."""

import asyncio
import inspect
import logging
from collections.abc import Sequence
from typing import Any, Protocol

from moorage.framework.plugin import describe
from moorage.framework.profile import Profile
from moorage.framework.step import PluginError, Step
from moorage.lifetime import finish, interruptible
from moorage.objects.duration import format_duration
from moorage.objects.pod import Pod

log = logging.getLogger("moorage")

DEFAULT_BINDER = "DefaultBinder"
_MAX_WAIT_SECONDS = 900.0


class Binding(Protocol):
    @property
    def pod(self) -> Pod: ...
    @property
    def node(self) -> str: ...
    @property
    def profile(self) -> Profile: ...


class Refused(PluginError):
    """A Permit plugin said no, or did not say yes in time. The pod is unschedulable."""

    def __init__(self, plugin: str, reason: str) -> None:
        Exception.__init__(self, f"0/1 nodes are available: 1 {reason}.")
        self.plugin = plugin


async def prepare(bindings: Sequence[Binding], *, pre_bind: bool = True) -> None:
    """Run Permit for all of the pods, then PreBind. Raises the first PluginError."""
    await _together([_permit(step, each) for each in bindings for step in each.profile.permit])
    if pre_bind:
        await _together([_pre_bind(each) for each in bindings])


async def bind_by_plugin(binding: Binding) -> bool:
    """Offer the pod to the binders. False means that it is the caller's to post."""
    for step in binding.profile.bind:
        if step.name == DEFAULT_BINDER:
            return False
        if step.applies(binding.pod) and await _call(step, "bind", binding):
            return True
    raise PluginError(binding.profile.bind[-1].name, "bind", "no plugin bound the pod")


async def post_bind(binding: Binding) -> None:
    for step in binding.profile.post_bind:
        try:
            if step.applies(binding.pod):
                await _call(step, "post_bind", binding)
        except PluginError as error:
            log.warning("%s: %s", binding.pod.key, error)


async def _together(calls: list[Any]) -> None:
    tasks = [asyncio.ensure_future(each) for each in calls]
    try:
        await asyncio.gather(*tasks)
    finally:
        # Wait them out, so that no hook is still running when its plugin closes.
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _permit(step: Step, binding: Binding) -> None:
    if not step.applies(binding.pod):
        return
    seconds = min(step.plugin.permit_timeout, _MAX_WAIT_SECONDS)
    try:
        reason = await _call(step, "permit", binding, seconds)
    except PluginError as error:
        if not isinstance(error.__cause__, TimeoutError):
            raise
        waited = format_duration(seconds)
        reason = f"rejected due to timeout after waiting {waited} at plugin {step.name}"
    if isinstance(reason, str):
        raise Refused(step.name, reason)
    if reason is not None:
        raise PluginError(step.name, "permit", f"returned {reason!r}; return a reason or None")


async def _pre_bind(binding: Binding) -> None:
    for step in binding.profile.pre_bind:
        if step.applies(binding.pod):
            await _call(step, "pre_bind", binding)


async def _call(step: Step, hook: str, binding: Binding, seconds: float = _MAX_WAIT_SECONDS) -> Any:
    try:
        function = getattr(step.plugin, hook)
        result = interruptible(function, binding.pod, binding.node, timeout=step.timeout)
        if inspect.isawaitable(result):
            return await finish(result, timeout=seconds, block_timeout=step.timeout)
    except (Exception, SystemExit) as error:
        raise PluginError(
            step.name, hook, str(error) if step.trusted else describe(error)
        ) from error
    return result
