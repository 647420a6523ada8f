"""The stack's mutual TLS: credentials, the names in certificates, and renewal without a restart."""

import asyncio
import contextlib
import hashlib
import logging
import ssl
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from daskstack.loops import supervise
from daskstack.protocol.constants import CA_FILE, CERT_FILE, KEY_FILE
from daskstack.protocol.tls_errors import keep_failures_apart

logger = logging.getLogger("distributed.daskstack")

_POLL_SECONDS = 2


@dataclass(frozen=True)
class Credentials:
    """The stack's authority, and one certificate with its key, as PEM."""

    ca: str
    cert: str
    key: str = field(repr=False)

    @classmethod
    def read(cls, folder: Path) -> "Credentials":
        return cls(*((folder / name).read_text() for name in (CA_FILE, CERT_FILE, KEY_FILE)))

    def files(self) -> dict[str, str]:
        return {CA_FILE: self.ca, CERT_FILE: self.cert, KEY_FILE: self.key}

    def context(self, *, server: bool = False) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        # Peers are known by the role in their certificate: a tunnel changes host names.
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        keep_failures_apart(context)
        context.load_verify_locations(cadata=self.ca)
        with tempfile.TemporaryDirectory() as folder:  # ssl reads keys from files only
            Path(folder, KEY_FILE).write_text(self.cert + self.key)
            context.load_cert_chain(Path(folder, KEY_FILE))
        return context

    def expiry(self) -> float:
        """Seconds since the epoch, or 0 once it has passed. Only a handshake makes `ssl` read it."""
        to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = self.context().wrap_bio(to_client, to_server)
        server = self.context(server=True).wrap_bio(to_server, to_client, server_side=True)
        try:
            for end in (client, server, client):
                with contextlib.suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLCertVerificationError:
            return 0
        return ssl.cert_time_to_seconds(str((client.getpeercert() or {})["notAfter"]))


def certificate_name(model: str) -> str:
    """The common name in a model's certificate, which may be 64 characters at most."""
    return model if len(model) < 64 else hashlib.sha256(model.encode()).hexdigest()


def follow_certificate(folder: Path, contexts: Collection[ssl.SSLContext]) -> "asyncio.Task[None]":
    """Load each renewal into `contexts`. New connections present it, and open ones are untouched."""

    async def poll() -> NoReturn:
        loaded = None
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(OSError):  # the kubelet may be swapping the files
                if (current := (folder / CERT_FILE).read_bytes()) != loaded:
                    for context in contexts:
                        context.load_cert_chain(folder / CERT_FILE, folder / KEY_FILE)
                    if loaded:
                        logger.info("Loaded a renewed certificate")
                    loaded = current

    return supervise("Certificate renewal", poll)
