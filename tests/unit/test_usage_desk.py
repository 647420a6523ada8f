"""When usage is stored."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from daskstack.controller.journal import Journal
from daskstack.controller.local.file_store import FileStore
from daskstack.controller.usage import desk
from daskstack.controller.usage.days import Day
from daskstack.controller.usage.lives import Lives, Span
from daskstack.loops import first_to_end
from daskstack.protocol.units import Declaration, Shape


def test_a_pod_that_has_ended_is_stored_without_waiting_for_the_regular_save(tmp_path, monkeypatch):
    monkeypatch.setattr(desk, "SAVE_SECONDS", 3600)
    store, platform, now = FileStore(tmp_path), SimpleNamespace(lives=Lives()), time.time()
    usage = desk.UsageDesk(platform, store, SimpleNamespace(records=list))
    stored = Journal(store, desk.SHELF, Day, desk.DAYS_A_PAGE)

    async def end_a_pod_and_look():
        platform.lives.note("pod", Span(now - 9, now - 2), lambda: Declaration.of_group("m", Shape("cpu")))
        while not stored:
            await asyncio.sleep(0.01)
            await stored.load()

    async def run():
        await usage.start({})
        await asyncio.wait_for(first_to_end(usage.run(), end_a_pod_and_look()), 20)

    asyncio.run(run())
    assert sum(cell.seconds for day in stored.values() for cell in day.cells.values()) == pytest.approx(7)
