"""Streams the manifests in files, folders and standard input."""

import gzip
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader
from itertools import chain
from pathlib import Path
from typing import cast

from moorage.objects.documents import MAX_FILE_BYTES, open_file
from moorage.objects.errors import InputError
from moorage.objects.text import decode_blocks
from moorage.offline.reading.json_stream import split_json
from moorage.offline.reading.manifest import Manifest
from moorage.offline.reading.yaml_stream import split_yaml

MAX_DUMP_BYTES = 16 * 2**30
BLOCK_BYTES = 2**18  # small enough to stay in the CPU's cache while it is decoded and cut

_SUFFIXES = tuple(f".{form}{packed}" for form in ("yaml", "yml", "json") for packed in ("", ".gz"))
_JSON_START = re.compile(rb'\s*(?:\[\s*)?\{\s*"')
_GZIP_START = b"\x1f\x8b"


def list_files(paths: Iterable[Path]) -> Iterator[Path]:
    """The paths, each folder replaced by the YAML and JSON files below it that are not hidden."""
    for path in paths:
        if str(path) == "-" or not path.is_dir():
            yield path
            continue
        found = sorted(
            each
            for each in path.rglob("*")
            if each.name.lower().endswith(_SUFFIXES)
            and each.is_file()
            and not any(part.startswith(".") for part in each.relative_to(path).parts)
        )
        if not found:
            raise InputError(f"{path}: the folder holds no .yaml, .yml or .json file")
        yield from found


def source_name(path: Path) -> str:
    return "standard input" if str(path) == "-" else os.fsencode(path).decode(errors="replace")


def read_manifests(path: Path, on_bytes: Callable[[int], None]) -> Iterator[Manifest]:
    """The manifests in a file. `on_bytes` is told how much has been read, first at once."""
    source = source_name(path)
    stored = _read_blocks(path, MAX_DUMP_BYTES, on_bytes)
    blocks = map(str.encode, decode_blocks(stored, source))
    first = next(blocks, b"")
    split = split_json if _JSON_START.match(first) else split_yaml
    return split(chain([first], blocks), source)


def read_whole(path: Path) -> bytes:
    """A small file, gzipped or not."""
    return b"".join(_read_blocks(path, MAX_FILE_BYTES, lambda total: None))


def _read_blocks(path: Path, limit: int, on_bytes: Callable[[int], None]) -> Iterator[bytes]:
    source = source_name(path)
    size = f"{limit >> 30} GiB" if limit >> 30 else f"{limit >> 20} MiB"
    too_large = InputError(f"{source}: larger than the limit of {size}")
    with open_file(path) as file:
        if str(path) != "-" and path.stat().st_size > limit:
            raise too_large
        packed = cast(BufferedReader, file).peek(2).startswith(_GZIP_START)
        read = gzip.GzipFile(fileobj=file).read if packed else file.read
        total = 0
        try:
            while block := read(BLOCK_BYTES):
                total += len(block)
                if total > limit:
                    raise too_large
                on_bytes(total)
                yield block
        except (EOFError, zlib.error):
            raise InputError(f"{source}: the gzip data is damaged or cut short") from None
