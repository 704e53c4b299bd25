"""Amounts of resources, as the queue document and the tree count them.

The tree uses Kubernetes' names. The queue document calls cpu `vcore`; both count millicores.
"""

import re

from moorage.objects.quantity import format_amount
from moorage.objects.resources import MAX_AMOUNT, Resources
from moorage.objects.size import is_extended
from moorage.queues.flavors import plain

_QUANTITY = re.compile(r"([0-9]+)\s*(m|k|[KMGTPE]i|[MGTPE])?")
_FACTORS = {
    "": 1,
    **{letter: 1000**n for n, letter in enumerate("kMGTPE", 1)},
    **{f"{letter}i": 1024**n for n, letter in enumerate("KMGTPE", 1)},
}


def parse_queue_quantity(name: str, text: str) -> int:
    """Read a quantity of the queue document, whose grammar is narrower than Kubernetes'."""
    name = plain(name)
    match = _QUANTITY.fullmatch(text.strip()) if len(text) <= 100 else None
    if match is None:
        example = "4 or 500m" if name == "vcore" else "8, 100G or 512Mi"
        raise ValueError(f"{text[:40]!r} is not a quantity; write a whole number like {example}")
    digits, suffix = match.groups("")
    if suffix == "m":
        if name != "vcore":
            raise ValueError(f"{text!r} has the suffix m, which only vcore takes")
        amount = int(digits)
    else:
        amount = int(digits) * _FACTORS[suffix] * (1000 if name == "vcore" else 1)
    if amount > MAX_AMOUNT:
        raise ValueError(f"{text!r} does not fit in 64 bits")
    return amount


def to_kubernetes(amounts: Resources) -> dict[str, int]:
    """Rename the document's resources. Its `cpu` is an unrelated name, which no pod requests."""
    return {_in_kubernetes(name): n for name, n in amounts.items() if plain(name) != "cpu"}


def _in_kubernetes(name: str) -> str:
    return "cpu" + name.removeprefix("vcore") if plain(name) == "vcore" else name


def in_document(name: str) -> str:
    return "vcore" + name.removeprefix("cpu") if plain(name) == "cpu" else name


def show(name: str, amount: int) -> str:
    return format_amount(_in_kubernetes(name), amount)


def exceeding(amounts: Resources, bound: Resources) -> list[str]:
    """The names in which `amounts` is above `bound`. A name that `bound` lacks is unlimited."""
    return [name for name, most in bound.items() if amounts.get(name, 0) > most]


def lowest(first: Resources, second: Resources) -> dict[str, int]:
    """The tighter of two bounds, name by name."""
    return {**first, **{name: min(n, first.get(name, n)) for name, n in second.items()}}


def unless_zero(amounts: Resources) -> Resources:
    """A guarantee that is zero throughout counts as unset."""
    return amounts if any(amounts.values()) else {}


def as_maximum(amounts: Resources) -> Resources:
    """Files for YuniKorn write no maximum as zero cpu and memory. Zero GPUs is meant as written."""
    return unless_zero(amounts) or {name: 0 for name in amounts if is_extended(name)}
