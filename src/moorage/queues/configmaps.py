"""Merges the ConfigMaps `yunikorn-defaults` and `yunikorn-configs` into one configuration."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from moorage.objects.duration import parse_duration
from moorage.objects.errors import InputError
from moorage.objects.kinds import ConfigMap
from moorage.objects.text import decode_text
from moorage.queues.config import QueueConfig, ServiceSettings
from moorage.queues.document import MAX_DOCUMENT_BYTES, read_queues
from moorage.queues.fields import printable
from moorage.queues.properties import parse_bool, parse_integer

CONFIG_MAP_NAMES = ("yunikorn-defaults", "yunikorn-configs")

_BUILT_IN = """\
partitions:
  - name: default
    placementrules:
      - {name: tag, value: namespace, create: true}
    queues:
      - {name: root, submitacl: '*'}
"""
_UNIQUE_IDS = "admissionController.filtering.generateUniqueAppId"
# A key without a field means nothing here, but YuniKorn refuses a bad value, and so do we.
SERVICE_KEYS: dict[str, tuple[str | None, Callable[[str], Any]]] = {
    "service.enableConfigHotRefresh": ("hot_refresh", parse_bool),
    "service.policyGroup": ("policy_group", str),
    "service.disableGangScheduling": ("disable_gang_scheduling", parse_bool),
    "service.placeholderImage": ("placeholder_image", str),
    "service.placeholderRunAsUser": ("placeholder_run_as_user", parse_integer),
    "service.placeholderRunAsGroup": ("placeholder_run_as_group", parse_integer),
    "service.placeholderFsGroup": ("placeholder_fs_group", parse_integer),
    "service.volumeBindTimeout": (None, parse_duration),
    "service.schedulingInterval": (None, parse_duration),
    "service.dispatchTimeout": (None, parse_duration),
    "service.eventChannelCapacity": (None, parse_integer),
    "kubernetes.qps": (None, parse_integer),
    "kubernetes.burst": (None, parse_integer),
    _UNIQUE_IDS: ("generate_unique_app_id", parse_bool),
}


class Entry(NamedTuple):
    text: str
    source: str


def merge_config_maps(
    defaults: ConfigMap | None, configs: ConfigMap | None, previous: QueueConfig | None = None
) -> QueueConfig:
    """The configuration that the two maps give, either of which may be absent.

    On a reload, pass the configuration in force as `previous`: keys that need a restart keep its
    values, and if it turned reloading off it is returned as it is.
    """
    if previous and not previous.service.hot_refresh:
        return previous
    entries = merge_keys((defaults, configs))
    service, errors = _read_service(entries)
    warnings: list[str] = []
    if previous:
        warnings += [
            f"{key} takes effect after a restart; it is still {getattr(previous.service, field)}"
            for key, (field, _) in SERVICE_KEYS.items()
            if field
            and field != "hot_refresh"
            and getattr(service, field) != getattr(previous.service, field)
        ]
        service = replace(previous.service, hot_refresh=service.hot_refresh)
    wanted = f"{service.policy_group}.yaml"
    document = entries.get(wanted)
    if document is None or not document.text.strip():
        document = Entry(_BUILT_IN, "the built-in queues")
        warnings += [
            f"{entry.source}: is not read; the queue document is the key {printable(wanted)}"
            for key, entry in entries.items()
            if key != wanted and key.endswith((".yaml", ".yml"))
        ]
    try:
        config = read_queues(document.text, document.source)
    except InputError as error:
        raise InputError(*errors, *error.problems) from None
    if errors:
        raise InputError(*errors)
    extra = {key: entry.text for key, entry in entries.items() if not key.endswith(".yaml")}
    return replace(config, service=service, extra=extra, warnings=(*config.warnings, *warnings))


def check_document_kept(
    before: Iterable[ConfigMap | None], after: Iterable[ConfigMap | None], config: QueueConfig
) -> None:
    """Raise InputError if an edit, which gave `config`, drops the document that was in force.

    The defaults' or the built-in queues would silently take its place, without its limits.
    """
    key = f"{config.service.policy_group}.yaml"

    def holder(maps: Iterable[ConfigMap | None]) -> int:
        try:
            found = [(n, merge_keys([each]).get(key)) for n, each in enumerate(maps)]
        except InputError:  # what cannot be unpacked was never in force
            return -1
        last = [(n, entry) for n, entry in found if entry is not None][-1:]
        return next((n for n, entry in last if entry.text.strip()), -1)

    if holder(after) < (was := holder(before)):
        raise InputError(
            f"ConfigMap {CONFIG_MAP_NAMES[was]}: the queue document {printable(key)} is missing or "
            "empty; to lift its limits, write a document without them"
        )


def with_queues(config: QueueConfig, queues: QueueConfig) -> QueueConfig:
    """The service keys of `config`, with the queue document of `queues`."""
    return replace(queues, service=config.service, extra=config.extra)


def merge_keys(config_maps: Iterable[ConfigMap | None]) -> dict[str, Entry]:
    """Later maps replace the keys of earlier ones, and `binaryData` those of `data`."""
    entries = {}
    for config_map in filter(None, config_maps):
        prefix = f"ConfigMap {printable(config_map.name)}"
        for key, text in config_map.data.items():
            entries[key] = Entry(text, f"{prefix}: {printable(key)}")
        for key, packed in config_map.binary_data.items():
            source = f"{prefix}: {printable(key)}"
            if not key.lower().endswith(".gz"):
                raise InputError(f"{source}: a binaryData key must be gzip, and end in .gz")
            entries[key[:-3]] = Entry(decode_text(_gunzip(packed, source), source), source)
    return entries


def _gunzip(packed: bytes, source: str) -> bytes:
    try:
        with gzip.open(io.BytesIO(packed)) as stream:
            data = stream.read(MAX_DOCUMENT_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{source}: not a valid gzip archive: {error}") from None
    if len(data) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{source}: unpacks to more than {MAX_DOCUMENT_BYTES >> 20} MiB")
    return data


def _read_service(entries: dict[str, Entry]) -> tuple[ServiceSettings, list[str]]:
    values, errors = {}, []
    for key, (field, parse) in SERVICE_KEYS.items():
        if key not in entries:
            continue
        try:
            value = parse(entries[key].text)
        except ValueError as error:
            errors.append(f"{entries[key].source}: {error}")
        else:
            if field and value != "":
                values[field] = value
    return ServiceSettings(**values), errors
