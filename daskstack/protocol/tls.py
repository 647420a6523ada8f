"""Taking up a renewed certificate without a restart."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from daskstack.protocol.constants import CERT_FILE, KEY_FILE

logger = logging.getLogger("distributed.daskstack")

_POLL_SECONDS = 2


async def follow_certificate(folder: Path, contexts: Collection[ssl.SSLContext]) -> NoReturn:
    """Open connections are untouched, and new ones present the new certificate."""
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
