"""Kubernetes' quantity and semver types for CEL.

The runtime has no opaque values, so each is bytes: a tag and a canonical text, which makes `==`
right as well. Devices have no attributes of type bytes that could be mistaken for one.
"""

import re
from collections.abc import Callable
from typing import Any

from semver import Version

from moorage.objects.quantity import NANO, Quantity, parse_nanos

_QUANTITY, _SEMVER = b"quantity ", b"semver "
_LOOSE_VERSION = re.compile(r"v?([0-9]{1,20})(?:\.([0-9]{1,20})(?:\.([0-9]{1,20})(.*))?)?")


def quantity(text: Quantity) -> bytes:
    return _of_nanos(parse_nanos(text))


def semver(text: str, normalize: bool = False) -> bytes:
    if normalize and (loose := _LOOSE_VERSION.fullmatch(text)):
        *numbers, rest = loose.groups()
        text = ".".join(str(int(each or 0)) for each in numbers) + (rest or "")
    if not Version.is_valid(text):
        raise ValueError(f"{text[:40]!r} is not a semantic version; write one like 1.2.3")
    return _SEMVER + text.partition("+")[0].encode()  # the build plays no part in comparing


def _of_nanos(nanos: int) -> bytes:
    return b"%b%d" % (_QUANTITY, nanos)


def _nanos(value: bytes | int) -> int:
    if isinstance(value, int):
        return value * NANO
    if not value.startswith(_QUANTITY):
        raise ValueError("no such overload: expected a quantity")
    return int(value.removeprefix(_QUANTITY))


def _version(value: bytes) -> Version:
    if not value.startswith(_SEMVER):
        raise ValueError("no such overload: expected a version")
    return Version.parse(value.removeprefix(_SEMVER).decode())


def _compare(one: bytes, other: bytes) -> int:
    key: Callable[[bytes], Any] = _nanos if one.startswith(_QUANTITY) else _version
    return int(key(one) > key(other)) - int(key(one) < key(other))


def _is_integer(value: bytes) -> bool:
    whole, rest = divmod(_nanos(value), NANO)
    return not rest and -(2**63) <= whole < 2**63


def _as_integer(value: bytes) -> int:
    if not _is_integer(value):
        raise ValueError("cannot convert value to integer")
    return _nanos(value) // NANO


def _succeeds(parse: Callable[..., bytes]) -> Callable[..., bool]:
    def check(*args: Any) -> bool:
        try:
            return bool(parse(*args))
        except ValueError:
            return False

    return check


# Name, whether it is a method, its result, its lists of parameters, and what it does.
FUNCTIONS: tuple[tuple[str, bool, str, tuple[str, ...], Callable[..., Any]], ...] = (
    ("quantity", False, "BYTES", ("STRING",), quantity),
    ("isQuantity", False, "BOOL", ("STRING",), _succeeds(quantity)),
    ("semver", False, "BYTES", ("STRING", "STRING BOOL"), semver),
    ("isSemver", False, "BOOL", ("STRING", "STRING BOOL"), _succeeds(semver)),
    ("sign", False, "INT", ("BYTES",), lambda a: _compare(a, _of_nanos(0))),
    ("compareTo", True, "INT", ("BYTES BYTES",), _compare),
    ("isGreaterThan", True, "BOOL", ("BYTES BYTES",), lambda a, b: _compare(a, b) > 0),
    ("isLessThan", True, "BOOL", ("BYTES BYTES",), lambda a, b: _compare(a, b) < 0),
    ("isInteger", True, "BOOL", ("BYTES",), _is_integer),
    ("asInteger", True, "INT", ("BYTES",), _as_integer),
    ("asApproximateFloat", True, "DOUBLE", ("BYTES",), lambda a: _nanos(a) / NANO),
    (
        "add",
        True,
        "BYTES",
        ("BYTES BYTES", "BYTES INT"),
        lambda a, b: _of_nanos(_nanos(a) + _nanos(b)),
    ),
    (
        "sub",
        True,
        "BYTES",
        ("BYTES BYTES", "BYTES INT"),
        lambda a, b: _of_nanos(_nanos(a) - _nanos(b)),
    ),
    ("major", True, "INT", ("BYTES",), lambda a: _version(a).major),
    ("minor", True, "INT", ("BYTES",), lambda a: _version(a).minor),
    ("patch", True, "INT", ("BYTES",), lambda a: _version(a).patch),
)
