"""Endpoints and objectives without Kubernetes: from flags and from files."""

import logging
import re
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

import msgspec

from moorage.objects.conversion import without_nulls
from moorage.objects.documents import load_documents
from moorage.objects.errors import InputError, located
from moorage.objects.inference import InferenceModel, InferenceModelRewrite, InferenceObjective
from moorage.routing.catalog import Catalog
from moorage.routing.config import Section, convert
from moorage.routing.pool import Location, join_address

log = logging.getLogger("moorage.route")

MAX_ENDPOINTS_FILE_BYTES = 2**20
_HOST_NAME = re.compile(r"(?:[A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}\.?")
_RULES = {kind.KIND: kind for kind in (InferenceObjective, InferenceModelRewrite, InferenceModel)}


def parse_endpoint(text: str) -> Location:
    """Read `--endpoint`. The `/v1` that ends a client's base URL is allowed, and ignored."""
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        tls = url.scheme == "https"
        host, port = url.hostname or "", (443 if tls else 80) if url.port is None else url.port
        extras = url.path.rstrip("/").removesuffix("/v1") or url.query or url.username
        if url.scheme in ("http", "https") and _is_host(host) and port and not extras:
            return Location(join_address(host, port), host, port, tls=tls)
    except ValueError:
        pass
    raise InputError(f"--endpoint {text!r} is not a server's URL; write one like http://host:8000")


def _is_host(text: str) -> bool:
    try:
        return bool(_HOST_NAME.fullmatch(text) or ip_address(text))
    except ValueError:
        return False


class _Entry(Section, frozen=True):
    address: str
    port: str | int
    name: str | int = ""
    namespace: str = "default"
    labels: dict[str, str | int | bool] = {}

    def locate(self) -> Location:
        port = str(self.port).strip()
        if not (port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
            raise InputError(f"port: {port!r} is not a port")
        host = self.address.strip().strip("[]")
        if not _is_host(host):
            raise InputError(f"address: {host!r} is not an IP address or a host name")
        labels = {k: v if isinstance(v, str) else str(v).lower() for k, v in self.labels.items()}
        name = str(self.name) or join_address(host, int(port))
        return Location(name, host, int(port), self.namespace, labels)


def read_endpoints(data: bytes, source: str, *, strict: bool = False) -> list[Location]:
    """Unless `strict`, a bad entry is logged and skipped. But a slip must not empty the pool."""
    if len(data) > MAX_ENDPOINTS_FILE_BYTES:
        raise InputError(f"{source}: larger than the limit of 1 MiB")
    documents = load_documents(data, source, strict=True)
    top = documents[0] if len(documents) == 1 and isinstance(documents[0], dict) else {}
    if "endpoints" not in top or not isinstance(top["endpoints"], list | None):
        raise InputError(f"{source}: expected one document with a list named `endpoints`")
    found: dict[tuple[str, str], Location] = {}
    problems = []
    for index, entry in enumerate(top["endpoints"] or []):
        try:
            location = convert(entry, _Entry).locate()
            if found.setdefault((location.namespace, location.name), location) is not location:
                raise InputError(f"the name {location.name!r} is repeated")
        except InputError as error:
            problems.append(f"endpoints[{index}]: {error}")
    if problems and (strict or not found):
        raise InputError(*[f"{source}: {problem}" for problem in problems])
    for problem in problems:
        log.warning("%s: skipping %s", source, problem)
    return list(found.values())


def read_catalog(data: bytes, source: str) -> Catalog:
    """Objectives, rewrites and models, whatever pool they refer to."""
    rules: list[Any] = []
    for document in load_documents(data, source, strict=True):
        listed = document.get("items") if isinstance(document, dict) else None
        for manifest in listed if isinstance(listed, list) else [document]:
            name = str(manifest.get("kind")) if isinstance(manifest, dict) else None
            if name is None or name not in _RULES:
                raise InputError(f"{source}: found kind {name}; expected {', '.join(_RULES)}")
            with located(f"{source}: {name} {len(rules) + 1}"):
                rule: Any = convert(manifest, _RULES[name])
                _check_fields(without_nulls(manifest.get("spec")), rule.spec, "spec")
            rules.append(rule)
    return Catalog(rules)


def _check_fields(given: Any, read: Any, path: str) -> None:
    """No API server has vetted a file, and a rule with `match` for `matches` would match all."""
    if isinstance(given, list):
        for index, pair in enumerate(zip(given, read, strict=True)):
            _check_fields(*pair, f"{path}[{index}]")
    elif isinstance(given, dict):
        names = {field.encode_name: field.name for field in msgspec.structs.fields(read)}
        for key, value in given.items():
            if key not in names:
                raise InputError(f"{path} has no field {key!r}; it has {', '.join(names)}")
            _check_fields(value, getattr(read, names[key]), f"{path}.{key}")
