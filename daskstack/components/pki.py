"""A stack's certificates, as a pure function of one secret seed.

Ed25519 signs without randomness, so every `up` derives the same bytes, and sixty models need one
secret in Pulumi's state instead of sixty resources.
"""

import hashlib
import hmac
from datetime import datetime, timedelta, timezone

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from daskstack.protocol.tls import Credentials

# The authority's certificate never changes, so renewed certificates are trusted by pods that still run.
_AUTHORITY_FROM = datetime(2020, 1, 1, tzinfo=timezone.utc)
_NO_EXPIRY = datetime(9999, 12, 31, 23, 59, 59, tzinfo=timezone.utc)
_CLOCK_SKEW = timedelta(days=1)


def issue(seed: str, role: str, name: str, issued: float, validity: float) -> Credentials:
    authority_key = _key(seed, "authority")
    authority_name = _subject("authority", hashlib.sha256(seed.encode()).hexdigest()[:16])

    def draft(subject: x509.Name, key: Ed25519PrivateKey, *, is_authority: bool) -> x509.CertificateBuilder:
        identifier = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
        return (
            x509.CertificateBuilder(authority_name, subject, key.public_key())
            .serial_number(
                int.from_bytes(identifier.digest[:16], "big") + (1 if is_authority else int(issued))
            )
            .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
            .add_extension(_key_usage(is_authority=is_authority), critical=True)
            .add_extension(identifier, critical=False)
            .add_extension(issuer, critical=False)
        )

    authority = (
        draft(authority_name, authority_key, is_authority=True)
        .not_valid_before(_AUTHORITY_FROM)
        .not_valid_after(_NO_EXPIRY)
        .sign(authority_key, None)
    )
    # A renewal keeps the key, so that no process ever reads a certificate beside the wrong one.
    key = _key(seed, f"{role}/{name}")
    start = datetime.fromtimestamp(int(issued), timezone.utc)
    both_ends = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    certificate = (
        draft(_subject(role, name), key, is_authority=False)
        .not_valid_before(start - _CLOCK_SKEW)
        .not_valid_after(start + timedelta(seconds=min(validity, 100 * 365 * 86400)))
        .add_extension(both_ends, critical=False)
        .sign(authority_key, None)
    )
    return Credentials(
        ca=authority.public_bytes(Encoding.PEM).decode(),
        cert=certificate.public_bytes(Encoding.PEM).decode(),
        key=key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    )


def _key(seed: str, purpose: str) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(hmac.digest(seed.encode(), purpose.encode(), "sha256"))


def _subject(role: str, name: str) -> x509.Name:
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATION_NAME, "daskstack"),
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role),
            x509.NameAttribute(NameOID.COMMON_NAME, name),
        ]
    )


def _key_usage(*, is_authority: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
