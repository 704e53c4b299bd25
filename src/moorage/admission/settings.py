"""The `admissionController.` keys of YuniKorn's ConfigMaps."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from moorage.objects.patterns import Pattern, compile_pattern
from moorage.queues.configmaps import Entry
from moorage.queues.properties import parse_bool

Patterns = tuple[Pattern, ...]


def _patterns(listed: str) -> Patterns:
    texts = filter(None, map(str.strip, listed.split(",")))
    return tuple(map(compile_pattern, texts))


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


# Where a bad value has no earlier one to fall back on. A typo must not send us every namespace.
_CAUTIOUS = replace(
    Settings(), process_namespaces=_patterns("^$"), bypass_namespaces=_patterns(".")
)


def read_settings(
    entries: Mapping[str, Entry], previous: Settings | None = None
) -> tuple[Settings, list[str]]:
    """The settings, and a warning for each bad value, whose key keeps its `previous` one."""
    values, warnings = {}, []
    for key, (field, parse) in _KEYS.items():
        if key in entries:
            try:
                values[field] = parse(entries[key].text)
            except ValueError as error:
                values[field] = getattr(previous or _CAUTIOUS, field)
                warnings.append(f"{entries[key].source}: {error}, so it is ignored")
    return Settings(**values), warnings
