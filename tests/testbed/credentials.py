"""A bed's throwaway key, certificate and administrator."""

import base64
import datetime
import ipaddress
import json
import secrets
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from .network import API_SERVICE_ADDRESS, HUB_ADDRESS

CONTEXT = "testbed"


@dataclass(frozen=True)
class Credentials:
    """One key serves TLS and signs service-account tokens. Its certificate is its own authority."""

    directory: Path

    @property
    def key(self) -> Path:
        return self.directory / "api.key"

    @property
    def certificate(self) -> Path:
        return self.directory / "api.crt"

    @property
    def tokens(self) -> Path:
        return self.directory / "tokens.csv"

    def issue(self, kubeconfig: Path) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        pem = serialization.Encoding.PEM
        self.key.write_bytes(
            key.private_bytes(
                pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
            )
        )
        certificate = _self_signed(key).public_bytes(pem)
        self.certificate.write_bytes(certificate)
        token = secrets.token_hex(16)
        self.tokens.write_text(f"{token},admin,admin,system:masters\n")
        kubeconfig.write_text(json.dumps(_kubeconfig(certificate, token), indent=2))


def _self_signed(key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "testbed")])
    hosts = [
        *(x509.IPAddress(ipaddress.ip_address(address)) for address in (HUB_ADDRESS, API_SERVICE_ADDRESS)),
        *(x509.DNSName(f"kubernetes.default{suffix}") for suffix in ("", ".svc", ".svc.cluster.local")),
    ]
    now = datetime.datetime.now(datetime.timezone.utc)
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(hours=1))
        .not_valid_after(now + datetime.timedelta(days=365))
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        # Python 3.13 verifies strictly, and rejects an authority that lacks the next two.
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.KeyUsage(
                digital_signature=True,
                key_cert_sign=True,
                content_commitment=False,
                key_encipherment=False,
                data_encipherment=False,
                key_agreement=False,
                crl_sign=False,
                encipher_only=False,
                decipher_only=False,
            ),
            critical=True,
        )
        .sign(key, hashes.SHA256())
    )


def _kubeconfig(certificate: bytes, token: str) -> dict[str, object]:
    cluster = {
        "server": f"https://{HUB_ADDRESS}:6443",
        "certificate-authority-data": base64.b64encode(certificate).decode(),
    }
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": CONTEXT, "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": CONTEXT, "context": {"cluster": CONTEXT, "user": "admin"}}],
        "current-context": CONTEXT,
    }
