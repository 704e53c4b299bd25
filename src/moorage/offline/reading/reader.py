"""Decodes manifests into a Dump, whatever kinds of object it is asked for."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import force_setattr

from moorage.jobs.conventions import TEMPLATE_KINDS
from moorage.objects.conversion import FieldError
from moorage.objects.defaults import default_object
from moorage.objects.errors import InputError
from moorage.objects.kinds import ConfigMap, Namespace, PodDisruptionBudget, PriorityClass
from moorage.objects.meta import Object, Part
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.offline.reading.checks import check_metadata, check_object
from moorage.offline.reading.decoding import as_value, decode
from moorage.offline.reading.dump import Dump
from moorage.offline.reading.files import read_manifests, source_name
from moorage.offline.reading.kinds import (
    WORKLOADS,
    Gap,
    LimitRange,
    ResourceClaimTemplate,
    ResourceQuota,
    RuntimeClass,
    Snapshot,
)
from moorage.offline.reading.manifest import Manifest
from moorage.offline.reading.sharing import PodParts
from moorage.offline.reading.typos import find_typos
from moorage.offline.reading.unread import may_make_pods
from moorage.queues import CONFIG_MAP_NAMES
from moorage.queues.memory import USAGE_MAP
from moorage.queues.sources import CONFIG_MAPS, QUEUE_KINDS

MAPS_READ = (*CONFIG_MAP_NAMES, USAGE_MAP, *CONFIG_MAPS)

_OWN_KINDS: tuple[type[Object], ...] = (
    Snapshot,
    Node,
    Pod,
    Namespace,
    ConfigMap,
    PriorityClass,
    PodDisruptionBudget,
    RuntimeClass,
    LimitRange,
    ResourceClaimTemplate,
    ResourceQuota,
    *TEMPLATE_KINDS,
    *WORKLOADS,
)
"""The kinds that reading itself needs, whatever the engine asks for."""

_PROOFREAD = frozenset((Pod, Node, *QUEUE_KINDS, *WORKLOADS))
_MAX_PROOFREAD = 500  # a longer input was not typed by hand
_KIND = re.compile(r"[A-Za-z][A-Za-z0-9-]*")
_POD_START = re.compile(
    rb'\s*\{\s*(?:"apiVersion":\s*"v1",\s*"kind":\s*"Pod"|"kind":\s*"Pod",\s*"apiVersion":\s*"v1")'
)


class _Header(Part, frozen=True):
    api_version: str = ""
    kind: str = ""
    items: msgspec.Raw = msgspec.Raw()


class Reader:
    def __init__(self, kinds: Iterable[type[Object]], base: Dump | None = None) -> None:
        """With a `base`, what is read is added to a copy of it, and replaces its namesakes."""
        self.dump = base.copy() if base else Dump()
        self.read: list[tuple[str, Object]] = []
        """Each object read so far, with the name of its file."""
        asked = list(kinds)
        self.kinds = list(dict.fromkeys((*_OWN_KINDS, *asked)))
        self.all_config_maps = ConfigMap in asked
        """Whether a plugin reads them. Otherwise only those that hold queues are kept."""
        self._adds = base is not None
        self._kinds: dict[str, list[type[Object]]] = defaultdict(list)
        for kind in self.kinds:
            self._kinds[kind.KIND].append(kind)
        self._spelling = {name.lower(): name for name in self._kinds}
        self._parts = PodParts()
        self._ignored: Counter[str] = Counter()
        self._untyped: list[Manifest] = []  # the items of a PodList, say, until its kind is known
        self._unread: set[tuple[str, str]] = set()
        self._objects = self._proofread = 0
        self._skipped: list[str] = []
        self._strays: list[InputError] | None = None
        """In a file that may be skipped, the errors for what is no Kubernetes object."""
        self.manifests = 0

    def read_file(self, path: Path, *, in_folder: bool = False) -> Iterator[int]:
        """Reads as it is iterated, pausing now and then to yield the bytes read so far.

        A file `in_folder` is skipped if it holds no object at all, as many in a support bundle do.
        """
        source = source_name(path)
        strays: list[InputError] = []
        manifests, objects = self.manifests, self._objects
        self._strays = strays if in_folder else None
        sizes: list[int] = []
        found = read_manifests(path, sizes.append)
        if not sizes:  # what the shell leaves behind when kubectl or helm fails
            self.dump.gaps.append(Gap(f"{source}: empty; whatever wrote it may have failed"))
        for manifest in found:
            self.add_manifest(manifest, source)
            if sizes:
                yield sizes[-1]
                sizes.clear()
        self._add_untyped("", "", source)
        self._strays = None
        if strays and self._objects > objects:
            raise strays[0]
        if strays:
            self._skipped.append(source)
            self.manifests = manifests
            if path.name.endswith("errors.json"):  # where a bundle says what it could not list
                self.dump.gaps.append(Gap(f"{source}: the bundle's collector met errors"))

    def _refuse(self, value: Any, problem: str) -> None:
        """Raises, unless the file may yet be skipped and the value is not meant for us."""
        meant = isinstance(value, dict) and (
            "partitions" in value
            or any(isinstance(value.get(k), dict) for k in ("metadata", "spec"))
        )
        if self._strays is None or meant:
            raise InputError(problem)
        self._strays[:] = self._strays or [InputError(problem)]

    def add_document(self, manifest: Manifest, source: str) -> None:
        """One that is whole, rather than an item whose List is still to come."""
        self.add_manifest(manifest, source)
        self._add_untyped("", "", source)

    def add_manifest(self, manifest: Manifest, source: str) -> None:
        self.manifests += 1
        if type(manifest) is bytes and _POD_START.match(manifest):
            self._decode(manifest, Pod, source)
            return
        api_version, kind, items = self._header(manifest, source)
        if items is not None:
            for item in items:
                self.add_manifest(item, source)
            if api_version and not kind:  # kubectl writes the kind after the items
                self.dump.gaps.append(Gap(f"{source}: no `kind: List`; the file may be cut short"))
            elif _has_more_pages(as_value(manifest, source)):
                self.dump.gaps.append(Gap(f"{source}: the list is cut short; it has more pages"))
            self._add_untyped(api_version, kind.removesuffix("List"), source)
        elif kind:
            self._add_typed(manifest, api_version, kind, source)
        else:
            self._untyped.append(manifest)

    def add_object(self, obj: Object, source: str) -> None:
        """Takes over a newly decoded object, which it may change in place. Raises FieldError."""
        meta = obj.metadata
        check_metadata(meta)
        namespace = (meta.namespace or "default") if obj.NAMESPACED else ""
        if namespace != meta.namespace:
            force_setattr(meta, "namespace", namespace)
        if type(obj) is Pod:
            self._parts.share(obj)
        elif type(obj) is ConfigMap and not (self.all_config_maps or meta.name in MAPS_READ):
            return
        elif type(obj) is Snapshot:
            self.dump.gaps += obj.gaps
        else:
            check_object(obj)
            obj = default_object(obj)
        self.dump.put(obj)
        self.read.append((source, obj))

    def _kinds_for(self, api_version: str, kind: str) -> list[type[Object]]:
        """The types to decode into: of that version if we have it, else of the same API group."""
        known = self._kinds.get(kind, [])
        group = api_version.rpartition("/")[0]
        if not api_version and kind == "Job":
            group = "batch"  # and not Volcano's too
        return [each for each in known if api_version == each.API_VERSION] or [
            each
            for each in known
            if not (api_version or group) or each.API_VERSION.rpartition("/")[0] == group
        ]

    def ignored_warning(self) -> list[str]:
        counts = ", ".join(f"{n} {kind}" for kind, n in sorted(self._ignored.items()))
        if "KubeSchedulerConfiguration" in self._ignored:
            counts += "; pass a configuration with --config"
        warnings = [f"ignored objects of kinds that are not read: {counts}"] if counts else []
        if skipped := self._skipped:
            some = ", ".join(skipped[:3]) + (", ..." if skipped[3:] else "")
            warnings.append(f"skipped {len(skipped):,} file(s) with no Kubernetes object: {some}")
        return warnings

    def _header(self, manifest: Manifest, source: str) -> tuple[str, str, list[Any] | None]:
        """The API version, the kind and, for a list, its items."""
        if type(manifest) is bytes:
            with suppress(msgspec.DecodeError, UnicodeError):
                header = msgspec.json.decode(manifest, type=_Header)
                if not header.items and not header.kind.endswith("List"):
                    return header.api_version, header.kind, None
            manifest = as_value(manifest, source)
        if manifest is None or isinstance(manifest, list):
            return "", "", manifest or []
        if not isinstance(manifest, dict):
            fix = "give what `kubectl get -o yaml` or `-o json` writes"
            self._refuse(
                None, f"{source}: {str(manifest)[:60]!r} is not a Kubernetes object; {fix}"
            )
            return "", "", []
        kind = str(manifest.get("kind") or "")
        items = manifest.get("items")
        is_list = kind == "List" or ("items" in manifest and (not kind or kind.endswith("List")))
        if is_list and not isinstance(items, list | None):
            self._refuse(manifest, f"{source}: {kind or 'List'}: items: must be a list")
            return "", "", []
        return str(manifest.get("apiVersion") or ""), kind, (items or []) if is_list else None

    def _add_untyped(self, api_version: str, kind: str, source: str) -> None:
        untyped, self._untyped = self._untyped, []
        for manifest in untyped:
            if not kind:
                value = as_value(manifest, source)
                fix = "pass queues with --queues" if "partitions" in value else "add one, like Pod"
                self._refuse(
                    value, f"{source}: {_describe('object', value)}: kind: is missing; {fix}"
                )
            else:
                self._add_typed(manifest, api_version, kind, source)

    def _add_typed(self, manifest: Manifest, api_version: str, kind: str, source: str) -> None:
        types = self._kinds_for(api_version, kind)
        if Snapshot in types and api_version != Snapshot.API_VERSION:
            raise InputError(f"{source}: a snapshot in the format {api_version}; upgrade Moorage")
        if not types:
            self._ignore(manifest, api_version, kind, source)
        for each in types:
            self._decode(manifest, each, source)

    def _ignore(self, manifest: Manifest, api_version: str, kind: str, source: str) -> None:
        meant = self._spelling.get(kind.lower(), kind if _KIND.fullmatch(kind) else "one like Pod")
        if meant != kind:
            value = as_value(manifest, source)
            described = _describe("object", value)
            self._refuse(value, f"{source}: {described}: kind: is {kind[:80]!r}; write {meant}")
            return
        self._ignored[f"{kind} of {api_version}" if self._kinds.get(kind) else kind] += 1
        if (source, kind) in self._unread or not may_make_pods(api_version, kind):
            return
        # The pods of an object that a cluster holds are in the dump beside it.
        value = as_value(manifest, source)
        if self._adds or not _metadata(value).get("uid"):
            self._unread.add((source, kind))
            note = f"{source}: {_describe(kind, value)} may make pods, and its kind is not read"
            self.dump.gaps.append(Gap(note, kind))

    def _decode(self, manifest: Manifest, kind: type[Object], source: str) -> None:
        self._objects += 1
        try:
            obj = decode(manifest, kind, source)
            if not obj.metadata.name and (prefix := _name_prefix(as_value(manifest, source))):
                meta = msgspec.structs.replace(obj.metadata, name=f"{prefix}{self.manifests:05}")
                force_setattr(obj, "metadata", meta)
            self.add_object(obj, source)
            if self._proofread < _MAX_PROOFREAD and kind in _PROOFREAD and not obj.uid:
                self._proofread += 1
                typos = islice(find_typos(as_value(manifest, source), kind), 5)
                self.dump.warnings += [f"{source}: {kind.KIND} {obj.key}: {t}" for t in typos]
        except FieldError as error:
            described = _describe(kind.KIND, as_value(manifest, source))
            raise InputError(f"{source}: {described}: {error}") from None


def _metadata(manifest: dict[str, Any]) -> dict[str, Any]:
    meta = manifest.get("metadata")
    return meta if isinstance(meta, dict) else {}


def _has_more_pages(manifest: Any) -> bool:
    return isinstance(manifest, dict) and bool(_metadata(manifest).get("continue"))


def _name_prefix(manifest: dict[str, Any]) -> str:
    return str(_metadata(manifest).get("generateName") or "")


def _describe(kind: str, manifest: dict[str, Any]) -> str:
    meta = _metadata(manifest)
    name = meta.get("name") or _name_prefix(manifest)
    if not name:
        return f"{kind} without a name"
    return f"{kind} {'/'.join(str(each) for each in (meta.get('namespace'), name) if each)[:320]}"
