"""Two certificate authorities that take turns, and the serving certificate that one signs.

The API server trusts both. One is replaced only well after every replica has stopped signing
with it, and signs only well after the API server has learnt of it, so no call fails meanwhile.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from moorage.certificates import KeyPair, create

_LIFETIME = timedelta(days=365)
_SIGNS_UNTIL = timedelta(days=120)
_REPLACED_AT = timedelta(days=90)


def renew(stored: Mapping[str, bytes], now: datetime) -> dict[str, KeyPair]:
    """The stored authorities, with a new one for any that is absent, damaged or near its end."""
    authorities = {name: _load(stored.get(name, b""), now) for name in ("ca1.pem", "ca2.pem")}
    lifetimes = [_LIFETIME] if any(authorities.values()) else [_LIFETIME, _LIFETIME / 2]
    return {name: each or _create(now, lifetimes.pop()) for name, each in authorities.items()}


def bundle(authorities: Mapping[str, KeyPair]) -> bytes:
    return b"".join(each.public_pem for each in authorities.values())


def signer(authorities: Mapping[str, KeyPair], now: datetime) -> KeyPair:
    older, newer = sorted(authorities.values(), key=lambda each: each.expires)
    return older if older.expires - now > _SIGNS_UNTIL else newer


def issue(authority: KeyPair, hosts: Sequence[str], now: datetime) -> bytes:
    """A serving certificate for these names or addresses, followed by its key."""
    return create("moorage-admission", now, authority.expires, hosts, by=authority).pem


def _load(pem: bytes, now: datetime) -> KeyPair | None:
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
        return KeyPair(certificate, key)
    return None


def _create(now: datetime, lifetime: timedelta) -> KeyPair:
    return create(f"moorage-admission-ca until {now + lifetime:%Y-%m-%d}", now, now + lifetime)
