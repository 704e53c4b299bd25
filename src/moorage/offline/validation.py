"""Checks a configuration, which it knows by its content, with the reader that would use it."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from moorage.framework.plugin import close_with
from moorage.framework.profile import create_profiles
from moorage.framework.registry import Registry
from moorage.framework.settings import Settings, read_settings
from moorage.lifetime import Lifetime
from moorage.objects.documents import load_documents
from moorage.objects.errors import InputError, located
from moorage.objects.text import decode_text
from moorage.offline.reading.creation import create_all
from moorage.offline.reading.files import list_files, read_whole, source_name
from moorage.offline.reading.reader import Reader
from moorage.offline.sources import kinds_for
from moorage.plugins import BUILT_IN
from moorage.queues import CONFIG_MAP_NAMES, QueueConfig, read_queues
from moorage.queues.document import is_queue_document
from moorage.queues.files import QUEUES_KEY, holds_keys, read_queue_map
from moorage.queues.sources import Catalog

_SCHEDULER = "KubeSchedulerConfiguration"
_PICKER = "EndpointPickerConfig"
_QUEUES = QUEUES_KEY
_MANIFEST_KEYS = frozenset(("metadata", "spec", "items"))
_MANIFESTS = "manifests"


@dataclass
class Findings:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    """Each configuration found, and what it was taken for."""


class Form(NamedTuple):
    """A kind of document that another of Moorage's programs reads."""

    name: str
    is_one: Callable[[dict[str, Any]], bool]
    check: Callable[[dict[str, Any], str], Sequence[str]]
    """Takes the document and the file's name. Returns warnings, or raises InputError."""


def validate(
    lifetime: Lifetime, paths: Sequence[Path], plugins: Sequence[Path], forms: Sequence[Form] = ()
) -> Findings:
    """Plugins are constructed, to check their arguments, and never started."""
    validator = _Validator(lifetime, plugins, forms)
    with validator.collecting():
        for path in list_files(paths):
            with validator.collecting():
                validator.check_file(read_whole(path), source_name(path))
        validator.finish(", ".join(map(source_name, paths)))
    return validator.findings


class _Validator:
    def __init__(self, lifetime: Lifetime, plugins: Sequence[Path], forms: Sequence[Form]) -> None:
        self._lifetime = lifetime
        self._plugins = plugins
        self._forms = forms
        self._reader = Reader(kinds_for(create_profiles(Settings(), Registry(BUILT_IN))))
        self._document: QueueConfig | None = None
        self.findings = Findings()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.findings.errors += error.problems

    def check_file(self, data: bytes | str, source: str) -> None:
        data = decode_text(data, source)
        if is_queue_document(data):
            self.findings.checked.append(f"{source}: {_QUEUES}")
            self.findings.warnings += read_queues(data, source).warnings
            return
        documents = load_documents(data, source)
        if not documents:
            raise InputError(f"{source}: empty; there is nothing to check")
        objects = len(self._reader.read)
        for document in documents:
            # The readers take text, so that their messages can give line numbers.
            text = data if len(documents) == 1 else json.dumps(document, indent=2)
            with self.collecting():
                self._check_document(document, text, source)
        if len(self._reader.read) > objects:
            self.findings.checked.append(f"{source}: {_MANIFESTS}")

    def finish(self, sources: str) -> None:
        self.findings.checked = list(dict.fromkeys(self.findings.checked))
        if self._reader.read:
            self.findings.warnings += create_all(self._reader, whole_cluster=False).warnings
            self.findings.warnings += [gap.note for gap in self._reader.dump.gaps if not gap.kind]
        catalog = Catalog.of({kind: self._reader.dump.of(kind) for kind in self._reader.kinds})
        self.findings.errors += [f"{obj.KIND} {obj.key}: {said}" for obj, said in catalog.faults()]
        if not catalog.faults() and (queues := catalog.read(self._document).config):
            self.findings.warnings += queues.warnings if queues.directory else ()
        if not self.findings.checked and not self.findings.errors:
            raise InputError(
                f"{sources}: holds nothing that Moorage reads; give a {_SCHEDULER}, a {_QUEUES}, "
                f"an {_PICKER}, a ConfigMap around one of them, or {_MANIFESTS}"
            )

    def _check_document(self, document: Any, text: bytes | str, source: str) -> None:
        form = _form_of(document)
        known = [
            each for each in self._forms if isinstance(document, dict) and each.is_one(document)
        ]
        if known:
            self.findings.checked.append(f"{source}: {known[0].name}")
            self.findings.warnings += known[0].check(document, source)
        elif form == "ConfigMap":
            self._check_config_map(document, source)
        elif form == "List":
            for item in document["items"]:
                with self.collecting():
                    self._check_document(item, json.dumps(item, indent=2), source)
        elif form == _MANIFESTS:
            self._reader.add_document(document, source)
        else:
            self.findings.checked.append(f"{source}: {form}")
            self.findings.warnings += self._read(form, text, source)

    def _read(self, form: str, text: bytes | str, source: str) -> Sequence[str]:
        """Returns warnings."""
        if form == _QUEUES:
            return read_queues(text, source).warnings
        if form == _PICKER:
            from moorage.routing.policy import check_config

            return check_config(text, source, self._plugins)
        settings = read_settings(text, source)
        with located(source):
            create_profiles(
                settings,
                Registry(BUILT_IN, self._plugins),
                constructed=lambda _, plugin: close_with(self._lifetime, plugin, plugin.name),
            )
        return []

    def _check_config_map(self, manifest: dict[str, Any], source: str) -> None:
        meta, data = manifest.get("metadata"), manifest.get("data")
        name = meta.get("name") if isinstance(meta, dict) else None
        if name in CONFIG_MAP_NAMES or holds_keys(manifest):
            self.findings.checked.append(f"{source}: ConfigMap {name or 'data'}")
            self._document = read_queue_map(manifest, source)
            self.findings.warnings += self._document.warnings
            return
        for key, text in data.items() if isinstance(data, dict) else ():
            if isinstance(text, str) and (key == _QUEUES or _SCHEDULER in text or _PICKER in text):
                with self.collecting():
                    self.check_file(text, f"{source}: ConfigMap {name}: {key}")


def _form_of(document: Any) -> str:
    if not isinstance(document, dict):
        return _MANIFESTS  # whose reader says what is wrong
    kind, version = document.get("kind"), str(document.get("apiVersion"))
    if kind == _SCHEDULER or version.startswith("kubescheduler.config.k8s.io/"):
        return _SCHEDULER
    if kind == _PICKER or (kind is None and "schedulingProfiles" in document):
        return _PICKER
    if kind is None and "profiles" not in document and document.keys() & _MANIFEST_KEYS:
        return _MANIFESTS
    if kind is None and not holds_keys(document):
        return _SCHEDULER if "profiles" in document else _QUEUES
    if kind == "List" and isinstance(document.get("items"), list):
        return "List"
    return "ConfigMap" if kind in ("ConfigMap", None) else _MANIFESTS
