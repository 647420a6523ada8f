"""Sizes, CPU counts and durations, as people type them."""

import math
import re
from decimal import Decimal

MIB = 2**20
GIB = 2**30
_SMALLEST_SIZE = 32 * MIB
_RAISE_IT = f"Give a unit and at least {_SMALLEST_SIZE // MIB}Mi"
_LARGEST_MEMORY = 64 * 2**40
_LARGEST_DISK = 256 * 2**40
_MOST_CORES = 2048
_LONGEST_SECONDS = 100 * 365 * 86400
_LONGEST_TEXT = 64

_NUMBER = r"(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?"
_QUANTITY = re.compile(rf"\+?({_NUMBER})\s*([A-Za-z]*)")
_BYTES = {"": 1, "b": 1} | {
    prefix + binary + byte: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for binary, base in (("", 1000), ("i", 1024))
    for byte in ("", "b")
}
_SECONDS = {
    unit: Decimal(seconds)
    for seconds, units in {
        "0.001": "ms",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hrs hour hours",
        "86400": "d day days",
        "604800": "w week weeks",
        "31536000": "y year years",
    }.items()
    for unit in units.split()
}


def _split(value: object, expected: str) -> tuple[Decimal, str]:
    is_scalar = isinstance(value, str | int | float) and not isinstance(value, bool)
    match = _QUANTITY.fullmatch(str(value).strip()) if is_scalar and len(str(value)) < _LONGEST_TEXT else None
    if not match:
        raise ValueError(f"{value!r:.60} is not {expected}.")
    return Decimal(match[1]), match[2]


def parse_bytes(value: object) -> int:
    """Read `4G`, `4GB`, `4Gi`, `4 GiB` or `70e9` as a number of bytes."""
    expected = "a size. Write it like 4Gi, 4GB or 70e9"
    number, unit = _split(value, expected)
    if unit == "m":
        raise ValueError(f"to Kubernetes, {value} is thousandths of a byte. Write {number}Mi or {number}M.")
    if unit.lower() not in _BYTES:
        raise ValueError(f"{value!r} is not {expected}.")
    return int(number * _BYTES[unit.lower()])


def parse_memory(value: object) -> int:
    """Read a size in which a Python process could run, on a machine that exists."""
    size = parse_bytes(value)
    if size < _SMALLEST_SIZE:
        raise ValueError(f"{value} is {size} bytes, too little to start Python. {_RAISE_IT}, like 4Gi.")
    if size > _LARGEST_MEMORY:
        raise ValueError(f"{value} is more memory than any machine has. Check the unit.")
    return size


def parse_disk(value: object) -> int:
    size = parse_bytes(value)
    if size < _SMALLEST_SIZE:
        raise ValueError(f"{value} is {size} bytes, too little for a worker's log. {_RAISE_IT}, like 50Gi.")
    if size > _LARGEST_DISK:
        raise ValueError(f"{value} is more disk than any node has. Check the unit.")
    return size


def parse_cores(value: object, most: float = _MOST_CORES) -> float:
    """Read `2`, `1.5` or `500m` as a number of cores."""
    expected = "a number of cores. Write it like 2, 1.5 or 500m"
    number, unit = _split(value, expected)
    if unit not in ("", "m"):
        raise ValueError(f"{value!r} is not {expected}.")
    millicores = number if unit else number * 1000
    if millicores < 1:
        raise ValueError(f"{value} is no CPU at all. Ask for 1m or more.")
    if millicores > most * 1000:
        raise ValueError(f"{value} is more cores than any machine has. For thousandths, write {number}m.")
    return round(millicores) / 1000


def parse_seconds(value: object) -> float:
    """Read `90s`, `30m`, `1h30m` or a bare number of seconds. `never` is infinity."""
    if value == math.inf or (isinstance(value, str) and value.strip().lower() in ("never", ".inf")):
        return math.inf
    expected = "a duration. Write it like 90s, 30m, 1h30m or never"
    if isinstance(value, str) and re.search(r"[0-9]\s*M(?![A-Za-z])", value):
        raise ValueError(
            f"in {value!r:.60}, M could be minutes or months. Write m for minutes, or days: 30d."
        )
    is_text = isinstance(value, str) and len(value) < _LONGEST_TEXT
    parts = re.split(r"(?<=[a-df-z])\s*(?=[0-9])", str(value).lower()) if is_text else [value]
    total = Decimal(0)
    for part in parts:
        number, unit = _split(part, expected)
        if unit not in _SECONDS and (unit or len(parts) > 1):
            raise ValueError(f"{value!r:.60} is not {expected}.")
        total += number * _SECONDS[unit or "s"]
    if total > _LONGEST_SECONDS:
        raise ValueError(f"{value!r:.60} is over a hundred years. Check the unit, or write never.")
    return float(total)


def format_bytes(size: int) -> str:
    """Write a size exactly, and as Kubernetes itself would, so that a refresh finds no difference."""
    base, suffixes = (1024, ["", "Ki", "Mi", "Gi", "Ti"]) if size % MIB == 0 else (1000, ["", *"kMGT"])
    power = max(power for power in range(len(suffixes)) if size % base**power == 0)
    return f"{size // base**power}{suffixes[power]}"


def format_cores(cores: float) -> str:
    millicores = round(cores * 1000)
    return f"{millicores}m" if millicores % 1000 else str(millicores // 1000)
