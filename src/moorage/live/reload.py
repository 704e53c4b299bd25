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

from moorage.file_watch import follow
from moorage.framework.profile import Profiles
from moorage.framework.settings import read_settings
from moorage.kube.client import Client
from moorage.kube.queue_maps import COPY_NAME, NO_MAPS, Maps, QueueMaps, same_content
from moorage.lifetime import Lifetime, in_thread
from moorage.live.driver import Driver
from moorage.live.options import Options
from moorage.live.plugin_sets import PluginSets
from moorage.live.queue_objects import QueueObjects
from moorage.live.watches import Watches, kinds_needed
from moorage.objects.errors import InputError, MoorageError
from moorage.objects.kinds import ConfigMap
from moorage.objects.meta import Object, ObjectMeta
from moorage.objects.pod import Pod
from moorage.queues import QueueConfig, merge_config_maps, with_queues
from moorage.queues.configmaps import check_document_kept
from moorage.queues.files import read_queue_file
from moorage.queues.sources import DOCUMENT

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


@dataclass(frozen=True)
class _QueueSources:
    """The last good reading of each."""

    maps: QueueConfig | None = None
    file: QueueConfig | None = None

    @property
    def document(self) -> QueueConfig | None:
        if self.maps is not None and self.file is not None:
            return with_queues(self.maps, self.file)
        return self.file or self.maps


@dataclass(frozen=True)
class _Edit:
    source: str
    """`config`, `queues`, `configmap` or `objects`."""
    about: Object
    apply: Callable[[], Awaitable[None]]


class Reloader:
    def __init__(
        self,
        options: Options,
        driver: Driver,
        watches: Watches,
        plugin_sets: PluginSets,
        namespace: str,
    ) -> None:
        self.maps = QueueMaps(namespace, search=not (options.namespace or options.queues))
        self._options = options
        self._driver = driver
        self._watches = watches
        self._plugin_sets = plugin_sets
        self.after_edit: list[Callable[[str, str], None]] = []
        """Told the edit's source, and why it was refused if it was."""
        self._namespace = namespace
        self._sources = _QueueSources()
        self.queues: QueueConfig | None = None
        self._objects = QueueObjects(options, watches, driver.faults, self._object_changed)
        self._objects_unread = True
        """Whether a reading of them is to come, which covers any change until then."""
        self._warnings: list[str] = []
        self._usual_log_level = logging.getLogger("moorage").level
        self._maps_seen: Maps | None = None
        self._edits: asyncio.Queue[_Edit] = asyncio.Queue()
        # A file is no object, so its Events are about our own pod.
        name = os.getenv("POD_NAME") or socket.gethostname().lower()
        self._own_pod = Pod(ObjectMeta(name=name, namespace=namespace))

    async def load_queues(
        self, lifetime: Lifetime, client: Client, file: bytes | None, *, first_run: bool
    ) -> None:
        """Give the engine its first queues. Raises InputError if no valid ones are known."""
        from_file = read_queue_file(file, str(self._options.queues)) if file is not None else None
        if self._options.config_maps:
            await self.maps.start(lifetime, client, self._map_changed)
        found = self._maps_seen = self.maps.current(first_run=first_run)
        maps, copy = self.maps.filled_in(found), self.maps.last_valid
        try:
            merged = self._merge(maps)
        except InputError as error:
            if copy == NO_MAPS:
                raise
            edited = next(each for each in reversed(maps) if each)
            self._report("configmap", edited, error)
            maps, merged = copy, self._merge(copy)
        await self._objects.start(lifetime, client)
        self._objects.in_force = DOCUMENT if copy != NO_MAPS else ""
        await self._configure(None, _QueueSources(merged, from_file), first_run and copy == NO_MAPS)
        if self._objects.disagreement:
            self._report("objects", self._own_pod, self._objects.disagreement)
        if self._objects.in_force == DOCUMENT or not self._objects.disagreement:
            self.maps.accept(maps)
        for kept, there in zip(maps, found, strict=True):
            if kept and not there:
                self._report_deleted(kept)

    def start(self, lifetime: Lifetime, config: bytes | None, queues: bytes | None) -> None:
        """`config` and `queues` are what the files held when they were read."""
        self._warn()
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
        for informer in self.maps.informers:
            informer.relist()
        for informer in self.maps.informers:
            await informer.synced.wait()
        await self.settled()

    async def settled(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._edits.join(), _CATCH_UP_SECONDS)

    def _map_changed(self, config_map: ConfigMap) -> None:
        if (before := self._maps_seen) is None:
            return
        try:
            maps = self._maps_seen = self.maps.current()
        except InputError as error:
            self._report("configmap", config_map, error)
            return
        if config_map.namespace != self.maps.namespace:
            log.warning("ignoring ConfigMap %s, which is not beside the queues", config_map.key)
        elif config_map.name not in [each.name for each in maps if each]:
            self._report_deleted(config_map)
        elif not same_content(maps, before):
            self._edits.put_nowait(_Edit("configmap", config_map, partial(self._reload_maps, maps)))

    def _object_changed(self, obj: Object, refusal: InputError | None) -> None:
        if refusal is not None:
            self._report("objects", obj, refusal)
        elif not self._objects_unread:
            self._objects_unread = True
            self._edits.put_nowait(_Edit("objects", obj, self._reload_objects))

    async def _reload_objects(self) -> None:
        before = str(self._objects.disagreement)
        await self._configure(None, self._sources)
        if (disagreement := self._objects.disagreement) and str(disagreement) != before:
            raise disagreement

    def _report_deleted(self, config_map: ConfigMap) -> None:
        note = (
            f"ConfigMap {config_map.key} is gone, and its last valid content stays in force. To do "
            f"without it, delete the ConfigMap {self._namespace}/{COPY_NAME} too, and restart"
        )
        log.warning("%s", note)
        self._driver.faults.tell(config_map, "Warning", "ConfigurationKept", "Reloading", note)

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
            except Exception as error:
                self._report(edit.source, edit.about, error)
            else:
                self._report(edit.source, edit.about, None)
            self._edits.task_done()

    def _report(self, source: str, about: Object, error: Exception | None) -> None:
        problem = "; ".join(str(error).splitlines()) if error else ""
        if error is not None and not isinstance(error, MoorageError):
            # Not even a bug in a reader may let an edit stop the cluster.
            log.error("applying an edit failed", exc_info=error)
            problem = f"it could not be applied: {error!r}"
        for observer in self.after_edit:
            observer(source, problem)
        what = f"--{source}" if source in ("config", "queues") else f"{about.KIND} {about.key}"
        what = "the queues" if source == "objects" and about is self._own_pod else what
        if problem:
            note = f"The edit of {what} was refused, and nothing changed: {problem}"
            level, type_, reason = logging.ERROR, "Warning", "ConfigurationRefused"
        else:
            note, level = f"Reloaded {what}", logging.INFO
            type_, reason = "Normal", "ConfigurationReloaded"
        log.log(level, "%s", note)
        self._driver.faults.tell(about, type_, reason, "Reloading", note)

    def _merge(self, maps: Maps) -> QueueConfig | None:
        previous = self._sources.maps
        frozen = previous is not None and not previous.service.hot_refresh
        if frozen:
            raise InputError("service.enableConfigHotRefresh is false, so it needs a restart")
        if maps == NO_MAPS and "yunikorn" not in self._plugin_sets.current.by_name:
            return None
        merged = merge_config_maps(*maps, previous)
        if self._options.queues is None:
            check_document_kept(self.maps.last_valid, maps, merged)
        return merged

    async def _reload_maps(self, found: Maps) -> None:
        maps = self.maps.filled_in(found)
        merged = await in_thread(partial(self._merge, maps))
        await self._configure(None, replace(self._sources, maps=merged))
        if self._objects.disagreement and self._objects.in_force != DOCUMENT:
            raise self._objects.disagreement
        self.maps.accept(maps)

    async def _reload_queues(self, path: Path, content: bytes) -> None:
        queues = await in_thread(partial(read_queue_file, content, str(path)))
        await self._configure(None, replace(self._sources, file=queues))

    async def _reload_settings(self, path: Path, content: bytes) -> None:
        settings = self._options.override(
            await in_thread(partial(read_settings, content, str(path)))
        )
        old = self._plugin_sets.current.settings
        if (settings.leader_election, settings.client_connection) != (
            old.leader_election,
            old.client_connection,
        ):
            log.warning("%s: leaderElection and clientConnection take effect after a restart", path)
        async with self._plugin_sets.replacement(settings, BUILD_SECONDS) as profiles:
            await self._configure(profiles, self._sources)

    async def _configure(
        self, profiles: Profiles | None, sources: _QueueSources, first_run: bool = False
    ) -> None:
        self._objects_unread = False
        reading = await self._objects.read(sources.document, first_run=first_run)
        engine, queues, old = self._driver.engine, reading.config, self.queues
        if profiles is not None or sources is not self._sources or queues != old:
            profiles = profiles or self._plugin_sets.current
            if Pod in self._watches.informers:  # it must never decide without a list that it needs
                try:
                    async with asyncio.timeout(BUILD_SECONDS):
                        await self._watches.add(kinds_needed(engine.kinds, profiles))
                except TimeoutError:
                    raise MoorageError("the objects that it needs could not be listed") from None
            await self._driver.ask(partial(engine.configure, profiles, queues))
        self._sources, self.queues = sources, queues
        self._objects.accept(reading)
        level = queues.extra.get("log.level", "").strip().lower() if queues is not None else ""
        logging.getLogger("moorage").setLevel(_LOG_LEVELS.get(level, self._usual_log_level))
        if queues is not None and queues.source != (old and old.source):
            log.info("the queues in force are from %s", queues.source)
        self._warn()

    def _warn(self) -> None:
        written = self.queues.warnings if self.queues is not None else ()
        known, self._warnings = self._warnings, [*written, *self._driver.engine.view.idle_quotas()]
        for warning in self._warnings:
            if warning not in known:
                log.warning("%s", warning)
