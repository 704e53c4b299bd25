"""Making X.509 certificates, each with a key of its own."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM


class KeyPair(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @property
    def expires(self) -> datetime:
        return self.certificate.not_valid_after_utc

    @property
    def public_pem(self) -> bytes:
        return self.certificate.public_bytes(_PEM)

    @property
    def pem(self) -> bytes:
        """The certificate, followed by the key."""
        form, plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return self.public_pem + self.key.private_bytes(_PEM, form, plain)


def create(
    name: str, now: datetime, end: datetime, hosts: Sequence[str] = (), by: KeyPair | None = None
) -> KeyPair:
    """For these names or addresses, or with none an authority. Without `by`, it signs itself."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(by.certificate.subject if by else subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(end)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )
    if hosts:
        builder = builder.add_extension(x509.SubjectAlternativeName(map(_host, hosts)), False)
    else:
        signs_only = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
        builder = builder.add_extension(signs_only, True)
    if by:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(by.key.public_key())
        builder = builder.add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), False)
        builder = builder.add_extension(issuer, False)
    return KeyPair(builder.sign(by.key if by else key, hashes.SHA256()), key)


def for_loopback() -> KeyPair:
    """Lasts a year. Clients trust it as its own issuer."""
    now = datetime.now(UTC)
    return create("localhost", now, now + timedelta(days=365), ["localhost", "127.0.0.1"])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)
