"""The lines of an attempt's log. Each has a later stamp than the last, so a stamp marks a place. Pure."""

import base64
import json
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import NamedTuple

from daskstack.protocol.job_records import LogLine
from daskstack.protocol.stamped_lines import MICROSECONDS, read_line

# A longer line is broken up.
LONGEST_LINE = 2**20
# How much of its log a record has, as text and then as it is stored.
TAIL_LINES, TAIL_CHARACTERS, _PACKED_TAIL = 100, 8 * 2**10, 4 * 2**10


class Line(NamedTuple):
    # In microseconds since the epoch.
    stamp: int
    text: str


class Batch(NamedTuple):
    lines: list[Line]
    # Whether lines before these are missing.
    is_cut: bool = False

    def after(self, stamp: int) -> "Batch":
        later = [line for line in self.lines if line.stamp > stamp]
        return Batch(later, self.is_cut and len(later) == len(self.lines))


def for_users(lines: Iterable[Line]) -> list[LogLine]:
    return [LogLine(line.stamp / MICROSECONDS, line.text) for line in lines]


class Splitter:
    """From bytes to lines, in bounded memory. Only a newline ends a line, and no carriage return."""

    def __init__(self, longest: int) -> None:
        self._longest, self._rest = longest, b""

    def feed(self, chunk: bytes) -> Iterator[tuple[bytes, bool]]:
        """Each piece, and whether its line ends there."""
        *whole, rest = (self._rest + chunk).split(b"\n")
        for line in whole:
            yield (yield from self._shorten(line)), True
        self._rest = yield from self._shorten(rest)

    def finish(self) -> Iterator[tuple[bytes, bool]]:
        rest, self._rest = self._rest, b""
        if rest:
            yield rest, True

    def _shorten(self, line: bytes) -> Generator[tuple[bytes, bool], None, bytes]:
        while len(line) > self._longest:
            # Not inside a character of UTF-8.
            places = range(self._longest, self._longest - 4, -1)
            cut = next((place for place in places if line[place] & 0xC0 != 0x80), self._longest)
            yield line[:cut], False
            line = line[cut:]
        return line


class LineReader:
    """Reads stamped lines, and gives those that are later than `after`."""

    def __init__(self, after: int) -> None:
        self._after, self._latest, self._is_inside_line = after, 0, False
        self._splitter = Splitter(LONGEST_LINE)

    def feed(self, chunk: bytes) -> list[Line]:
        return list(self._read(self._splitter.feed(chunk)))

    def finish(self) -> list[Line]:
        return list(self._read(self._splitter.finish()))

    def _read(self, pieces: Iterable[tuple[bytes, bool]]) -> Iterator[Line]:
        for piece, ends_line in pieces:
            stamp, text = (0, piece.decode(errors="replace")) if self._is_inside_line else read_line(piece)
            self._is_inside_line = not ends_line
            # A line without a stamp is the kubelet's own, on why it has no log.
            if stamp is not None:
                self._latest = max(stamp, self._latest + 1)
                if self._latest > self._after:
                    yield Line(self._latest, text)


def last_of(batch: Batch, count: int, characters: int) -> Batch:
    kept: list[Line] = []
    for line in reversed(batch.lines[-count:] if count > 0 else []):
        if len(line.text) > characters:
            if not kept and characters > 0:
                return Batch([line._replace(text=line.text[-characters:])], is_cut=True)
            break
        kept.append(line)
        characters -= len(line.text)
    return Batch(kept[::-1], batch.is_cut or len(kept) < len(batch.lines))


def pack_tail(batches: Mapping[int, Batch]) -> str:
    """The end of a job's log, from each attempt's by its position. Packed, since thousands stay in memory."""
    budget = TAIL_CHARACTERS
    while True:
        kept, count, characters = {}, TAIL_LINES, budget
        for position in sorted(batches, reverse=True):
            kept[position] = batch = last_of(batches[position], count, characters)
            if len(batch.lines) < len(batches[position].lines):
                break
            count -= len(batch.lines)
            characters -= sum(len(line.text) for line in batch.lines)
        packed = base64.b64encode(pack(kept)).decode()
        if len(packed) <= _PACKED_TAIL or not budget:
            return packed
        budget = budget * 2 // 3


def unpack_tail(packed: str) -> dict[int, Batch]:
    return unpack(base64.b64decode(packed)) if packed else {}


def pack(batches: Mapping[int, Batch]) -> bytes:
    return zlib.compress(json.dumps({"version": 1, "attempts": batches}, separators=(",", ":")).encode())


def unpack(packed: bytes) -> dict[int, Batch]:
    """Nothing, if it is damaged or of a later release."""
    try:
        data = json.loads(zlib.decompress(packed))
        attempts = data["attempts"].items() if data["version"] == 1 else ()
        batches = {
            int(key): Batch([Line(*line) for line in lines], is_cut) for key, (lines, is_cut) in attempts
        }
    except (zlib.error, ValueError, KeyError, TypeError):
        return {}
    return dict(sorted(batches.items()))
