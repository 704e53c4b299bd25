"""Kubernetes quantities, in exact integer arithmetic."""

import re
from collections.abc import Mapping
from functools import lru_cache

Quantity = str | int | float
ResourceList = Mapping[str, Quantity]

NANO = 10**9
# Columns are 64-bit. Capacity is capped below the cap on requests, so that an absurd request
# fits nowhere, and both are low enough that an amount times 100 does not wrap round.
MAX_CAPACITY = 2**56 - 1
MAX_REQUEST = 2**56

_GRAMMAR = re.compile(
    r"([+-]?)([0-9]*)(?:\.([0-9]*))?(?:([KMGTPE])i|[eE]([+-]?[0-9]+)|([numkMGTPE]))?"
)
_POWERS_OF_TEN = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_MAX_LENGTH = 200
# With at most _MAX_LENGTH digits, an exponent past this is beyond every cap or below one nano.
_MAX_EXPONENT = 250


@lru_cache(maxsize=16384, typed=True)
def parse_nanos(quantity: Quantity) -> int:
    """Return `quantity` in billionths, rounded away from zero, or raise ValueError."""
    text = str(quantity).strip(" ")
    match = _GRAMMAR.fullmatch(text) if 0 < len(text) <= _MAX_LENGTH else None
    if match is None:
        raise ValueError(f"{text[:40]!r} is not a quantity; write one like 500m, 2 or 4Gi")
    sign, whole, fraction, binary, exponent, decimal = match.groups("")
    digits = int(whole + fraction or "0")
    if binary:
        digits <<= 10 * ("KMGTPE".index(binary) + 1)
    power = int(exponent) if exponent else _POWERS_OF_TEN.get(decimal, 0)
    power = max(-_MAX_EXPONENT, min(power, _MAX_EXPONENT)) + 9 - len(fraction)
    nanos: int = digits * 10**power if power >= 0 else -(-digits // 10**-power)
    if binary:
        nanos = min(nanos, (2**63 - 1) * NANO)
    return -nanos if sign == "-" else nanos


def to_amount(resource: str, nanos: int) -> int:
    """Round up to the unit in which `resource` is counted: millicores for cpu, else whole units."""
    return -(-nanos // (10**6 if resource == "cpu" else NANO))


def parse_amount(resource: str, quantity: Quantity) -> int:
    """Return `quantity` of `resource` in millicores for cpu, else in whole units."""
    return to_amount(resource, parse_nanos(quantity))


def format_amount(resource: str, amount: int) -> str:
    """Write an amount as the shortest quantity that `parse_amount` reads back exactly."""
    resource = resource.partition("@")[0]  # a quota's name may end in a flavour
    if resource == "cpu":
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    if amount and (resource in ("memory", "ephemeral-storage") or "hugepages-" in resource):
        sizes = [(f"{letter}i", 1024**n) for n, letter in enumerate("KMGTPE", 1)]
        sizes += [(letter, 1000**n) for n, letter in enumerate("kMGTPE", 1)]
        exact = [f"{amount // size}{suffix}" for suffix, size in sizes if amount % size == 0]
        return min([*exact, str(amount)], key=len)
    return str(amount) if isinstance(amount, int) else f"{amount:.2f}".rstrip("0").rstrip(".")


def parse_integer(text: str, bits: int = 64) -> int:
    bound = 2 ** (bits - 1)
    if not re.fullmatch(r"[+-]?[0-9]{1,20}", text) or not -bound <= int(text) < bound:
        raise ValueError(f"{text[:40]!r} is not a whole number of {bits} bits")
    return int(text)
