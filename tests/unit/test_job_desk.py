"""What the controller promises of jobs on any platform."""

import asyncio
import functools
import random

import pytest

from daskstack.controller.jobs import book, files, lines, starts
from daskstack.controller.jobs.lines import Batch, Line, LineReader
from daskstack.protocol.client_controller import NO_SUCH_MODEL
from daskstack.protocol.job_records import MOST_RETRIES, RECORD_SECONDS, WHOLE_LOG_SECONDS, JobRecord
from daskstack.protocol.job_requests import (
    NO_SUCH_JOB,
    CancelJob,
    FollowJob,
    GetJob,
    ListJobs,
    RetryJob,
    StartJob,
)
from daskstack.protocol.stamped_lines import write_line
from tests.unit.fake_jobs import NOW, Stack, digest, spec_of, texts


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), 60))

    return run


@pytest.fixture
def stack():
    return Stack()


async def finish(stack, job, status=0, at=NOW + 1000):
    stack.runner.end(job, status, "failed" if status else "succeeded", at)
    await (talk := stack.open(GetJob(job, follow=True))).outputs()
    while job not in stack.runner.released:
        await asyncio.sleep(0)
    return talk.report


@on_a_loop
async def test_a_start_is_stored_before_its_answer_and_a_repeat_starts_nothing(stack):
    archive = random.Random(1).randbytes(2_000_000)
    async with stack.controller():
        first, second = await asyncio.gather(*(stack.start("a", b"", archive) for _ in range(2)))
        assert first == second == JobRecord("a", spec_of(b"", archive), NOW)
        await stack.start("b", b"", archive)
    (_, items), _ = stack.runner.launched
    assert [len(stack.store.items[files.SHELF, one]) for one in items] == [0, 900_000, 900_000, 200_000]
    assert b"".join(stack.store.items[files.SHELF, one] for one in items) == archive
    assert stack.uploads == [b"", archive]
    stack.runner.jobs = list
    async with stack.controller() as desk:
        assert [one.id for one in desk.records()] == ["a", "b"]
        stack.models.clear()
        assert await stack.start("a", b"", archive) == first and len(stack.runner.launched) == 2


@on_a_loop
async def test_no_start_is_answered_while_the_store_is_away(stack):
    async with stack.controller():
        await stack.start("a")
        stack.store.is_away = True
        with pytest.raises(OSError, match="away"):
            await stack.start("b")
        stack.store.is_away = False
        assert (await stack.start("b")).id == "b"
    assert [job for job, _ in stack.runner.launched] == ["a", "b"]


@pytest.mark.parametrize(
    ("job", "keys", "words"),
    [
        ("../up", {}, "cannot be a job's id"),
        ("a", {"model": "other"}, NO_SUCH_MODEL),
        ("a", {"retries": MOST_RETRIES + 1}, "0 to 20 retries"),
        ("a", {"timeout": float("inf")}, "timeout must be"),
        ("a", {"memory": -1}, "No machine has"),
        ("a", {"arguments": ["x" * 20_000]}, "the limit is 16,384"),
        ("a", {"arguments": ["a\0"]}, "NUL"),
        ("a", {"script_digest": "../../x"}, "SHA-256"),
        ("a", {"script": b"#" * 900_001}, "over 900,000 bytes"),
    ],
)
@on_a_loop
async def test_a_bad_request_is_refused_and_leaves_nothing(stack, job, keys, words):
    async with stack.controller() as desk:
        assert words in await stack.start(job, **keys)
        assert not (desk.records() or stack.runner.launched or stack.store.shelf(files.SHELF))


@on_a_loop
async def test_a_file_that_is_not_its_digests_is_not_stored(stack):
    async with stack.controller():
        request = StartJob("a", spec_of(b"pass", b"right"))
        assert "does not match" in await stack.ask(
            request, {digest(b"pass"): b"pass", digest(b"right"): bytes(10**6)}
        )
        assert list(stack.store.shelf(files.SHELF).values()) == [b"pass"]


@on_a_loop
async def test_files_that_were_deleted_by_hand_are_sent_again(stack):
    async with stack.controller():
        await stack.start("a")
        del stack.store.items[files.SHELF, f"{digest(b'pass')}-0"]
        await stack.start("b")
    assert list(stack.store.shelf(files.SHELF).values()) == [b"pass"]


@on_a_loop
async def test_unfinished_jobs_are_limited_also_when_they_come_at_once(stack, monkeypatch):
    monkeypatch.setattr(starts, "MOST_UNFINISHED", 2)
    async with stack.controller():
        answers = await asyncio.gather(*map(stack.start, "abc"))
        assert "2 unfinished jobs" in answers[2]
        await finish(stack, "a")
        assert (await stack.start("c")).id == "c"


@on_a_loop
async def test_old_files_make_room_but_never_those_of_an_unfinished_job(stack, monkeypatch):
    monkeypatch.setattr(files, "MOST_FILE_BYTES", 25)
    async with stack.controller():
        for job in "ab":
            await stack.start(job, job.encode() * 10)
        assert "unfinished jobs fill" in await stack.start("c", b"c" * 10)
        await finish(stack, "b")
        await stack.start("c", b"c" * 10)
        assert sorted(stack.store.shelf(files.SHELF).values()) == [b"a" * 10, b"c" * 10]
        assert "code of b are no longer kept" in await stack.ask(RetryJob("d", "b", "bob"))
        again = await stack.ask(RetryJob("d", "a", "bob"))
    assert again.spec == spec_of(b"a" * 10, user="bob", retry_of="a")
    assert stack.runner.launched[-1][1] == stack.runner.launched[0][1]


@on_a_loop
async def test_a_run_that_came_and_went_unseen_is_recorded_and_can_be_retried(stack):
    runner = stack.runner
    runner.truth["nightly-1"] = JobRecord("nightly-1", spec_of(b"old", schedule="nightly"), NOW)
    runner.maps["nightly-1/script"] = b"old"
    runner.begin("nightly-1")
    runner.print("nightly-1", "boom")
    async with stack.controller():
        record = await finish(stack, "nightly-1", 3)
        assert (record.state, record.exit_status, [one.text for one in record.log]) == ("failed", 3, ["boom"])
        runner.maps.clear()
        again = await stack.ask(RetryJob("b", "nightly-1", "bob"))
    assert (again.spec.name, again.spec.schedule, again.spec.retry_of) == ("nightly", "", "nightly-1")
    assert stack.store.items[files.SHELF, runner.launched[0][1][0]] == b"old"


@on_a_loop
async def test_a_cancel_names_who_asked_and_outlives_the_controller(stack, monkeypatch):
    stopping = asyncio.Event()

    async def hang(job):
        stopping.set()
        await asyncio.Event().wait()

    async with stack.controller():
        await stack.start("a")
        stack.runner.begin("a")
        with monkeypatch.context() as patch:
            patch.setattr(stack.runner, "stop", hang)
            stack.open(CancelJob("a", "bob"))
            await stopping.wait()
    async with stack.controller():
        record = await stack.ask(CancelJob("a", "eve"))
        assert (record.state, record.exit_status, record.reason) == ("cancelled", 143, "bob cancelled it")
        await stack.start("b")
        stack.runner.end("b", 0, "succeeded")
        assert (await stack.ask(CancelJob("b", "eve"))).state == "succeeded"


@on_a_loop
async def test_a_follower_gets_each_line_of_each_attempt_once_through_a_restart(stack):
    runner = stack.runner
    async with stack.controller():
        await stack.start("a", retries=2)
        talk = stack.open(FollowJob("a"))
        runner.begin("a")
        runner.print("a", "one", "two")
        first = await talk.outputs("two")
    runner.print("a", "three")
    runner.end("a", 1, "pending")
    runner.begin("a")
    runner.print("a", "four")
    async with stack.controller():
        talk = stack.open(FollowJob("a", cursor=first[-1].cursor))
        second = await talk.outputs("four")
        runner.print("a", "five")
        runner.end("a", 0, "succeeded")
        outputs = [*first, *second, *await talk.outputs()]
        assert (
            texts(outputs) == [one.text for one in talk.report.log] == ["one", "two", "three", "four", "five"]
        )
        assert not any(one.is_cut for one in outputs)
        assert "no place" in await stack.ask(FollowJob("a", cursor="-1:x"))


@on_a_loop
async def test_an_old_job_keeps_the_end_of_its_log_and_an_older_one_goes_with_its_files(stack):
    async with stack.controller() as desk:
        await stack.start("a")
        await stack.start("waits", b"other")
        stack.runner.begin("a")
        stack.runner.print("a", *map(str, range(150)))
        await finish(stack, "a")
        await desk._book.tidy(NOW + WHOLE_LOG_SECONDS)
        assert len(texts(await stack.open(FollowJob("a", follow=False)).outputs())) == 150
        await desk._book.tidy(NOW + WHOLE_LOG_SECONDS + 1001)
    assert stack.runner.jobs() == ["waits"]
    async with stack.controller() as desk:
        (end,) = await stack.open(FollowJob("a")).outputs()
        assert end.is_cut and texts([end]) == list(map(str, range(50, 150)))
        (recent,) = await stack.open(FollowJob("a", since=NOW + 148)).outputs()
        assert not recent.is_cut and [(one.time, one.text) for one in recent.lines] == [
            (NOW + 148, "148"),
            (NOW + 149, "149"),
        ]
        assert [(one.id, one.log) for one in (await stack.ask(ListJobs())).jobs] == [("a", []), ("waits", [])]
        assert [one.id for one in (await stack.ask(ListJobs(NOW + 1001))).jobs] == ["waits"]
        await desk._book.tidy(NOW + RECORD_SECONDS + 1001)
    async with stack.controller():
        assert await stack.ask(GetJob("a")) == NO_SUCH_JOB
    assert list(stack.store.shelf(files.SHELF).values()) == [b"other"]


def test_beyond_a_count_those_that_ended_first_go():
    ended = {"long": 30, "short": 10, "middle": 20}
    records = [JobRecord(job, spec_of(), 0, "failed", ended=at) for job, at in ended.items()]
    assert [one.id for one in book.beyond(records, 2, 100, 50)] == ["short"]


@on_a_loop
async def test_a_client_is_listed_and_shown_but_not_cancelled(stack):
    client = JobRecord("client-1", spec_of(), NOW - 1, "running", kind="client")
    async with stack.controller() as desk:
        desk.clients = lambda: [client]
        started = await stack.start("job-12345")
        assert (await stack.ask(ListJobs())).jobs == [client, started]
        assert await stack.ask(GetJob("client-1")) == client
        assert "is a client" in await stack.ask(CancelJob("client-1", "bob"))
        assert (await stack.open(GetJob("job-12354")).hear()).known == ["job-12345"]


@pytest.mark.parametrize("seed", range(5))
def test_lines_are_the_same_however_the_bytes_arrive_and_wherever_a_reading_resumes(seed, monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LINE", 60)
    rng = random.Random(seed)
    written = ["".join(rng.choices("a \r\x0cé€", k=rng.randrange(80))) for _ in range(50)]
    # Equal stamps, and ones that go back, as between stdout and stderr.
    data = b"".join(write_line(NOW * 10**6 + rng.randrange(9), text.encode()) for text in written)[:-1]

    def read(after):
        reader, cuts = LineReader(after), sorted(rng.sample(range(len(data)), 40))
        chunks = (data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
        return [*(line for chunk in chunks for line in reader.feed(chunk)), *reader.finish()]

    whole = read(0)
    assert "".join(one.text for one in whole) == "".join(written)
    assert all(read(whole[place].stamp) == whole[place + 1 :] for place in range(0, len(whole), 7))


def test_a_tail_is_bounded_also_when_it_does_not_compress():
    rng = random.Random(1)
    noise = Batch(
        [Line(number, "".join(map(chr, rng.sample(range(0x4E00, 0x9000), 70)))) for number in range(99)]
    )
    packed = lines.pack_tail({0: noise, 1: noise})
    ((position, kept),) = lines.unpack_tail(packed).items()
    assert len(packed) <= 4096 and position == 1 and kept.is_cut
    assert len(kept.lines) > 5 and kept.lines == noise.lines[-len(kept.lines) :]
    (one,) = lines.unpack_tail(lines.pack_tail({0: Batch([Line(1, "x" * 10**5 + "end")])}))[0].lines
    assert one.text == "x" * 8189 + "end"
