"""Refuses an edit of the ConfigMaps that the scheduler would refuse."""

from collections.abc import Collection, Mapping

import msgspec

from moorage.admission.review import Request, Verdict
from moorage.admission.settings import read_settings
from moorage.objects.errors import InputError
from moorage.objects.kinds import ConfigMap
from moorage.queues import CONFIG_MAP_NAMES, merge_config_maps
from moorage.queues.configmaps import check_document_kept, merge_keys

_MAX_SHOWN = 20


def review_config_map(
    request: Request, namespaces: Collection[str], stored: Mapping[str, ConfigMap]
) -> Verdict:
    """`stored` has the scheduler's ConfigMaps, by name, as they are before the edit."""
    written = request.kind.kind == "ConfigMap" and request.operation in ("CREATE", "UPDATE")
    if not written or request.namespace not in namespaces:
        return Verdict()
    edited = msgspec.json.decode(request.object, type=ConfigMap)
    if edited.name not in CONFIG_MAP_NAMES:
        return Verdict()
    maps = [edited if name == edited.name else stored.get(name) for name in CONFIG_MAP_NAMES]
    try:
        config = merge_config_maps(maps[0], maps[1])
        if request.operation == "UPDATE":
            old = msgspec.json.decode(request.old_object, type=ConfigMap)
            check_document_kept([old if each is edited else each for each in maps], maps, config)
    except InputError as error:
        return Verdict("\n".join(["the configuration is not valid:", *_first(error.problems)]))
    return Verdict(warnings=_first([*config.warnings, *read_settings(merge_keys(maps))[1]]))


def _first(lines: list[str]) -> list[str]:
    more = len(lines) - _MAX_SHOWN
    return [*lines[:_MAX_SHOWN], f"and {more} more"] if more > 0 else lines
