"""Turning the bytes of users' files into text."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from moorage.objects.errors import InputError

# What Excel and others write. Given every code page, a short file is often misjudged.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_OF_SHEETS = ("ascii", *_UNICODE, "utf-32-le", "utf-32-be", "cp1252", "latin-1")
_ESCAPES = re.compile(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(?P<half>\\ud[89a-f][0-9a-f]{2})")


def decode_text(data: bytes | str, source: str) -> str:
    """The text, without any byte order mark."""
    if isinstance(data, str):
        return data.removeprefix("\ufeff")
    return "".join(decode_blocks([data], source))


def decode_blocks(blocks: Iterable[bytes], source: str) -> Iterator[str]:
    """YAML, JSON or Python that is read in blocks. Those formats allow only Unicode."""
    rest = iter(blocks)
    first = next(rest, b"")
    encoding = json.detect_encoding(first)
    if encoding == "utf-8" and b"\0" in first:
        raise InputError(f"{source}: this is a binary file, not text")
    try:
        yield from codecs.iterdecode(chain([first], rest), encoding)
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 10].decode(errors="replace")
        problem = f"not all {encoding.upper()} text, as in {near!r}"
        raise InputError(f"{source}: {problem}; save it as UTF-8") from None


def decode_sheet(data: bytes, source: str) -> str:
    """A spreadsheet's export, which may be in a code page."""
    import chardet  # its models take 0.1 s and 30 MiB, which no other reader should pay

    found = chardet.detect(data, include_encodings=_OF_SHEETS, max_bytes=len(data) + 1)
    if found["encoding"] is None:
        raise InputError(f"{source}: this is a binary file, not text")
    return data.decode(found["encoding"], "replace")


def without_half_pairs(json_text: str) -> str:
    """As in Go, an escape for half a surrogate pair becomes U+FFFD. It could not be written out."""
    return _ESCAPES.sub(lambda match: r"\ufffd" if match["half"] else match[0], json_text)


def json_object(text: str) -> dict[str, Any] | None:
    """What an annotation holds, if that is a JSON object."""
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None
