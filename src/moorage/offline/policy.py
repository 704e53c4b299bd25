"""Everything that steers decisions: profiles, plugins, queues and the seed."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from moorage.framework.profile import Profiles, build_profiles
from moorage.framework.registry import Registry
from moorage.framework.settings import Settings, read_settings
from moorage.lifetime import Lifetime
from moorage.objects.documents import read_file
from moorage.objects.errors import located
from moorage.objects.kinds import ConfigMap
from moorage.offline.reading.dump import Dump
from moorage.plugins import BUILT_IN
from moorage.queues import (
    CONFIG_MAP_NAMES,
    QueueConfig,
    merge_config_maps,
    with_queues,
)
from moorage.queues.files import config_map_named, read_queue_file
from moorage.queues.sources import Catalog


@dataclass(frozen=True)
class Setup:
    registry: Registry
    settings: Settings = field(default_factory=Settings)
    queues: QueueConfig | None = None
    """From a file. It beats the queue document of a ConfigMap in the input."""
    seed: int = 0
    config: Path | None = None
    """The file of `settings`, for messages."""
    queue_source: str = ""
    """The one source of queues to read, if the input has several."""

    @classmethod
    def read(
        cls,
        config: Path | None,
        queues: Path | None,
        plugins: Sequence[Path],
        seed: int = 0,
        queue_source: str = "",
    ) -> "Setup":
        return cls(Registry(BUILT_IN, plugins), seed=seed, queue_source=queue_source).with_files(
            config, queues
        )

    def with_files(self, config: Path | None, queues: Path | None) -> "Setup":
        return replace(
            self,
            settings=read_settings(read_file(config), str(config)) if config else self.settings,
            config=config or self.config,
            queues=read_queue_file(read_file(queues), str(queues)) if queues else self.queues,
        )

    async def start_profiles(self, lifetime: Lifetime) -> Profiles:
        """Plugins hold state, so each engine needs a set of its own."""
        with located(self.config) if self.config else nullcontext():
            return await build_profiles(lifetime, self.settings, self.registry)

    def queues_for(self, dump: Dump) -> QueueConfig | None:
        """The queue configuration in force, or None for kube-scheduler's single queue."""
        if self.queues is not None and self.queues.directory is not None:
            return self.queues  # as a remedy has edited them
        catalog = Catalog.of({kind: dump.of(kind) for kind in dump.kinds})
        document, is_file = self._document_for(dump), self.queues is not None
        return catalog.read(document, only=self.queue_source, is_file=is_file).config

    def _document_for(self, dump: Dump) -> QueueConfig | None:
        defaults, configs = (
            config_map_named(dump.of(ConfigMap).values(), name) for name in CONFIG_MAP_NAMES
        )
        if defaults is None and configs is None:
            return self.queues
        if self.queues is None:
            return merge_config_maps(defaults, configs)
        service = merge_config_maps(_without_queues(defaults), _without_queues(configs))
        return with_queues(service, self.queues)


def _without_queues(config_map: ConfigMap | None) -> ConfigMap | None:
    """So that a file can stand in for a broken document."""
    if config_map is None:
        return None
    data = {key: text for key, text in config_map.data.items() if not key.endswith(".yaml")}
    packed = {key: raw for key, raw in config_map.binary_data.items() if ".yaml." not in key}
    return ConfigMap(config_map.metadata, data, packed)
