"""The `admissionController.` keys of YuniKorn's ConfigMaps."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from moorage.queues.configmaps import Entry
from moorage.queues.patterns import compile_pattern
from moorage.queues.properties import parse_bool

Patterns = tuple[re.Pattern[str], ...]


def _patterns(text: str) -> Patterns:
    return tuple(compile_pattern(each.strip()) for each in text.split(",") if each.strip())


def any_match(patterns: Patterns, names: Iterable[str]) -> bool:
    return any(pattern.search(name) for name in names for pattern in patterns)


_KUBE_SYSTEM = _patterns("^kube-system$")
# The second is what controllers are called when they have no service accounts of their own.
_CONTROLLERS = _patterns("^system:serviceaccount:kube-system:,^system:kube-controller-manager$")


@dataclass(frozen=True, slots=True)
class Settings:
    hot_refresh: bool = True
    process_namespaces: Patterns = ()
    bypass_namespaces: Patterns = _KUBE_SYSTEM
    label_namespaces: Patterns = ()
    no_label_namespaces: Patterns = ()
    unique_ids: bool = False
    bypass_auth: bool = False
    trust_controllers: bool = True
    system_users: Patterns = _CONTROLLERS
    external_users: Patterns = ()
    external_groups: Patterns = ()


_FILTERING, _ACCESS = "admissionController.filtering.", "admissionController.accessControl."
_KEYS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "service.enableConfigHotRefresh": ("hot_refresh", parse_bool),
    f"{_FILTERING}processNamespaces": ("process_namespaces", _patterns),
    f"{_FILTERING}bypassNamespaces": ("bypass_namespaces", _patterns),
    f"{_FILTERING}labelNamespaces": ("label_namespaces", _patterns),
    f"{_FILTERING}noLabelNamespaces": ("no_label_namespaces", _patterns),
    f"{_FILTERING}generateUniqueAppId": ("unique_ids", parse_bool),
    f"{_ACCESS}bypassAuth": ("bypass_auth", parse_bool),
    f"{_ACCESS}trustControllers": ("trust_controllers", parse_bool),
    f"{_ACCESS}systemUsers": ("system_users", _patterns),
    f"{_ACCESS}externalUsers": ("external_users", _patterns),
    f"{_ACCESS}externalGroups": ("external_groups", _patterns),
}


def read_settings(entries: Mapping[str, Entry]) -> tuple[Settings, list[str]]:
    """The settings, and a warning for each bad value, whose key keeps its default."""
    values, warnings = {}, []
    for key, (field, parse) in _KEYS.items():
        if key in entries:
            try:
                values[field] = parse(entries[key].text)
            except ValueError as error:
                warnings.append(f"{entries[key].source}: {error}, so the default applies")
    return Settings(**values), warnings
