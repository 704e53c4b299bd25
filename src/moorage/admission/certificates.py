"""Two certificate authorities that take turns, and the serving certificate that one signs.

The API server trusts both. One is replaced only well after every replica has stopped signing
with it, and signs only well after the API server has learnt of it, so no call fails meanwhile.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from ipaddress import ip_address
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_LIFETIME = timedelta(days=365)
_SIGNS_UNTIL = timedelta(days=120)
_REPLACED_AT = timedelta(days=90)
_CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM


class Authority(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @property
    def expires(self) -> datetime:
        return self.certificate.not_valid_after_utc

    @property
    def pem(self) -> bytes:
        """The certificate, followed by the key."""
        return self.certificate.public_bytes(_PEM) + _key_pem(self.key)


def renew(stored: Mapping[str, bytes], now: datetime) -> dict[str, Authority]:
    """The stored authorities, with a new one for any that is absent, damaged or near its end."""
    authorities = {name: _load(stored.get(name, b""), now) for name in ("ca1.pem", "ca2.pem")}
    lifetimes = [_LIFETIME] if any(authorities.values()) else [_LIFETIME, _LIFETIME / 2]
    return {name: each or _create(now, lifetimes.pop()) for name, each in authorities.items()}


def bundle(authorities: Mapping[str, Authority]) -> bytes:
    return b"".join(each.certificate.public_bytes(_PEM) for each in authorities.values())


def signer(authorities: Mapping[str, Authority], now: datetime) -> Authority:
    older, newer = sorted(authorities.values(), key=lambda each: each.expires)
    return older if older.expires - now > _SIGNS_UNTIL else newer


def issue(authority: Authority, hosts: Sequence[str], now: datetime) -> bytes:
    """A serving certificate for these names or addresses, followed by its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key())
    certificate = (
        _builder("moorage-admission", key, now, authority.expires)
        .issuer_name(authority.certificate.subject)
        .add_extension(x509.SubjectAlternativeName(map(_host, hosts)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
        .add_extension(issuer, critical=False)
        .sign(authority.key, hashes.SHA256())
    )
    return certificate.public_bytes(_PEM) + _key_pem(key)


def _load(pem: bytes, now: datetime) -> Authority | None:
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        key = serialization.load_pem_private_key(pem, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None
    if (
        isinstance(key, ec.EllipticCurvePrivateKey)
        and key.public_key() == certificate.public_key()
        and certificate.not_valid_after_utc - now > _REPLACED_AT
    ):
        return Authority(certificate, key)
    return None


def _create(now: datetime, lifetime: timedelta) -> Authority:
    key = ec.generate_private_key(ec.SECP256R1())
    name = f"moorage-admission-ca until {now + lifetime:%Y-%m-%d}"
    signs_only = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    certificate = (
        _builder(name, key, now, now + lifetime)
        .issuer_name(_name(name))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_only, critical=True)
        .sign(key, hashes.SHA256())
    )
    return Authority(certificate, key)


def _builder(
    name: str, key: ec.EllipticCurvePrivateKey, now: datetime, end: datetime
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(_name(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(end)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
