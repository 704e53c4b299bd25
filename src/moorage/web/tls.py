"""Serving certificates: the user's, followed as it is renewed, or one made on the spot."""

import logging
import ssl
import tempfile
from pathlib import Path

from moorage.objects.errors import InputError

log = logging.getLogger(__name__)


def server_tls(
    certificate: Path, key: Path | None = None, *, client_authority: Path | None = None
) -> ssl.SSLContext:
    """A context whose new connections get the files as they are then. Raises InputError.

    With `client_authority`, callers may present a certificate, which it must have signed.
    """
    files = (certificate, key or certificate, *filter(None, [client_authority]))

    def stamp() -> list[tuple[int, int]]:
        return [(status.st_ino, status.st_mtime_ns) for status in map(Path.stat, files)]

    try:
        loaded, current = stamp(), _load(*files)
    except OSError as error:
        raise InputError(f"cannot serve TLS with {', '.join(map(str, files))}: {error}") from None

    def on_hello(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        nonlocal loaded, current
        try:
            if (now := stamp()) != loaded:
                loaded = now
                current = _load(*files)
        except OSError as error:
            log.warning("keeping the old serving certificate: %s", error)
        connection.context = current

    current.sni_callback = on_hello
    return current


def self_signed_tls(*, client_authority: Path | None = None) -> ssl.SSLContext:
    """A context for callers that do not verify it, such as the kubelet's probes."""
    with tempfile.NamedTemporaryFile() as file:  # ssl loads keys from files only
        file.write(self_signed_pem())
        file.flush()
        try:
            return _load(Path(file.name), Path(file.name), client_authority)
        except OSError as error:
            raise InputError(f"cannot read {client_authority}: {error}") from None


def self_signed_pem() -> bytes:
    """A certificate for localhost that lasts a year, followed by its key."""
    from moorage.certificates import for_loopback  # cryptography is slow to import

    return for_loopback().pem


def _load(certificate: Path, key: Path, client_authority: Path | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.load_cert_chain(certificate, key, password="")
    if client_authority is not None:
        context.load_verify_locations(client_authority)
        context.verify_mode = ssl.CERT_OPTIONAL
    return context
