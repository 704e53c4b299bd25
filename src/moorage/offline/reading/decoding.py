"""Decodes a manifest into a typed object: straight from its bytes if possible, else leniently."""

from typing import Any, TypeVar

import msgspec

from moorage.objects.conversion import convert
from moorage.objects.documents import load_documents
from moorage.offline.reading.manifest import Manifest

T = TypeVar("T")


def as_value(manifest: Manifest, source: str) -> Any:
    if type(manifest) is not bytes:
        return manifest
    return next(iter(load_documents(manifest.decode(), source)), None)


def decode(manifest: Manifest, kind: type[T], source: str) -> T:
    """Raises FieldError."""
    try:
        if type(manifest) is bytes:
            return msgspec.json.decode(manifest, type=kind)
        return msgspec.convert(manifest, kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return convert(as_value(manifest, source), kind)
