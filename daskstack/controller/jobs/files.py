"""Jobs' scripts and archives of code: each stored once under its SHA-256, in parts."""

import asyncio
import contextlib
import hashlib
import re
import time
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from daskstack.controller.jobs.runner import RefusedError
from daskstack.controller.journal import Journal
from daskstack.controller.store import LARGEST_ITEM, Store
from daskstack.protocol.job_records import (
    LARGEST_ARCHIVE,
    LARGEST_SCRIPT,
    MOST_FILE_BYTES,
    MOST_FILES,
    JobSpec,
)

SHELF = "job-files"
_UPLOADS_AT_ONCE = 8

# Gives the content of the file with this digest.
Source = Callable[[str], AsyncIterator[bytes]]


class UnavailableError(RefusedError):
    """A source does not have the file that a digest names."""


@dataclass(frozen=True)
class StoredFile:
    # When a job last started from it.
    used: float
    # Listed before it is written, so that a controller which is killed meanwhile leaves no unknown part.
    parts: int = 0
    size: int = 0
    is_whole: bool = False


def digests_of(spec: JobSpec) -> list[str]:
    return [spec.script_digest, spec.archive_digest] if spec.archive_digest else [spec.script_digest]


class Files:
    def __init__(self, store: Store, in_use: Callable[[], Collection[str]]) -> None:
        """`in_use` gives the digests that unfinished jobs need."""
        self._store, self._in_use = store, in_use
        self.index = Journal(store, "job-file-index", StoredFile, per_page=MOST_FILES)
        self._held: Counter[str] = Counter()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._uploads = asyncio.Semaphore(_UPLOADS_AT_ONCE)

    def items(self, spec: JobSpec) -> list[str]:
        return [item for digest in digests_of(spec) for item in self._items(digest)]

    @contextlib.contextmanager
    def held(self, digests: Collection[str]) -> Iterator[None]:
        """Keeps files from being dropped, while a job that needs them has no record yet."""
        self._held += Counter(digests)
        try:
            yield
        finally:
            self._held -= Counter(digests)

    async def ensure(self, spec: JobSpec, source: Source) -> None:
        """Reads only the files that are not stored. Raises RefusedError, and leaves no part of a file."""
        for digest, largest in zip(digests_of(spec), (LARGEST_SCRIPT, LARGEST_ARCHIVE), strict=False):
            if not re.fullmatch("[0-9a-f]{64}", digest):
                raise UnavailableError("The job's files are not named by their SHA-256.")
            await self._ensure(digest, largest, source)

    async def _ensure(self, digest: str, largest: int, source: Source) -> None:
        async with self._lock(digest):
            if (stored := self.index.get(digest)) and stored.is_whole and await self._is_there(digest):
                self.index[digest] = replace(stored, used=time.time())
                return
            await self._drop(digest)
            try:
                async with self._uploads:
                    await self._add(digest, largest, source(digest))
            except Exception:
                with contextlib.suppress(OSError):
                    await self._drop(digest)
                raise

    async def keep_only(self, wanted: Collection[str]) -> None:
        await self._drop_spare(
            [one for one, file in self.index.items() if one not in wanted or not file.is_whole]
        )

    async def _is_there(self, digest: str) -> bool:
        """Somebody may have deleted the items by hand, and no job of this code would start again."""
        return await self._store.read(SHELF, self._items(digest)[-1]) is not None

    async def _add(self, digest: str, largest: int, chunks: AsyncIterator[bytes]) -> None:
        self.index[digest] = StoredFile(time.time())
        waiting, size, hashed = bytearray(), 0, hashlib.sha256()
        async for chunk in chunks:
            size += len(chunk)
            if size > largest:
                raise RefusedError(f"A file of the job is over {largest:,} bytes. Put its bulk in the image.")
            hashed.update(chunk)
            waiting += chunk
            while len(waiting) > LARGEST_ITEM:
                await self._write_part(digest, bytes(waiting[:LARGEST_ITEM]))
                del waiting[:LARGEST_ITEM]
        if hashed.hexdigest() != digest:
            raise UnavailableError("A file of the job does not match its digest. Start the job again.")
        await self._write_part(digest, bytes(waiting))
        self.index[digest] = replace(self.index[digest], is_whole=True)
        await self.index.save()

    async def _write_part(self, digest: str, content: bytes) -> None:
        file = self.index[digest]
        self.index[digest] = replace(file, parts=file.parts + 1, size=file.size + len(content))
        await self._make_room()
        await self.index.save()
        await self._store.write(SHELF, self._items(digest)[-1], content)

    async def _make_room(self) -> None:
        def is_full() -> bool:
            return (
                len(self.index) > MOST_FILES or sum(one.size for one in self.index.values()) > MOST_FILE_BYTES
            )

        if is_full():
            oldest_first = sorted(self.index, key=lambda digest: self.index[digest].used)
            await self._drop_spare(digest for digest in oldest_first if is_full())
        if is_full():
            raise RefusedError(
                f"The scripts and code of unfinished jobs fill the {MOST_FILE_BYTES // 2**20} MiB that the "
                "stack keeps for them. Wait for some, cancel some, or send less with --code."
            )

    async def _drop_spare(self, digests: Iterable[str]) -> None:
        for digest in digests:
            lock = self._lock(digest)
            if not (digest in self._held or lock.locked() or digest in self._in_use()):
                async with lock:
                    await self._drop(digest)

    async def _drop(self, digest: str) -> None:
        if file := self.index.get(digest):
            self.index[digest] = replace(file, is_whole=False)
            # The last first, which is the one that `_is_there` looks for.
            for item in reversed(self._items(digest)):
                await self._store.delete(SHELF, item)
            del self.index[digest]

    def _items(self, digest: str) -> list[str]:
        return [f"{digest}-{number}" for number in range(self.index[digest].parts)]

    def _lock(self, digest: str) -> asyncio.Lock:
        return self._locks.setdefault(digest, asyncio.Lock())
