"""Jobs on one machine. Each has a keeper, a process that is to it what Kubernetes is to a Job."""

import asyncio
import contextlib
import os
import shutil
import sys
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from daskstack.controller.jobs import outcomes
from daskstack.controller.jobs.files import SHELF
from daskstack.controller.jobs.lines import TAIL_CHARACTERS, Batch, LineReader
from daskstack.controller.jobs.runner import RefusedError, Runner
from daskstack.controller.local.file_store import FileStore
from daskstack.controller.local.job_folder import CALLER_PREFIX, JobFolder, Report
from daskstack.controller.platform import Platform
from daskstack.host.processes import Process
from daskstack.host.stack_folder import CONTROLLER, Recipe, StackFolder, inherited_variables
from daskstack.protocol import constants
from daskstack.protocol.job_manifest import file_name
from daskstack.protocol.job_records import Attempt, JobRecord, JobSpec
from daskstack.protocol.job_requests import LocalSetting
from daskstack.protocol.stamped_lines import read_line
from daskstack.protocol.units import scheduler_unit

_CHUNK = 64 * 2**10
_FOLLOW_SECONDS = 0.05
_LOST = "the process that kept it has gone, as when the machine restarts"


class LocalRunner(Runner):
    POLL_SECONDS = 0.1

    def __init__(self, folder: StackFolder, platform: Platform, store: FileStore) -> None:
        super().__init__()
        self._folder, self._platform, self._store = folder, platform, store
        self._keepers: dict[str, Process] = {}

    async def start(self) -> None:
        for job in self.jobs():
            folder = JobFolder(self._folder, job)
            if folder.read() is None:
                shutil.rmtree(folder.root, ignore_errors=True)  # a start that was cut short
            elif keeper := Process.find(folder.keeper):
                self._keepers[job] = keeper

    def jobs(self) -> list[str]:
        return [path.name for path in JobFolder.parent(self._folder).glob("[!.]*")]

    def describe(self, job: str) -> JobRecord | None:
        if (report := JobFolder(self._folder, job).read()) is None:
            return None
        return JobRecord(job, report.record.spec, report.record.created, image=report.record.image)

    async def launch(self, job: str, spec: JobSpec, items: Sequence[str], local: LocalSetting | None) -> None:
        shapes = (one.declaration.shape for one in self._platform.templates(spec.model))
        offered = [shape.gpus for shape in shapes if shape]
        if spec.gpus > max(offered, default=0):
            raise RefusedError(outcomes.no_gpus(spec, offered))
        unit = scheduler_unit(
            one for one in self._platform.units(spec.model) if not one.declaration.generation
        )
        if unit is None:
            raise RefusedError(f"The files of the model {spec.model!r} are gone. Run `daskstack up`.")
        folder, recipe = JobFolder(self._folder, job), Recipe.read(self._folder.units / f"{unit.name}.json")
        local = local or LocalSetting(recipe.folder, inherited_variables())
        theirs = {CALLER_PREFIX + name: value for name, value in local.variables.items()}
        origin = local.script or str(Path(local.folder, spec.script))
        archive = recipe.environment[constants.CODE_VARIABLE]
        try:
            folder.files.mkdir(parents=True)
            for position, item in enumerate(items):
                shutil.copyfile(self._store.path(SHELF, item), folder.files / file_name(position))
            folder.write(Report(JobRecord(job, spec, time.time(), image=recipe.command[0]), unit.name))
            self._keepers[job] = Process.start(
                folder.keeper,
                [sys.executable, archive, "job-keeper", str(self._folder.root), job, origin],
                inherited_variables() | theirs,
                local.folder,
                self._folder.log(CONTROLLER, CONTROLLER),
                notes={},
            )
        except (OSError, ValueError) as error:
            shutil.rmtree(folder.root, ignore_errors=True)
            folder.keeper.unlink(missing_ok=True)
            raise RefusedError(f"The job's process cannot start in {local.folder}: {error}.") from None

    def observe(self, record: JobRecord, now: float) -> JobRecord:
        # In this order, since a keeper reports and then exits.
        is_kept = record.id in self._keepers and self._keepers[record.id].is_running()
        report = JobFolder(self._folder, record.id).read()
        seen = report.record if report else record
        over = [one for one in record.attempts if one.ended is not None]
        seen = replace(seen, attempts=[*over, *seen.attempts[len(over) :]])
        return (
            seen if is_kept or seen.is_finished else outcomes.ended_from_outside(seen, "failed", _LOST, now)
        )

    async def stop(self, job: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            JobFolder(self._folder, job).stop.touch()

    async def release(self, job: str) -> None:
        if keeper := self._keepers.pop(job, None):
            keeper.kill()
        for record in self._folder.run.glob(f"{job}.*"):
            if attempt := Process.find(record):
                attempt.kill()
        shutil.rmtree(JobFolder(self._folder, job).files, ignore_errors=True)

    async def discard(self, record: JobRecord) -> None:
        await self.release(record.id)
        for log in self._folder.logs.glob(f"*/{record.id}.*.log"):
            log.unlink(missing_ok=True)
        shutil.rmtree(JobFolder(self._folder, record.id).root, ignore_errors=True)

    async def log(
        self, job: str, attempt: Attempt, after: int, *, follow: bool
    ) -> AsyncGenerator[Batch, None]:
        if (file := self._open(job, attempt)) is None:
            return
        with file:
            _seek_near(file, after)
            # Where a reading without `follow` ends, however fast the script prints.
            reader, size = LineReader(after), os.fstat(file.fileno()).st_size
            yield Batch([])
            while follow or file.tell() < size:
                if chunk := file.read(_CHUNK):
                    yield Batch(reader.feed(chunk))
                elif not follow:
                    return
                await asyncio.sleep(0 if chunk else _FOLLOW_SECONDS)

    async def end_of_log(self, job: str, attempt: Attempt) -> Batch:
        if (file := self._open(job, attempt)) is None:
            return Batch([], is_cut=attempt.started is not None)
        with file:
            start = file.seek(max(os.fstat(file.fileno()).st_size - _CHUNK - TAIL_CHARACTERS, 0))
            # A line that is cut short has no stamp, and is left out.
            return Batch(LineReader(0).feed(file.read(2 * _CHUNK)), is_cut=start > 0)

    def _open(self, job: str, attempt: Attempt) -> BinaryIO | None:
        report = JobFolder(self._folder, job).read()
        try:
            return self._folder.log(report.unit, attempt.instance).open("rb") if report else None
        except FileNotFoundError:
            return None


def _seek_near(file: BinaryIO, after: int) -> None:
    """To the start of a line that is shortly before the first one later than `after`."""
    low, high = 0, os.fstat(file.fileno()).st_size if after else 0
    while high - low > _CHUNK:
        middle = file.seek((low + high) // 2)
        start = middle + len(file.readline())
        stamp, _ = read_line(file.readline(100))
        if stamp is not None and stamp <= after:
            low = start
        else:
            high = middle
    file.seek(low)
