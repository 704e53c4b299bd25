"""Serving certificates: the user's, followed as it is renewed, or one made on the spot."""

import logging
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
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
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    hosts = [x509.DNSName("localhost"), x509.IPAddress(ip_address("127.0.0.1"))]
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return certificate.public_bytes(pem) + key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _load(certificate: Path, key: Path, client_authority: Path | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.load_cert_chain(certificate, key, password="")
    if client_authority is not None:
        context.load_verify_locations(client_authority)
        context.verify_mode = ssl.CERT_OPTIONAL
    return context
