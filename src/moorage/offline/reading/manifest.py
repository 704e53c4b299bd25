"""What the streams yield."""

from collections.abc import Iterator
from typing import Any

from moorage.objects.documents import MAX_FILE_BYTES, load_documents
from moorage.objects.errors import InputError

MAX_PIECE_BYTES = 4 * MAX_FILE_BYTES
"""The most that is parsed in one piece: an object, or text that cannot be split into objects."""

Manifest = Any
"""One object: its JSON in UTF-8, or whatever value its YAML stands for.

The items of a List come one by one, followed by the List itself without them.
"""


def parse_rest(
    start: bytes, blocks: Iterator[bytes], source: str, first_line: int
) -> Iterator[Manifest]:
    """Parse what is left of a file in one piece, which is slower, but takes any YAML or JSON."""
    data = bytearray(start)
    for block in blocks:
        if len(data) > MAX_PIECE_BYTES:
            break
        data += block
    if len(data) > MAX_PIECE_BYTES:
        raise too_long(source, first_line)
    yield from load_documents(data.decode(), source, first_line=first_line)


def too_long(source: str, line: int) -> InputError:
    return InputError(
        f"{source}: line {line}: what follows is malformed, or holds over "
        f"{MAX_PIECE_BYTES // 2**20} MiB that cannot be read object by object, which is the limit; "
        "write it with `kubectl get -o json` or `moorage snapshot`"
    )
