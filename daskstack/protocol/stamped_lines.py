"""Log lines that begin with their time, as a kubelet gives them and as a local job's are written. Pure."""

import functools
import re
from datetime import datetime, timezone

MICROSECONDS = 10**6
_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[-+]\d\d:\d\d) ")


def write_line(microseconds: int, text: bytes) -> bytes:
    seconds, fraction = divmod(microseconds, MICROSECONDS)
    return b"%b.%06dZ %b\n" % (_format(seconds), fraction, text)


def read_line(line: bytes) -> tuple[int | None, str]:
    """The microseconds since the epoch, or None if the line has no time, and its text."""
    line = line.removesuffix(b"\n")
    if not (match := _STAMP.match(line)) or (seconds := _parse(match[1], match[3])) is None:
        return None, line.decode(errors="replace")
    fraction = int((match[2] or b"").ljust(6, b"0")[:6])
    return seconds * MICROSECONDS + fraction, line[match.end() :].decode(errors="replace")


def format_second(seconds: int) -> str:
    return f"{_format(seconds).decode()}Z"


@functools.lru_cache(maxsize=16)
def _format(seconds: int) -> bytes:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S").encode()


@functools.lru_cache(maxsize=16)
def _parse(second: bytes, zone: bytes) -> int | None:
    try:
        return int(datetime.fromisoformat((second + zone.replace(b"Z", b"+00:00")).decode()).timestamp())
    except ValueError:
        return None
