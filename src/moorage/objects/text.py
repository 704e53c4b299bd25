"""Turning the bytes of users' files into text."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from moorage.objects.errors import InputError

# What editors, PowerShell and Excel write. Given every code page, a short file is often misjudged.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_ENCODINGS = ("ascii", *_UNICODE, "utf-32-le", "utf-32-be", "cp1252", "latin-1")
_ESCAPES = re.compile(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(?P<half>\\ud[89a-f][0-9a-f]{2})")


def decode_text(data: bytes | str, source: str) -> str:
    """The text, without any byte order mark."""
    if isinstance(data, str):
        return data.removeprefix("\ufeff")
    return "".join(decode_blocks([data], source))


def decode_blocks(blocks: Iterable[bytes], source: str) -> Iterator[str]:
    """The text of a file that is read in blocks, of which the first decides the encoding."""
    import chardet

    rest = iter(blocks)
    first = next(rest, b"")
    found = chardet.detect(first, include_encodings=_ENCODINGS, max_bytes=len(first) + 1)
    if found["encoding"] is None:
        raise InputError(f"{source}: this is a binary file, not text")
    encoding = found["encoding"].replace("ascii", "utf-8")  # later blocks may go beyond ASCII
    try:
        yield from codecs.iterdecode(chain([first], rest), encoding)
    except UnicodeError:
        raise InputError(f"{source}: not all {encoding.upper()} text; save it as UTF-8") from None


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
