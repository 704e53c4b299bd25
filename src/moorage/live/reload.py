"""Hot reload. Each edit is checked and built beside the running configuration, in order of arrival,
and handed to the engine as one event. Nothing waits for it, and a bad edit changes nothing.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from moorage.framework.profile import Profiles
from moorage.framework.settings import read_settings
from moorage.kube.client import Client
from moorage.kube.files import follow, in_thread
from moorage.kube.informer import Informer
from moorage.lifetime import Lifetime
from moorage.live.driver import Driver
from moorage.live.metrics import Metrics
from moorage.live.options import Options
from moorage.live.plugin_sets import PluginSets
from moorage.live.watches import Watches, kinds_needed
from moorage.objects.errors import InputError, MoorageError
from moorage.objects.kinds import ConfigMap
from moorage.objects.meta import Object, ObjectMeta
from moorage.objects.pod import Pod
from moorage.queues import (
    CONFIG_MAP_NAMES,
    QueueConfig,
    merge_config_maps,
    read_queues,
    with_queues,
)

T = TypeVar("T")
log = logging.getLogger(__name__)

BUILD_SECONDS = 60.0
_CATCH_UP_SECONDS = 5.0
_LOG_LEVELS = {
    spelling: level
    for level, spellings in (
        (logging.DEBUG, "debug -1"),
        (logging.INFO, "info 0"),
        (logging.WARNING, "warn 1"),
        (logging.ERROR, "error 2 dpanic 3 panic 4 fatal 5"),
    )
    for spelling in spellings.split()
}
_Maps = tuple[ConfigMap | None, ConfigMap | None]


@dataclass(frozen=True)
class _QueueSources:
    """The last good reading of each."""

    maps: QueueConfig | None = None
    file: QueueConfig | None = None

    @property
    def config(self) -> QueueConfig | None:
        if self.maps is not None and self.file is not None:
            return with_queues(self.maps, self.file)
        return self.file or self.maps


@dataclass(frozen=True)
class _Edit:
    source: str
    """`config`, `queues` or `configmap`."""
    about: Object
    apply: Callable[[], Awaitable[None]]


class Reloader:
    def __init__(
        self,
        options: Options,
        driver: Driver,
        watches: Watches,
        plugin_sets: PluginSets,
        metrics: Metrics,
        namespace: str,
    ) -> None:
        self.config_maps: list[Informer[ConfigMap]] = []
        self._options = options
        self._driver = driver
        self._watches = watches
        self._plugin_sets = plugin_sets
        self._metrics = metrics
        self._namespace = namespace
        self._sources = _QueueSources()
        self._usual_log_level = logging.getLogger("moorage").level
        self._maps_seen: _Maps | None = None
        self._edits: asyncio.Queue[_Edit] = asyncio.Queue()
        # A file is no object, so its Events are about our own pod.
        name = os.getenv("POD_NAME") or socket.gethostname().lower()
        self._own_pod = Pod(ObjectMeta(name=name, namespace=namespace))

    @property
    def queues(self) -> QueueConfig | None:
        return self._sources.config

    async def load_queues(self, lifetime: Lifetime, client: Client, file: bytes | None) -> None:
        """Give the engine its first queues. Here a bad configuration raises InputError."""
        from_file = read_queues(file, str(self._options.queues)) if file is not None else None
        for name in CONFIG_MAP_NAMES if self._options.config_maps else ():
            informer = Informer(
                client,
                ConfigMap,
                self._map_changed,
                self._map_changed,
                namespace=self._namespace,
                fields=f"metadata.name={name}",
            )
            self.config_maps.append(informer.start(lifetime))
        for informer in self.config_maps:
            await informer.synced.wait()
        self._maps_seen = self._maps()
        await self._configure(None, _QueueSources(self._merge(self._maps_seen), from_file))

    def start(self, lifetime: Lifetime, config: bytes | None, queues: bytes | None) -> None:
        """`config` and `queues` are what the files held when they were read."""
        lifetime.spawn("reloads", self._apply_edits())
        for source, path, content, apply in (
            ("config", self._options.config, config, self._reload_settings),
            ("queues", self._options.queues, queues, self._reload_queues),
        ):
            if path is not None and content is not None and path.is_file():
                changed = partial(self._file_changed, source, partial(apply, path))
                lifetime.spawn(f"watch of {path}", follow(path, content, changed))

    async def catch_up(self) -> None:
        """Apply the ConfigMaps as they are now, unless an earlier reload is stuck."""
        for informer in self.config_maps:
            informer.relist()
        for informer in self.config_maps:
            await informer.synced.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._edits.join(), _CATCH_UP_SECONDS)

    def _maps(self) -> _Maps:
        found = {each.name: each for one in self.config_maps for each in one.objects.values()}
        return found.get(CONFIG_MAP_NAMES[0]), found.get(CONFIG_MAP_NAMES[1])

    def _map_changed(self, config_map: ConfigMap) -> None:
        def content(maps: _Maps) -> list[object]:
            return [each and (each.data, each.binary_data) for each in maps]

        if self._maps_seen is not None and content(maps := self._maps()) != content(
            self._maps_seen
        ):
            self._maps_seen = maps
            self._edits.put_nowait(_Edit("configmap", config_map, partial(self._reload_maps, maps)))

    def _file_changed(
        self, source: str, reload: Callable[[bytes], Awaitable[None]], content: bytes | InputError
    ) -> None:
        async def apply() -> None:
            if isinstance(content, InputError):
                raise content
            await reload(content)

        self._edits.put_nowait(_Edit(source, self._own_pod, apply))

    async def _apply_edits(self) -> None:
        while True:
            edit = await self._edits.get()
            try:
                await edit.apply()
            except MoorageError as error:
                self._report(edit, "; ".join(str(error).splitlines()))
            else:
                self._report(edit, "")
            self._edits.task_done()

    def _report(self, edit: _Edit, problem: str) -> None:
        self._metrics.reloaded(edit.source, ok=not problem, problem=problem)
        what = f"ConfigMap {edit.about.key}" if edit.source == "configmap" else f"--{edit.source}"
        if problem:
            note = f"The edit of {what} was refused, and nothing changed: {problem}"
            level, type_, reason = logging.ERROR, "Warning", "ConfigurationRefused"
        else:
            note, level = f"Reloaded {what}", logging.INFO
            type_, reason = "Normal", "ConfigurationReloaded"
        log.log(level, "%s", note)
        self._driver.faults.tell(edit.about, type_, reason, "Reloading", note)

    def _merge(self, maps: _Maps) -> QueueConfig | None:
        previous = self._sources.maps
        frozen = previous is not None and not previous.service.hot_refresh
        if frozen:
            raise InputError("service.enableConfigHotRefresh is false, so it needs a restart")
        if maps == (None, None) and "yunikorn" not in self._plugin_sets.current.by_name:
            return None
        return merge_config_maps(*maps, previous)

    async def _reload_maps(self, maps: _Maps) -> None:
        merged = await _parse(self._merge, maps)
        await self._configure(None, replace(self._sources, maps=merged))

    async def _reload_queues(self, path: Path, content: bytes) -> None:
        queues = await _parse(read_queues, content, str(path))
        await self._configure(None, replace(self._sources, file=queues))

    async def _reload_settings(self, path: Path, content: bytes) -> None:
        settings = self._options.override(await _parse(read_settings, content, str(path)))
        old = self._plugin_sets.current.settings
        if (settings.leader_election, settings.client_connection) != (
            old.leader_election,
            old.client_connection,
        ):
            log.warning("%s: leaderElection and clientConnection take effect after a restart", path)
        async with self._plugin_sets.replacement(settings, BUILD_SECONDS) as profiles:
            await self._configure(profiles, self._sources)

    async def _configure(self, profiles: Profiles | None, sources: _QueueSources) -> None:
        engine, queues = self._driver.engine, sources.config
        profiles = profiles or self._plugin_sets.current
        if self._watches.informers:  # the engine must never decide without a list that it needs
            try:
                async with asyncio.timeout(BUILD_SECONDS):
                    await self._watches.add(kinds_needed(engine.kinds, profiles, queues))
            except TimeoutError:
                raise MoorageError("the objects that it needs could not be listed") from None
        await self._driver.ask(partial(engine.configure, profiles, queues))
        known = self.queues.warnings if self.queues is not None else ()
        self._sources = sources
        level = queues.extra.get("log.level", "").strip().lower() if queues is not None else ""
        logging.getLogger("moorage").setLevel(_LOG_LEVELS.get(level, self._usual_log_level))
        for warning in queues.warnings if queues is not None else ():
            if warning not in known:
                log.warning("%s", warning)


async def _parse(reader: Callable[..., T], *args: object) -> T:
    try:
        return await in_thread(partial(reader, *args))
    except MoorageError:
        raise
    except Exception as error:  # not even a bug in a reader may let an edit stop the cluster
        log.exception("reading an edit failed")
        raise MoorageError(f"it could not be read: {error!r}") from error
