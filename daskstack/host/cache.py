"""The user's cache of installed programs."""

import os
from pathlib import Path

# The file that marks a finished installation.
COMPLETE = ".complete"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "daskstack"


def installed(name: str) -> Path | None:
    prefix = cache_folder() / name
    return prefix if (prefix / COMPLETE).exists() else None
