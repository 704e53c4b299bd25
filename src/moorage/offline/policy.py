"""Everything that steers decisions: profiles, plugins, queues and the seed."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from moorage.framework.profile import Profiles, build_profiles
from moorage.framework.registry import Registry
from moorage.framework.settings import Settings, read_settings
from moorage.lifetime import Lifetime
from moorage.objects.conversion import FieldError
from moorage.objects.documents import load_documents, read_file
from moorage.objects.errors import InputError, located
from moorage.objects.kinds import ConfigMap
from moorage.objects.text import decode_text
from moorage.offline.reading.decoding import decode
from moorage.offline.reading.dump import Dump
from moorage.plugins import BUILT_IN
from moorage.queues import (
    CONFIG_MAP_NAMES,
    QueueConfig,
    merge_config_maps,
    read_queues,
    with_queues,
)
from moorage.queues.configmaps import merge_keys
from moorage.queues.document import is_queue_document

QUEUES_KEY = "queues.yaml"


@dataclass(frozen=True)
class Setup:
    registry: Registry
    settings: Settings = field(default_factory=Settings)
    queues: QueueConfig | None = None
    """From a file. It beats the queue document of a ConfigMap in the input."""
    seed: int = 0
    config: Path | None = None
    """The file of `settings`, for messages."""

    @classmethod
    def read(
        cls, config: Path | None, queues: Path | None, plugins: Sequence[Path], seed: int = 0
    ) -> "Setup":
        return cls(Registry(BUILT_IN, plugins), seed=seed).with_files(config, queues)

    def with_files(self, config: Path | None, queues: Path | None) -> "Setup":
        return replace(
            self,
            settings=read_settings(read_file(config), str(config)) if config else self.settings,
            config=config or self.config,
            queues=_read_queue_file(queues) if queues else self.queues,
        )

    async def start_profiles(self, lifetime: Lifetime) -> Profiles:
        """Plugins hold state, so each engine needs a set of its own."""
        with located(self.config) if self.config else nullcontext():
            return await build_profiles(lifetime, self.settings, self.registry)

    def queues_for(self, dump: Dump) -> QueueConfig | None:
        """The queue configuration in force, or None for kube-scheduler's single queue."""
        defaults, configs = (
            _config_map(dump.of(ConfigMap).values(), name) for name in CONFIG_MAP_NAMES
        )
        if defaults is None and configs is None:
            return self.queues
        if self.queues is None:
            return merge_config_maps(defaults, configs)
        service = merge_config_maps(_without_queues(defaults), _without_queues(configs))
        return with_queues(service, self.queues)


def _read_queue_file(path: Path) -> QueueConfig:
    """Reads a queues.yaml, or the ConfigMap around one, which is how most people keep it."""
    data = decode_text(read_file(path), str(path))
    source = str(path)
    documents = [] if is_queue_document(data) else load_documents(data, source)
    maps = [
        _as_config_map(each, source)
        for each in documents
        if isinstance(each, dict) and (each.get("kind") == ConfigMap.KIND or QUEUES_KEY in each)
    ]
    if not maps:
        return read_queues(data, source)
    defaults, configs = (_config_map(maps, name) for name in CONFIG_MAP_NAMES)
    if defaults is None and configs is None:
        holders = [each for each in maps if QUEUES_KEY in merge_keys([each])]
        if len(holders) != 1:
            raise InputError(f"{source}: {len(holders)} ConfigMaps hold a {QUEUES_KEY}; give one")
        configs = holders[0]
    with located(source):
        return merge_config_maps(defaults, configs)


def read_queue_map(manifest: dict[str, object], source: str) -> QueueConfig:
    """From a ConfigMap, or from just its `data`, as Helm's values hold it."""
    config_map = _as_config_map(manifest, source)
    with located(source):
        return merge_config_maps(None, config_map)


def _as_config_map(manifest: dict[str, object], source: str) -> ConfigMap:
    if QUEUES_KEY in manifest:
        manifest = {"metadata": {"name": CONFIG_MAP_NAMES[1]}, "data": manifest}
    try:
        return decode(manifest, ConfigMap, source)
    except FieldError as error:
        raise InputError(f"{source}: ConfigMap: {error}") from None


def _config_map(maps: Iterable[ConfigMap], name: str) -> ConfigMap | None:
    found = [each for each in maps if each.name in CONFIG_MAP_NAMES]
    if len({each.namespace for each in found}) > 1:  # `run` never mixes namespaces either
        keys = " and ".join(each.key for each in found)
        raise InputError(f"the input has different ConfigMaps {keys}; keep the one that is in use")
    return next((each for each in found if each.name == name), None)


def _without_queues(config_map: ConfigMap | None) -> ConfigMap | None:
    """So that a file can stand in for a broken document."""
    if config_map is None:
        return None
    data = {key: text for key, text in config_map.data.items() if not key.endswith(".yaml")}
    packed = {key: raw for key, raw in config_map.binary_data.items() if ".yaml." not in key}
    return ConfigMap(config_map.metadata, data, packed)
