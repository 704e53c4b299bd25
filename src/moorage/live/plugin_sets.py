"""The plugins in force, those being built for a reload, and those waiting to be closed."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from moorage.framework import plugin as plugins
from moorage.framework.pod_plugin import PodPlugin
from moorage.framework.profile import Profiles, build_profiles, create_profiles
from moorage.framework.registry import Registry
from moorage.framework.settings import Settings
from moorage.framework.step import HOOK_TIMEOUT_SECONDS
from moorage.kube.client import JSON, Client
from moorage.kube.decoding import parse
from moorage.lifetime import Lifetime, finish, in_thread
from moorage.live.options import Options
from moorage.objects.errors import MoorageError

_RETIREMENT_POLL_SECONDS = 0.1


class PluginApi:
    """The API server as plugins see it. Their writes, too, stop when the Lease is lost."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def request(
        self, method: str, path: str, body: Any = None, *, content_type: str = JSON
    ) -> Any:
        if not (
            path.startswith("/") and path.isprintable() and " " not in path and method.isalpha()
        ):
            raise ValueError(f"{method} {path!r} is not a request for a quoted path")
        answer = await self._client.request(method, path, body, content_type=content_type)
        return parse(answer, object) if answer else None


class PluginSets:
    """Each set has its own child of `lifetime`, so each plugin is closed once, whatever happens."""

    current: Profiles

    def __init__(
        self, lifetime: Lifetime, options: Options, registry: Registry, client: Client
    ) -> None:
        self.in_use: Callable[[Profiles], bool] = lambda profiles: False
        """Whether a hook of a replaced set may still be called."""
        self._lifetime = lifetime
        self._options = options
        self._registry = registry
        self._api = PluginApi(client)
        self._current_lifetime = lifetime.child("plugins")

    async def start(self, settings: Settings) -> None:
        names = self._options.names(settings)
        self.current = await build_profiles(
            self._current_lifetime, settings, self._registry, names, api=self._api
        )

    @asynccontextmanager
    async def replacement(self, settings: Settings, timeout: float) -> AsyncIterator[Profiles]:
        """A new set, which becomes the current one unless the block raises."""
        lifetime = self._lifetime.child("plugins")
        try:
            try:
                async with asyncio.timeout(timeout):
                    profiles = await self._build(lifetime, settings)
            except TimeoutError:
                raise MoorageError(f"its plugins were not ready within {timeout:g} s") from None
            yield profiles
        except MoorageError:
            await lifetime.stop()
            raise
        self._lifetime.spawn("old plugins", self._retire(self.current, self._current_lifetime))
        self.current, self._current_lifetime = profiles, lifetime

    async def _build(self, lifetime: Lifetime, settings: Settings) -> Profiles:
        """Unlike at start-up, pods are being scheduled, so no plugin may hold up the loop."""
        loop = asyncio.get_running_loop()

        def adopt(profile: str, plugin: PodPlugin) -> None:
            # A constructor that was given up on may return after all.
            owner = self._lifetime if lifetime.stopping else lifetime
            if not self._lifetime.stopping:
                plugins.close_with(owner, plugin, f"plugin {plugin.name} of profile {profile}")

        def constructed(profile: str, plugin: PodPlugin) -> None:
            loop.call_soon_threadsafe(adopt, profile, plugin)

        names = self._options.names(settings)
        profiles = await in_thread(
            lambda: create_profiles(
                settings, self._registry, names, api=self._api, constructed=constructed
            )
        )
        for step in profiles.steps:
            try:
                await finish(
                    step.start(),
                    timeout=2 * plugins.START_TIMEOUT_SECONDS,
                    block_timeout=HOOK_TIMEOUT_SECONDS,
                )
            except TimeoutError as error:
                raise MoorageError(f"plugin {step.name}: start {error}; make it async") from None
        return profiles

    async def _retire(self, profiles: Profiles, lifetime: Lifetime) -> None:
        while self.in_use(profiles):  # noqa: ASYNC110 (too rare to tax every bind with a signal)
            await asyncio.sleep(_RETIREMENT_POLL_SECONDS)
        await lifetime.stop()
