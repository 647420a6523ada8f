"""A pod's log, from a server that breaks off, and loses the pod."""

import asyncio
import contextlib
import random

import pytest

from daskstack.controller.kubernetes import job_logs, streams
from daskstack.controller.kubernetes.api import Api
from daskstack.controller.kubernetes.job_logs import JobLogs
from daskstack.protocol.stamped_lines import write_line
from tests.unit.fake_jobs import NOW, MemoryStore
from tests.unit.test_job_desk import on_a_loop

LOG = b"".join(write_line((NOW + number) * 10**6, b"line %d" % number) for number in range(10))
LINES = [f"line {number}" for number in range(10)]
GONE = b"HTTP/1.1 404 Not Found\r\n\r\n"


def answer(body, *, is_whole=True):
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:5], body[5:]))
    return b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n" * is_whole


@contextlib.asynccontextmanager
async def served(tmp_path, *answers):
    """The last answer is repeated. Yields a maker of `JobLogs` on one store, and the requests."""
    script, requests, store = list(answers), asyncio.Queue(), MemoryStore()

    async def serve(reader, writer):
        requests.put_nowait(await reader.readuntil(b"\r\n\r\n"))
        writer.write(script.pop(0) if script[1:] else script[0])
        writer.close()

    (tmp_path / "token").write_text("token")
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        api = Api(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", "dask", tmp_path / "token", None)
        yield lambda: JobLogs(api, store), requests


@on_a_loop
async def test_a_stream_that_breaks_off_gives_no_half_line_and_resumes_after_the_last(tmp_path):
    async with served(tmp_path, answer(LOG[:-3], is_whole=False), answer(LOG)) as (logs, requests):
        seen = []
        with pytest.raises(ConnectionError):
            async for batch in logs().read("pod", 0, follow=True, has_pod=True):
                seen += batch.lines
        async for batch in logs().read("pod", seen[-1].stamp, follow=True, has_pod=True):
            seen += batch.lines
    assert [one.text for one in seen] == LINES
    assert [b"sinceTime=2027-01-15T08%3A00%3A07Z" in requests.get_nowait() for _ in range(2)] == [False, True]


@pytest.mark.parametrize("later", [GONE, answer(b"unable to retrieve container logs for containerd://1")])
@on_a_loop
async def test_the_end_of_a_log_outlives_its_pod_and_the_controller(tmp_path, monkeypatch, later):
    monkeypatch.setattr(job_logs, "KEPT_BYTES", 3 * len(LOG) // 10)
    async with served(tmp_path, answer(LOG), later) as (logs, requests):
        (first := logs()).tap("pod")
        await requests.get()
        assert [one.text for one in (await first.keep("pod", has_pod=True)).lines] == LINES[-3:]
        (kept,) = [batch async for batch in logs().read("pod", 0, follow=False, has_pod=True)]
        assert kept.is_cut and [one.text for one in kept.lines] == LINES[-3:]
        await first.discard("pod")
        assert [batch async for batch in logs().read("pod", 0, follow=False, has_pod=True)] == []


@on_a_loop
async def test_a_log_that_the_kubelet_has_rotated_is_marked_as_cut(tmp_path):
    async with served(tmp_path, answer(LOG), answer(LOG[len(LOG) // 2 :])) as (logs, _):
        await logs().keep("pod", has_pod=True)
        for after, is_cut in ((0, True), ((NOW + 6) * 10**6, False)):
            batches = [batch async for batch in logs().read("pod", after, follow=False, has_pod=True)]
            assert batches[0].is_cut == is_cut and batches[0].lines[-1].text == "line 9"


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_chunks_are_undone_wherever_the_reads_end(size):
    rng = random.Random(size)
    parts = [bytes(rng.choices(b"0a\r\n", k=rng.randrange(1, 40))) for _ in range(50)]
    encoded, chunks = (
        b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in [*parts, b""]),
        streams._Chunks(),
    )
    decoded = b"".join(chunks.feed(encoded[start : start + size]) for start in range(0, len(encoded), size))
    assert decoded == b"".join(parts) and chunks.is_whole
