"""The readers of sizes and durations, which a stack file shares with `daskstack.run`."""

from daskstack.protocol.quantities import (
    GIB,
    MIB,
    format_bytes,
    format_cores,
    parse_bytes,
    parse_cores,
    parse_disk,
    parse_memory,
    parse_seconds,
)

__all__ = [
    "GIB",
    "MIB",
    "format_bytes",
    "format_cores",
    "parse_bytes",
    "parse_cores",
    "parse_disk",
    "parse_memory",
    "parse_seconds",
]
