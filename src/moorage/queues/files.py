"""Reads `--queues`: a queues.yaml, the ConfigMap around one, or YuniKorn's Helm values."""

from collections.abc import Iterable
from typing import Any

from moorage.objects.conversion import FieldError, convert
from moorage.objects.documents import load_documents
from moorage.objects.errors import InputError, located
from moorage.objects.kinds import ConfigMap
from moorage.objects.text import decode_text
from moorage.queues.config import QueueConfig
from moorage.queues.configmaps import CONFIG_MAP_NAMES, merge_config_maps, merge_keys
from moorage.queues.document import is_queue_document, read_queues

QUEUES_KEY = "queues.yaml"
_HELM_KEY = "yunikornDefaults"
_OLD_HELM_KEY = "configuration"


def read_queue_file(data: bytes | str, source: str) -> QueueConfig:
    text = decode_text(data, source)
    documents = [] if is_queue_document(text) else load_documents(text, source)
    maps = [
        _as_config_map(each, source)
        for each in documents
        if isinstance(each, dict) and (each.get("kind") == ConfigMap.KIND or holds_keys(each))
    ]
    if not maps:
        return read_queues(text, source)
    defaults, configs = (config_map_named(maps, name) for name in CONFIG_MAP_NAMES)
    if defaults is None and configs is None:
        holders = [each for each in maps if QUEUES_KEY in merge_keys([each])]
        if len(holders) != 1:
            raise InputError(f"{source}: {len(holders)} ConfigMaps hold a {QUEUES_KEY}; give one")
        configs = holders[0]
    with located(source):
        return merge_config_maps(defaults, configs)


def holds_keys(document: dict[str, Any]) -> bool:
    """Whether it is a ConfigMap's bare `data`, or Helm values that have that inside."""
    return "kind" not in document and (
        QUEUES_KEY in document
        or _HELM_KEY in document
        or isinstance(document.get(_OLD_HELM_KEY), str)
    )


def read_queue_map(manifest: dict[str, Any], source: str) -> QueueConfig:
    config_map = _as_config_map(manifest, source)
    with located(source):
        return merge_config_maps(None, config_map)


def config_map_named(maps: Iterable[ConfigMap], name: str) -> ConfigMap | None:
    found = [each for each in maps if each.name in CONFIG_MAP_NAMES]
    if len({each.namespace for each in found}) > 1:  # `run` never mixes namespaces either
        keys = " and ".join(each.key for each in found)
        raise InputError(f"the input has different ConfigMaps {keys}; keep the one that is in use")
    return next((each for each in found if each.name == name), None)


def _as_config_map(manifest: dict[str, Any], source: str) -> ConfigMap:
    if QUEUES_KEY in manifest:
        manifest = {"metadata": {"name": CONFIG_MAP_NAMES[1]}, "data": manifest}
    elif holds_keys(manifest):
        manifest = {"metadata": {"name": CONFIG_MAP_NAMES[0]}, "data": _rendered(manifest, source)}
    try:
        return convert(manifest, ConfigMap)
    except FieldError as error:
        raise InputError(f"{source}: ConfigMap: {error}") from None


def _rendered(values: dict[str, Any], source: str) -> dict[str, Any]:
    """The keys that YuniKorn's chart makes of its values. It quotes numbers and booleans."""
    given = values.get(_HELM_KEY) or {}
    if not isinstance(given, dict):
        raise InputError(f"{source}: {_HELM_KEY}: must be a map of `key: value` entries")
    data = {
        key: str(each).lower() if isinstance(each, int | float) else each
        for key, each in given.items()
    }
    return ({QUEUES_KEY: values[_OLD_HELM_KEY]} if values.get(_OLD_HELM_KEY) else {}) | data
