"""The jobs' desk on a store in memory, with a runner that does what a test says."""

import asyncio
import base64
import contextlib
import hashlib
import json
from dataclasses import replace
from types import SimpleNamespace

from daskstack.controller.jobs.desk import JobDesk
from daskstack.controller.jobs.lines import Batch, Line
from daskstack.controller.jobs.runner import Runner
from daskstack.controller.store import LARGEST_ITEM, Store
from daskstack.loops import cancel
from daskstack.protocol.client_controller import Refusal
from daskstack.protocol.job_records import Attempt, JobRecord, JobSpec
from daskstack.protocol.job_requests import PART_BYTES, FilePart, JobOutput, JobReport, NeedFile, StartJob
from daskstack.protocol.messages import decode, encode

NOW = 1_800_000_000


def digest(content):
    return hashlib.sha256(content).hexdigest()


def spec_of(script=b"pass", archive=b"", **keys):
    digests = {"script_digest": digest(script), "archive_digest": digest(archive) if archive else ""}
    return JobSpec(**{"model": "model", "script": "job.py", "user": "ann"} | digests | keys)


class MemoryStore(Store):
    def __init__(self):
        self.items, self.is_away = {}, False

    def shelf(self, shelf):
        return {name: content for (one, name), content in self.items.items() if one == shelf}

    async def read_all(self, shelf):
        for item in self.shelf(shelf).items():
            yield item

    async def read(self, shelf, name):
        return self.items.get((shelf, name))

    async def write(self, shelf, name, content):
        assert len(content) <= LARGEST_ITEM
        await asyncio.sleep(0)
        if self.is_away:
            raise OSError("the store is away")
        self.items[shelf, name] = content

    async def delete(self, shelf, name):
        self.items.pop((shelf, name), None)


class FakeRunner(Runner):
    def __init__(self):
        super().__init__()
        self.truth, self.logs, self.launched, self.released, self.maps = {}, {}, [], [], {}

    def change(self, job, **changes):
        self.truth[job] = replace(self.truth[job], **changes)
        self.on_change(job)

    def begin(self, job):
        attempts = self.truth[job].attempts
        self.logs[instance := f"{job}.{len(attempts) + 1}"] = []
        self.change(job, state="running", attempts=[*attempts, Attempt(instance, NOW)])

    def print(self, job, *texts):
        log = self.logs[self.truth[job].attempts[-1].instance]
        log += [Line((NOW + len(log) + number) * 10**6, text) for number, text in enumerate(texts)]

    def end(self, job, status, state, at=NOW + 1000):
        attempts = self.truth[job].attempts
        attempts = [*attempts[:-1], *(replace(one, ended=at, exit_status=status) for one in attempts[-1:])]
        self.change(
            job, state=state, attempts=attempts, exit_status=status, ended=None if state == "pending" else at
        )

    async def start(self):
        pass

    def jobs(self):
        return list(self.truth)

    def describe(self, job):
        return JobRecord(job, self.truth[job].spec, NOW) if job in self.truth else None

    async def launch(self, job, spec, items, local):
        await asyncio.sleep(0)
        self.launched.append((job, items))
        self.truth[job] = JobRecord(job, spec, NOW)

    def observe(self, record, now):
        return self.truth[record.id]

    async def stop(self, job):
        if not self.truth[job].is_finished:
            self.end(job, 143, "failed")

    async def release(self, job):
        self.released.append(job)

    async def discard(self, record):
        del self.truth[record.id]
        for attempt in record.attempts:
            del self.logs[attempt.instance]

    async def log(self, job, attempt, after, *, follow):
        while attempt.instance in self.logs:
            yield (batch := Batch(self.logs[attempt.instance]).after(after))
            if not follow:
                return
            after = batch.lines[-1].stamp if batch.lines else after
            await asyncio.sleep(0)

    async def end_of_log(self, job, attempt):
        return Batch(self.logs[attempt.instance])

    def origins(self, job):
        return [f"{job}/script"] if self.truth[job].spec.schedule else []

    async def read_origin(self, origin):
        return self.maps.get(origin)


class Conversation:
    """One request. It is the desk's channel, and the client's end of it."""

    def __init__(self, desk, request):
        self.inbox, self._sent = asyncio.Queue(), asyncio.Queue()
        self.task = asyncio.create_task(desk.answer(self, request))

    async def send(self, message):
        self._sent.put_nowait(decode(json.loads(json.dumps(encode(message))), type(message)))

    async def receive(self, *kinds):
        return await self.inbox.get()

    async def hear(self):
        hearing = asyncio.create_task(self._sent.get())
        await asyncio.wait([hearing, self.task], timeout=30, return_when=asyncio.FIRST_COMPLETED)
        if not hearing.done():
            hearing.cancel()
            self.task.result()
        return await hearing

    async def outputs(self, last_line=None):
        """Up to that line, or else to the final report, which is then `self.report`."""
        found = []
        while True:
            message = await self.hear()
            if isinstance(message, JobOutput):
                found.append(message)
                if last_line in texts([message]):
                    return found
            elif message.job.is_finished:
                self.report = message.job
                return found


def texts(outputs):
    return [line.text for output in outputs for line in output.lines]


class Stack:
    """Outlives its desks, as a cluster does."""

    def __init__(self):
        self.store, self.runner, self.uploads = MemoryStore(), FakeRunner(), []
        self.models = {"model": SimpleNamespace(declared=True)}

    @contextlib.asynccontextmanager
    async def controller(self):
        """It ends as though it were killed, without a last save."""
        before, self.desk = asyncio.all_tasks(), JobDesk(self.store, self.runner)
        await self.desk.start(self.models)
        try:
            yield self.desk
        finally:
            self.runner.on_change = lambda job: None
            await cancel(*(asyncio.all_tasks() - before))

    def open(self, request):
        return Conversation(self.desk, request)

    async def ask(self, request, files=None):
        """The record, or the refusal's text, or any other answer."""
        talk = self.open(request)
        while isinstance(answer := await talk.hear(), NeedFile):
            self.uploads.append(content := files[answer.digest])
            for start in range(0, len(content) or 1, PART_BYTES):
                part = base64.b64encode(content[start : start + PART_BYTES]).decode()
                talk.inbox.put_nowait(FilePart(part, start + PART_BYTES >= len(content)))
        return (
            answer.job
            if isinstance(answer, JobReport)
            else answer.error
            if isinstance(answer, Refusal)
            else answer
        )

    async def start(self, job, script=b"pass", archive=b"", **keys):
        files = {digest(one): one for one in (script, archive)}
        return await self.ask(StartJob(job, spec_of(script, archive, **keys)), files)
