"""The quotas that namespaces' annotations give to dynamic queues."""

from typing import NamedTuple

from moorage.objects.errors import printable
from moorage.objects.kinds import Namespace
from moorage.objects.quantity import parse_amount, parse_integer
from moorage.objects.resources import MAX_AMOUNT, Resources
from moorage.objects.text import json_object
from moorage.queues.config import Quota
from moorage.queues.flavors import plain
from moorage.queues.metadata import NAMESPACE_PREFIX
from moorage.queues.resources import as_maximum, unless_zero


class NamespaceQuota(NamedTuple):
    quota: Quota = Quota()
    problems: tuple[str, ...] = ()
    """One for each annotation that cannot be read."""
    unknown_limit: str = ""
    """The problem with a limit that has never been valid. Nothing may start under it."""


def read_namespace_quota(namespace: Namespace, before: Quota) -> NamespaceQuota:
    """An annotation that cannot be read keeps the value that it had `before`."""
    given = {
        key.removeprefix(NAMESPACE_PREFIX): text
        for key, text in namespace.annotations.items()
        if key.startswith(NAMESPACE_PREFIX) and text.strip()
    }
    most, guaranteed, applications = before.max, before.guaranteed, before.max_applications
    problems, unknown = [], ""

    def note(key: str, error: ValueError) -> str:
        problems.append(f"annotation {NAMESPACE_PREFIX}{key} of {namespace.name}: {error}")
        return problems[-1]

    try:
        older = {name: given[f"max.{name}"] for name in ("cpu", "memory") if f"max.{name}" in given}
        most = as_maximum(_read_map(given["quota"]) if "quota" in given else _amounts(older))
    except ValueError as error:
        problem = note("quota" if "quota" in given else "max.*", error)
        unknown = "" if most else problem
    try:
        applications = _read_count(given.get("maxApps", "0"))
    except ValueError as error:
        problem = note("maxApps", error)
        unknown = unknown or ("" if applications else problem)
    try:
        guaranteed = unless_zero(_read_map(given.get("guaranteed", "{}")))
    except ValueError as error:
        note("guaranteed", error)
    return NamespaceQuota(Quota(guaranteed, most, applications), tuple(problems), unknown)


def _read_count(text: str) -> int:
    if (number := parse_integer(text.strip())) < 0:
        raise ValueError("cannot be negative")
    return number


def _read_map(text: str) -> Resources:
    if (quantities := json_object(text)) is None:
        raise ValueError('is not a JSON object; write it like {"cpu": "64", "memory": "100G"}')
    return _amounts({name: str(quantity) for name, quantity in quantities.items()})


def _amounts(quantities: dict[str, str]) -> Resources:
    amounts = {}
    for name, quantity in quantities.items():
        try:
            amounts[name] = parse_amount(plain(name), quantity)
            if not 0 <= amounts[name] <= MAX_AMOUNT:
                raise ValueError("is negative or too large")
        except ValueError as error:
            raise ValueError(f"{printable(name)}: {error}") from None
    if "vcore" in amounts:  # passed through unconverted, which makes it millicores
        amounts.setdefault("cpu", amounts.pop("vcore"))
    return amounts
