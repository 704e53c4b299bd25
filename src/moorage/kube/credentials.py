"""Tokens and client certificates, kept fresh as they rotate.

The `kubernetes` package (37.0) is not used for this. It goes on anonymously when a login fails,
hides a login's prompt when output is redirected, ignores `as`, and of several files takes the last
`current-context` where kubectl takes the first, which would mean another cluster.
"""

import asyncio
import logging
import os
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import msgspec
from msgspec.structs import replace

from moorage.kube.errors import CredentialError
from moorage.kube.kubeconfig import Access, Cluster, Exec, find_access
from moorage.objects.errors import InputError
from moorage.tls import client_context, pem_text

log = logging.getLogger(__name__)

REREAD_SECONDS = 60.0
# Long enough to log in through a browser. With a person at the terminal there is no limit.
EXEC_TIMEOUT_SECONDS = 600.0
# However many requests are refused, credentials are renewed no more often than this.
_RENEWAL_GAP_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class Identity:
    """What a request needs. `tls` is a new object only when a certificate has changed."""

    headers: str = field(repr=False)
    tls: ssl.SSLContext


class _Secrets(msgspec.Struct, rename="camel"):
    """Has the fields of an ExecCredential's status."""

    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct):
    status: _Secrets


class Credentials:
    """The API server's address and our identity. Several clients may share one."""

    def __init__(self, access: Access) -> None:
        server = access.cluster.server.rstrip("/")
        self.server = server if "://" in server else f"https://{server}"
        self.namespace = access.namespace
        self.cluster = access.cluster
        self._user = access.user
        self._lock = asyncio.Lock()
        self._tls: tuple[tuple[str, ...], ssl.SSLContext] | None = None
        self._renewed = self._expires = -_RENEWAL_GAP_SECONDS
        self._failure = ""
        try:
            self.proxy = self.cluster.proxy_url or _proxy_of_environment(self.server)
            _check_urls(self.server, self.proxy)
            self._identity = self._build(self._read_files())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot use the credentials for {self.server}: {error}") from None
        if self._user.exec is None:
            self._expires = time.monotonic() + REREAD_SECONDS

    async def identity(self) -> Identity:
        if time.monotonic() >= self._expires:
            async with self._lock:
                if time.monotonic() >= self._expires:
                    await self._renew()
        if self._failure:
            raise CredentialError(self._failure)
        return self._identity

    def refused(self, identity: Identity) -> None:
        """The server answered 401 to `identity`, so the next request should use a newer one."""
        if identity is self._identity:
            self._expires = min(self._expires, self._renewed + _RENEWAL_GAP_SECONDS)

    async def _renew(self) -> None:
        plugin = self._user.exec
        valid_for = _RENEWAL_GAP_SECONDS
        try:
            secrets = await _run_plugin(plugin, self.cluster) if plugin else self._read_files()
            self._identity = self._build(secrets)
        except (OSError, ValueError) as error:
            if plugin:
                self._failure = f"the credential command {plugin.command} failed: {error}"
            else:  # a file may be missing for a moment while it is replaced
                log.warning("keeping the old credentials: %s", error)
        else:
            self._failure = ""
            if expiry := secrets.expiration_timestamp:
                valid_for = max(expiry.timestamp() - time.time(), valid_for)
            else:
                valid_for = float("inf") if plugin else REREAD_SECONDS
        self._renewed = time.monotonic()
        self._expires = self._renewed + valid_for

    def _read_files(self) -> _Secrets:
        user = self._user
        token = pem_text(b"", user.token_file).strip() if user.token_file else user.token.strip()
        if user.token_file and not token:
            raise ValueError(f"{user.token_file} is empty")
        return _Secrets(
            token,
            pem_text(user.client_certificate_data, user.client_certificate),
            pem_text(user.client_key_data, user.client_key),
        )

    def _build(self, secrets: _Secrets) -> Identity:
        cluster, user = self.cluster, self._user
        own = self._read_files() if user.exec and not secrets.client_certificate_data else secrets
        authority = pem_text(cluster.certificate_authority_data, cluster.certificate_authority)
        pems = (authority, own.client_certificate_data, own.client_key_data)
        if self._tls is None or self._tls[0] != pems:
            self._tls = pems, client_context(*pems, verify=not cluster.insecure_skip_tls_verify)
        headers = [
            ("Authorization", f"Bearer {secrets.token}" if secrets.token else ""),
            ("Impersonate-User", user.as_user),
            ("Impersonate-Uid", user.as_uid),
            *(("Impersonate-Group", group) for group in user.as_groups),
        ]
        for name, value in headers:
            if not value.isprintable():
                raise ValueError(f"the value for {name} has a line break or a control character")
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers if value)
        return Identity(lines, self._tls[1])


def load_credentials(kubeconfig: Path | None = None, *, server: str = "") -> Credentials:
    """From `kubeconfig`, $KUBECONFIG, the service account or ~/.kube/config. Raises InputError."""
    access = find_access(kubeconfig)
    if server:
        access = replace(access, cluster=replace(access.cluster, server=server))
    return Credentials(access)


def _proxy_of_environment(server: str) -> str:
    """As for kubectl, loopback is never proxied, and $NO_PROXY may name networks."""
    url, proxies = urlsplit(server), getproxies_environment()
    proxy = proxies.get(url.scheme, "")
    if not proxy or url.hostname == "localhost" or proxy_bypass_environment(url.netloc, proxies):
        return ""
    for network in ("127.0.0.0/8", "::1", *proxies.get("no", "").split(",")):
        with suppress(ValueError):  # one of the two is a name
            if ip_address(url.hostname or "") in ip_network(network.strip(), strict=False):
                return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _check_urls(server: str, proxy: str) -> None:
    def is_url(text: str, *schemes: str) -> bool:
        parts = urlsplit(text)
        whole = text.isprintable() and " " not in text
        return whole and parts.scheme in schemes and bool(parts.hostname) and parts.port != 0

    if not is_url(server, "http", "https"):
        raise ValueError("the server must be an address like https://host:6443")
    if proxy and not is_url(proxy, "http"):
        raise ValueError(
            "proxy-url or $HTTPS_PROXY must be like http://host:3128; "
            "SOCKS and TLS are not supported"
        )


async def _run_plugin(plugin: Exec, cluster: Cluster) -> _Secrets:
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise OSError("its interactiveMode is Always, and standard input is no terminal")
    spec: dict[str, object] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        authority = pem_text(cluster.certificate_authority_data, cluster.certificate_authority)
        spec["cluster"] = replace(
            cluster, certificate_authority="", certificate_authority_data=authority.encode()
        )
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    env = {**os.environ, **{variable.name: variable.value for variable in plugin.env or ()}}
    env["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
    try:
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args or (),
            env=env,
            stdin=None if interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )
    except FileNotFoundError:
        raise OSError(f"it is not installed. {plugin.install_hint}".strip()) from None
    try:
        async with asyncio.timeout(None if interactive else EXEC_TIMEOUT_SECONDS):
            output, _ = await process.communicate()
    except TimeoutError:
        raise OSError(f"it did not finish within {EXEC_TIMEOUT_SECONDS:g} s") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise OSError(f"it exited with status {process.returncode}")
    try:
        secrets = msgspec.json.decode(output, type=_ExecCredential).status
    except msgspec.DecodeError as error:
        raise ValueError(f"its output is not an ExecCredential: {error}") from None
    if not (secrets.token or secrets.client_certificate_data):
        raise ValueError("it gave neither a token nor a client certificate")
    return secrets
