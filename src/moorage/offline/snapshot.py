"""Writes the objects that planning needs, and nothing else.

A snapshot is a Kubernetes List in JSON, one item to a line, led by a `Snapshot` item whose
apiVersion names the format. It is written from the typed objects, so a field that Moorage does not
read, such as `env`, `args` or `command`, cannot get in.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from moorage.objects.meta import Object, ObjectMeta
from moorage.offline.dump import Dump
from moorage.offline.reading.kinds import WORKLOADS, Snapshot

# Deployment tools keep copies of whole manifests in annotations, environment and all.
_MANIFEST = re.compile(r"""\b(?:apiVersion|containers|env)\\*["']?\s*:|^H4sI""")
# Task groups may well select nodes by a label named env.
_READ_BY_US = ("yunikorn.apache.org/", "moorage.dev/")
_WITHOUT_METADATA = frozenset(("annotations", "labels", "containers", "tolerations", "status"))


def snapshot_lines(dump: Dump) -> Iterator[bytes]:
    header = next(iter(dump.of(Snapshot).values()), Snapshot(ObjectMeta("files")))
    yield b'{"apiVersion":"v1","kind":"List","items":[\n' + _encode(header)
    # Some kinds are read as two types, of which the workload holds all that the other does.
    workloads = {(kind.API_VERSION, kind.KIND): kind for kind in WORKLOADS}
    for kind in dump.kinds:
        if kind is not Snapshot and workloads.get((kind.API_VERSION, kind.KIND), kind) is kind:
            for obj in dump.of(kind).values():
                yield b",\n" + _encode(obj)
    yield b"\n]}\n"


def _encode(obj: Object) -> bytes:
    manifest = {"apiVersion": obj.API_VERSION, "kind": obj.KIND} | msgspec.to_builtins(obj)
    _drop_copies(manifest)
    return msgspec.json.encode(manifest)


def _drop_copies(value: Any) -> None:
    """Remove the annotations that hold a manifest, in the object and in any template."""
    if isinstance(value, dict):
        annotations = value.get("annotations")
        if isinstance(annotations, dict):
            for key, text in list(annotations.items()):
                if not key.startswith(_READ_BY_US) and _MANIFEST.search(str(text)):
                    del annotations[key]
        for name, each in value.items():
            if name not in _WITHOUT_METADATA:
                _drop_copies(each)
    elif isinstance(value, list | tuple):
        for each in value:
            _drop_copies(each)
