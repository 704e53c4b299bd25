"""Writes the objects that planning needs, and nothing else.

A snapshot is a Kubernetes List in JSON, one item to a line, led by a `Snapshot` item whose
apiVersion names the format, and which lists the gaps in what was read.
"""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from moorage.framework.profile import Profiles
from moorage.objects.conversion import FieldError
from moorage.objects.errors import InputError
from moorage.objects.kinds import ConfigMap
from moorage.objects.meta import Object, ObjectMeta
from moorage.objects.outputs import OutputKind
from moorage.offline.allow_list import AllowList
from moorage.offline.dump import Dump
from moorage.offline.plugin_keys import mentions
from moorage.offline.reading.kinds import WORKLOADS, Snapshot
from moorage.queues import CONFIG_MAP_NAMES
from moorage.queues.configmaps import merge_keys

SNAPSHOT = OutputKind(
    "--to",
    "a snapshot",
    rb'\A[^\n]*\n\{"apiVersion":"moorage\.dev/v1","kind":"Snapshot"',
    private=True,
)


def allow_list_for(dump: Dump, profiles: Profiles, keep: Sequence[str]) -> AllowList:
    """Each of `keep` is a key, or the start of keys followed by `*`."""
    strings, attributes = mentions(profiles)
    prefixes = [each[:-1] for each in keep if each.endswith("*")]
    prefixes += [each for each in strings if "/" in each[1:] and each.endswith(("/", ".", "-"))]
    ours = [each for each in dump.of(ConfigMap).values() if each.name in CONFIG_MAP_NAMES]
    groups = [merge_keys([each]).get("service.policyGroup") for each in ours]
    return AllowList(
        frozenset((*strings, *keep)),
        tuple(prefixes),
        frozenset(attributes),
        frozenset(each.text for each in groups if each),
    )


def snapshot_lines(dump: Dump, allowed: AllowList) -> Iterator[bytes]:
    header = next(iter(dump.of(Snapshot).values()), Snapshot(ObjectMeta("files")))
    header = replace(header, gaps=tuple(dict.fromkeys(dump.gaps)))
    yield b'{"apiVersion":"v1","kind":"List","items":[\n' + _encode(header)
    # Some kinds are read as two types, of which the workload holds all that the other does.
    workloads = {(kind.API_VERSION, kind.KIND): kind for kind in WORKLOADS}
    for kind in dump.kinds:
        if kind is not Snapshot and workloads.get((kind.API_VERSION, kind.KIND), kind) is kind:
            for obj in dump.of(kind).values():
                try:
                    yield b",\n" + _encode(allowed.copy(obj))
                except FieldError as error:
                    raise InputError(f"{obj.KIND} {obj.key}: {error}") from None
    yield b"\n]}\n"


def _encode(obj: Object) -> bytes:
    manifest = {"apiVersion": obj.API_VERSION, "kind": obj.KIND} | msgspec.to_builtins(obj)
    return msgspec.json.encode(manifest)
