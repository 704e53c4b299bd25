"""Where the API server is and who we are, from kubeconfig files or the pod's service account."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import field
from msgspec.structs import replace

from moorage.objects.documents import load_documents, read_file
from moorage.objects.errors import InputError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_S = TypeVar("_S", bound=msgspec.Struct)


class Cluster(msgspec.Struct, rename="kebab", frozen=True, omit_defaults=True):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: bytes = b""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    proxy_url: str = ""


class Variable(msgspec.Struct, frozen=True):
    name: str
    value: str = ""


class Exec(msgspec.Struct, rename="camel", frozen=True):
    command: str
    api_version: str = "client.authentication.k8s.io/v1"
    args: tuple[str, ...] | None = None
    env: tuple[Variable, ...] | None = None
    provide_cluster_info: bool = False
    install_hint: str = ""
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = "IfAvailable"


class User(msgspec.Struct, rename="kebab", frozen=True):
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    client_certificate: str = ""
    client_certificate_data: bytes = b""
    client_key: str = ""
    client_key_data: bytes = b""
    exec: Exec | None = None
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "User(...)"  # keeps secrets out of logs and tracebacks


class _Context(msgspec.Struct, frozen=True):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class Access(msgspec.Struct, frozen=True):
    """One context of a kubeconfig, with its paths made absolute."""

    cluster: Cluster
    user: User = User()
    namespace: str = "default"


def find_access(kubeconfig: Path | None) -> Access:
    """Use the given file, else $KUBECONFIG, else the service account, else ~/.kube/config."""
    if kubeconfig is not None:
        return _from_files([kubeconfig])
    if listed := [Path(each) for each in os.getenv("KUBECONFIG", "").split(os.pathsep) if each]:
        return _from_files([path for path in listed if path.exists()] or listed)
    if (host := os.getenv("KUBERNETES_SERVICE_HOST")) and (SERVICE_ACCOUNT / "token").exists():
        return _in_cluster(host, os.getenv("KUBERNETES_SERVICE_PORT", "443"))
    if (default := Path.home() / ".kube" / "config").exists():
        return _from_files([default])
    raise InputError(
        "no cluster to connect to: give --kubeconfig, set KUBECONFIG, "
        "or run in a pod that has a service account"
    )


def _in_cluster(host: str, port: str) -> Access:
    namespace = SERVICE_ACCOUNT / "namespace"
    return Access(
        Cluster(
            server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
            certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"),
        ),
        User(token_file=str(SERVICE_ACCOUNT / "token")),
        namespace.read_text().strip() if namespace.exists() else "default",
    )


class _Merged:
    """The entries of several files. The first definition of a name wins."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.source = ", ".join(map(str, paths))
        self.current = ""
        self._entries: dict[tuple[str, str], tuple[Path, Any]] = {}
        for path in paths:
            for document in load_documents(read_file(path), str(path))[:1]:
                self._add(path, document)

    def _add(self, path: Path, document: Any) -> None:
        if not isinstance(document, dict):
            raise InputError(f"{path}: not a kubeconfig, which has clusters, users and contexts")
        self.current = self.current or str(document.get("current-context") or "")
        for kind in ("cluster", "user", "context"):
            entries = document.get(f"{kind}s") or []
            if not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
                raise InputError(f"{path}: {kind}s must be a list of entries with a name")
            for entry in entries:
                self._entries.setdefault(
                    (kind, str(entry.get("name") or "")), (path, entry.get(kind))
                )

    def entry(self, kind: str, name: str, type_: type[_S]) -> tuple[_S, Path]:
        """The entry, and the folder that its paths are relative to."""
        if (kind, name) not in self._entries:
            known = ", ".join(each for of, each in self._entries if of == kind) or "none"
            raise InputError(f"{self.source}: there is no {kind} named {name!r} (found: {known})")
        path, fields = self._entries[kind, name]
        fields = fields or {}
        if isinstance(fields, dict):
            for old in ("auth-provider", "username"):
                if fields.get(old):
                    raise InputError(
                        f"{path}: {kind} {name!r}: {old} is not supported; "
                        "use a token, a client certificate or an exec plugin"
                    )
            fields = {key: _tidy(key, value) for key, value in fields.items() if value is not None}
        try:
            return msgspec.convert(fields, type_), path.absolute().parent
        except msgspec.ValidationError as error:
            raise InputError(f"{path}: {kind} {name!r}: {error}") from None


def _tidy(key: str, value: Any) -> Any:
    """Names may look like numbers, and base64 may be folded over lines."""
    if key.endswith("-data") and isinstance(value, str):
        return "".join(value.split())
    return str(value) if type(value) is int else value


def _from_files(paths: Sequence[Path]) -> Access:
    merged = _Merged(paths)
    if not merged.current:
        raise InputError(
            f"{merged.source}: current-context is not set; run: kubectl config use-context NAME"
        )
    context, _ = merged.entry("context", merged.current, _Context)
    cluster, folder = merged.entry("cluster", context.cluster, Cluster)
    if not cluster.server:
        raise InputError(f"{merged.source}: cluster {context.cluster!r} has no server")
    cluster = _resolve(cluster, folder, "certificate_authority")
    user = User()
    if context.user:
        user, folder = merged.entry("user", context.user, User)
        user = _resolve(user, folder, "token_file", "client_certificate", "client_key")
        if user.exec is not None and os.sep in user.exec.command:
            user = replace(user, exec=_resolve(user.exec, folder, "command"))
    return Access(cluster, user, context.namespace or "default")


def _resolve(entry: _S, folder: Path, *fields: str) -> _S:
    paths = {name: getattr(entry, name) for name in fields}
    return replace(entry, **{name: str(folder / path) for name, path in paths.items() if path})
