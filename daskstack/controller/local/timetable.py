"""A local stack's schedules: the files that Pulumi writes, and the runs that come due."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfoNotFoundError

from daskstack.controller.jobs.desk import JobDesk
from daskstack.controller.jobs.files import digests_of
from daskstack.controller.jobs.runner import RefusedError
from daskstack.controller.journal import Journal
from daskstack.controller.model import Model
from daskstack.controller.schedules.desk import ScheduleDesk
from daskstack.controller.schedules.rules import Run, due_run, latest_due
from daskstack.controller.store import Store
from daskstack.protocol.cron import parse_cron
from daskstack.protocol.job_records import Schedule
from daskstack.protocol.schedules import SCHEDULE_USER, missed_run, read_schedule, zone_of

logger = logging.getLogger(__name__)

_TICK_SECONDS = 1


@dataclass(frozen=True)
class Mark:
    """What a CronJob keeps in its status."""

    counted_from: float


class Timetable(ScheduleDesk):
    def __init__(
        self, folder: Path, store: Store, jobs: JobDesk, clock: Callable[[], float] = time.time
    ) -> None:
        super().__init__(jobs)
        self._folder, self._clock = folder, clock
        self._marks = Journal(store, "timetable", Mark, per_page=1000)
        # Each file as it was last read, with its time of change. None if it is unreadable.
        self._read: dict[str, tuple[float, Schedule | None]] = {}
        # The latest warning on each topic, so that none is logged every second.
        self._told: dict[str, str] = {}

    async def start(self, models: Mapping[str, Model]) -> None:
        await self._marks.load()

    async def run(self) -> None:
        while True:
            await self.step()
            await asyncio.sleep(_TICK_SECONDS - time.time() % _TICK_SECONDS)

    def schedules(self) -> dict[str, Schedule]:
        found = {}
        for path in self._folder.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):
                found[path.stem] = self._schedule_in(path)
        for name in self._marks.keys() - found.keys():
            del self._marks[name]
            self._read.pop(name, None)
        return {name: schedule for name, schedule in sorted(found.items()) if schedule}

    async def files(self, name: str) -> dict[str, bytes]:
        _, schedule = self._read[name]
        assert schedule is not None
        try:
            return {digest: (self._folder / digest).read_bytes() for digest in digests_of(schedule.job)}
        except OSError:
            raise RefusedError(f"The files of {schedule.name!r} are gone. Run `daskstack up`.") from None

    async def step(self) -> None:
        for name, schedule in self.schedules().items():
            now = self._clock()
            if missed := missed_run(schedule, now):
                when = datetime.fromtimestamp(missed, zone_of(schedule.timezone))
                self._warn(
                    f"{name} missed", f"{schedule.name} has missed its run of {when:%Y-%m-%d %H:%M %Z}"
                )
            if latest_due(schedule, now) is None:
                continue
            # A CronJob knows nothing of the runs that were started by hand.
            runs = {
                one.id: one.is_finished for one in self._jobs.records() if one.id.rpartition("-")[0] == name
            }
            try:
                if run := due_run(name, schedule, runs, now):
                    await self._start(name, schedule, run)
            except (RefusedError, OSError) as error:
                self._warn(name, f"Cannot start a run of {schedule.name}, will retry: {error}")
        await self._marks.save()

    async def _start(self, name: str, schedule: Schedule, run: Run) -> None:
        """The run comes before its mark, so a controller that is killed between the two loses nothing."""
        if not run.exists:
            files = await self.files(name)
            for earlier in run.replaces:
                await self._jobs.cancel(earlier, SCHEDULE_USER)
            await self._jobs.submit(run.id, schedule.job, files)
        self._marks[name] = Mark(run.due)

    def _schedule_in(self, path: Path) -> Schedule | None:
        name, changed = path.stem, path.stat().st_mtime
        if name not in self._read or self._read[name][0] != changed:
            try:
                self._read[name] = changed, _checked(read_schedule(path.read_bytes()))
            except (ValueError, ZoneInfoNotFoundError) as error:
                self._read[name] = changed, None
                logger.warning("Ignoring %s until the next `daskstack up`: %s", path, error)
        mark, schedule = self._marks.setdefault(name, Mark(changed)), self._read[name][1]
        return schedule and replace(schedule, counted_from=mark.counted_from)

    def _warn(self, topic: str, text: str) -> None:
        if self._told.get(topic) != text:
            self._told[topic] = text
            logger.warning("%s", text)


def _checked(schedule: Schedule) -> Schedule:
    """So that one which cannot be timed holds up no other."""
    parse_cron(schedule.cron)
    zone_of(schedule.timezone)
    return schedule
