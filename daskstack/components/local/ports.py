"""Ports that a stack keeps while its schedulers sleep, and so do not listen."""

import contextlib
import random
import socket
from pathlib import Path

from daskstack.errors import ToolError
from daskstack.host.cache import cache_folder

LOOPBACK = "127.0.0.1"
# Below the range from which systems pick the ports of outgoing connections.
_PORTS = range(20000, 32000)
_TRIES = 200


def reserve(folder: Path, ports: range = _PORTS) -> int:
    """A free port that none of this user's stacks holds. It is held while its file in `folder` exists."""
    for port in random.SystemRandom().sample(ports, min(len(ports), _TRIES)):
        if is_free(port) and _claim(folder / str(port)):
            return port
    raise ToolError(f"No port between {ports.start} and {ports.stop} is free on {LOOPBACK}.")


def release(folder: Path, port: int) -> None:
    record = folder / str(port)
    record.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        _drop_if_abandoned(_notice_of(record))


def is_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def _claim(record: Path) -> bool:
    try:
        record.touch(exist_ok=False)
    except FileExistsError:
        return False
    notice = _notice_of(record)
    try:
        notice.parent.mkdir(parents=True, exist_ok=True)
        _drop_if_abandoned(notice)
        notice.symlink_to(record)
    except FileExistsError:
        record.unlink()
        return False
    except OSError:
        pass  # a cache that cannot be written only makes a clash possible
    return True


def _notice_of(record: Path) -> Path:
    """A link where other stacks look. It dangles once the stack's folder is gone, however that went."""
    return cache_folder() / "ports" / record.name


def _drop_if_abandoned(notice: Path) -> None:
    if notice.is_symlink() and not notice.exists():
        notice.unlink(missing_ok=True)
