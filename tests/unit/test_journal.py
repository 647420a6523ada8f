"""Records that outlive the controller."""

import asyncio
import gzip
import json
import random
from dataclasses import dataclass

import pytest

from daskstack.controller.journal import Journal
from daskstack.controller.local.file_store import FileStore


@dataclass(frozen=True)
class Note:
    text: str


class Flaky(FileStore):
    """Fails its next calls."""

    failures = 0

    def _maybe_fail(self):
        if self.failures:
            self.failures -= 1
            raise OSError("away")

    def read_all(self, shelf):
        self._maybe_fail()
        return super().read_all(shelf)

    async def write(self, shelf, name, content):
        self._maybe_fail()
        await super().write(shelf, name, content)


@pytest.fixture
def store(tmp_path):
    return Flaky(tmp_path / "store")


async def opened(store):
    journal = Journal(store, "notes", Note, per_page=3)
    await journal.load()
    return journal


@pytest.mark.parametrize("seed", range(5))
def test_what_was_saved_is_read_back_in_its_order(store, seed):
    async def check():
        rng, expected, journal = random.Random(seed), {}, await opened(store)
        for step in range(200):
            key, choice = str(rng.randrange(20)), rng.random()
            if choice < 0.5:
                journal[key] = expected[key] = Note(f"é\n{step}")
            elif choice < 0.85:
                assert journal.pop(key, None) == expected.pop(key, None)
            else:
                await journal.save()
                journal = await opened(store)
            assert list(journal.items()) == list(expected.items())
        journal.clear()
        await journal.save()
        assert [one async for one in store.read_all("notes")] == []

    asyncio.run(check())


def test_a_store_that_is_away_loses_nothing(store):
    async def check():
        journal = await opened(store)
        journal["a"], store.failures = Note("kept"), 1
        with pytest.raises(OSError, match="away"):
            await journal.save()
        await journal.save()
        store.failures = 2
        assert dict(await opened(store)) == {"a": Note("kept")}

    asyncio.run(check())


@pytest.mark.parametrize(
    "content",
    [b"", b"junk", gzip.compress(json.dumps({"version": 2, "records": {}}).encode())],
    ids=["empty", "junk", "newer"],
)
def test_a_page_that_cannot_be_read_is_never_overwritten(store, content, caplog):
    async def check():
        await store.write("notes", "1", content)
        journal = await opened(store)
        journal["a"] = Note("new")
        await journal.save()
        assert await store.read("notes", "1") == content
        assert dict(await opened(store)) == {"a": Note("new")}

    asyncio.run(check())
    assert "Leaving page 1 of the stored notes" in caplog.text
