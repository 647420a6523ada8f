"""Build products, kept outside the checkout and named after their inputs."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

log = logging.getLogger(__name__)


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "daskstack-testbed"


def fingerprint(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:12]


def entry(kind: str, inputs: object) -> Path:
    """Where the product of `inputs` lives. If the directory exists, it is complete."""
    return root() / f"{kind}-{fingerprint(inputs)}"


def lock(name: str) -> TextIO:
    """Wait for a lock shared with other runs. Use it in a `with`: closing the file releases it."""
    path = root() / "locks" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("w")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def ensure(target: Path, build: Callable[[Path], None]) -> Path:
    """Return `target`, first having `build` fill a directory that is renamed to it, if it is missing."""
    with lock(target.name):
        if not target.exists():
            log.info("building %s", target)
            staging = target.with_name(f"{target.name}.partial")
            shutil.rmtree(staging, ignore_errors=True)  # left by a run that was killed
            staging.mkdir()
            try:
                build(staging)
                staging.rename(target)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    return target
