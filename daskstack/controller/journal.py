"""Records by key, held in memory and stored in pages, so that one change rewrites one small item."""

import asyncio
import gzip
import json
import logging
import zlib
from collections.abc import Iterator, MutableMapping
from typing import Any, Generic, NoReturn, TypeVar

from daskstack.controller.store import Store
from daskstack.loops import Backoff
from daskstack.protocol.messages import from_data, to_data

logger = logging.getLogger(__name__)

FORMAT = 1
_LONGEST_RETRY_SECONDS = 5

T = TypeVar("T")


class Journal(MutableMapping[str, T], Generic[T]):
    """The records are dataclasses. `per_page` of the largest must fit one item of the store."""

    def __init__(self, store: Store, shelf: str, kind: type[T], per_page: int) -> None:
        self._store, self._shelf, self._kind, self._per_page = store, shelf, kind, per_page
        self._pages: dict[int, dict[str, T]] = {}
        self._page_of: dict[str, int] = {}
        self._newest = 0
        self._unsaved: set[int] = set()
        self._saving = asyncio.Lock()

    def __getitem__(self, key: str) -> T:
        return self._pages[self._page_of[key]][key]

    def __setitem__(self, key: str, record: T) -> None:
        if key not in self._page_of:
            if not 0 < len(self._pages.get(self._newest, ())) < self._per_page:
                self._newest += 1
            self._page_of[key] = self._newest
        page = self._pages.setdefault(self._page_of[key], {})
        if page.get(key) != record:
            page[key] = record
            self._unsaved.add(self._page_of[key])

    def __delitem__(self, key: str) -> None:
        number = self._page_of.pop(key)
        del self._pages[number][key]
        if not self._pages[number]:
            del self._pages[number]
        self._unsaved.add(number)

    def __iter__(self) -> Iterator[str]:
        """In the order in which they were added."""
        return iter(self._page_of)

    def __len__(self) -> int:
        return len(self._page_of)

    async def load(self) -> None:
        """Waits for a store that is away, since a journal that began empty would overwrite its pages."""
        backoff = Backoff(0.1, _LONGEST_RETRY_SECONDS)
        while True:
            try:
                stored = {name: content async for name, content in self._store.read_all(self._shelf)}
                break
            except OSError as error:
                logger.warning("Cannot read the stored %s, will retry: %s", self._shelf, error)
                await backoff.wait()
        for number in sorted(map(int, filter(str.isdecimal, stored))):
            self._newest = number
            try:
                page = self._read(stored.pop(str(number)))
            except (OSError, EOFError, zlib.error, ValueError) as error:
                logger.warning("Leaving page %d of the stored %s as it is: %s", number, self._shelf, error)
                continue
            # A key stands twice if a controller was killed while it moved to a later page.
            for key in page.keys() & self._page_of.keys():
                del self[key]
            self._pages[number] = page
            self._page_of |= dict.fromkeys(page, number)

    async def save(self) -> None:
        """Returns once every change so far is stored. What an OSError leaves unsaved goes with the next."""
        async with self._saving:
            for number in sorted(self._unsaved, reverse=True):
                self._unsaved.discard(number)
                try:
                    await self._write(number)
                except BaseException:
                    self._unsaved.add(number)
                    raise

    async def keep_saving(self, seconds: float) -> NoReturn:
        while True:
            await asyncio.sleep(seconds)
            try:
                await self.save()
            except OSError as error:
                logger.warning("Cannot store the %s, will retry: %s", self._shelf, error)

    async def _write(self, number: int) -> None:
        if number not in self._pages:
            await self._store.delete(self._shelf, str(number))
            return
        text = json.dumps({"version": FORMAT, "records": to_data(self._pages[number])}, separators=(",", ":"))
        await self._store.write(self._shelf, str(number), gzip.compress(text.encode(), compresslevel=3))

    def _read(self, content: bytes) -> dict[str, T]:
        data = json.loads(gzip.decompress(content))
        if not isinstance(data, dict) or data.get("version") != FORMAT:
            raise ValueError(f"it is not of version {FORMAT}")
        records = from_data(dict[str, Any], data.get("records"))
        return {key: from_data(self._kind, record) for key, record in records.items()}
