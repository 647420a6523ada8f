"""`run`, `job` and `Job`: jobs from Python."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import Callable, Coroutine, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from daskstack.errors import JobError
from daskstack.protocol.job_records import JobRecord, JobSpec, JobState
from daskstack.protocol.job_requests import JobOutput
from daskstack.protocol.outputs import Outputs
from daskstack.protocol.quantities import parse_cores, parse_memory
from daskstack.runtime.background import loop_of
from daskstack.runtime.job_code import code_for
from daskstack.runtime.jobs import following, options, records
from daskstack.runtime.jobs.client import JobClient, locate
from daskstack.runtime.jobs.submission import Submission, new_job, read_script, repeat_job
from daskstack.runtime.news import say
from daskstack.runtime.transport.controller_client import ControllerClient
from daskstack.runtime.transport.discovery import Source, choose_stack, find_recent_stacks, named_stacks
from daskstack.user_code.collect import Choice

T = TypeVar("T")
Duration = float | str | timedelta

_clients: "weakref.WeakValueDictionary[tuple[int, str, str], JobClient]" = weakref.WeakValueDictionary()


def run(
    env: str | None,
    model: str,
    script: str | os.PathLike[str],
    args: Iterable[str | os.PathLike[str] | float] = (),
    *,
    name: str | None = None,
    retries: int = 0,
    timeout: Duration | None = None,
    cpu: float | str = options.DEFAULT_CPU,
    memory: int | str = options.DEFAULT_MEMORY,
    gpus: int = 0,
    code: Choice = True,
    outputs: Source | None = None,
    stack: str | None = None,
) -> "Job":
    """Start a script in a model's image. Returns once the stack has the job, which outlives this process."""
    if not isinstance(script, str | os.PathLike) or not isinstance(model, str):
        raise JobError("Give a model's name and a script's path: run('prod', 'ranker', 'backtest.py').")
    path = Path(script).expanduser()
    wanted = JobSpec(
        model,
        str(path),
        _read("args", options.read_arguments, () if args is None else args),
        name="" if name is None else _read("name", options.read_name, name),
        cores=_read("cpu", parse_cores, cpu),
        memory=_read("memory", parse_memory, memory),
        gpus=_read("gpus", options.read_gpus, gpus),
        retries=_read("retries", options.read_retries, retries),
        timeout=_read("timeout", options.read_timeout, timeout),
    )
    content = read_script(path)
    found = choose_stack(find_recent_stacks(env, outputs), model, stack)
    return _start(found, new_job(found, wanted, content, code_for(found, model, code, script=path.resolve())))


def job(env: str | None, id: str, *, outputs: Source | None = None, stack: str | None = None) -> "Job":
    """The job with this id, whoever started it."""
    if not isinstance(id, str):
        raise JobError(f"{id!r:.60} is not a job's id, which is text such as 'job-4f1c09ab7e'.")
    clients = [_client_of(one) for one in named_stacks(find_recent_stacks(env, outputs), stack)]
    return Job(*_block_on(locate(clients, id)))


class Job:
    """A handle. Dropping it, or ending this process, leaves the job running."""

    def __init__(self, client: JobClient, record: JobRecord) -> None:
        self._outputs, self._last = client.outputs, record
        self._held = client

    @property
    def id(self) -> str:
        return self._last.id

    def state(self) -> JobState:
        """One of "pending", "running", "succeeded", "failed" and "cancelled"."""
        return self._current().state

    def record(self) -> dict[str, Any]:
        """What `daskstack job show --json` prints."""
        return records.document(self._current(), self._outputs.name, with_log=True)

    def wait(self, timeout: Duration | None = None) -> int:
        """The exit status, which is 0 only if the job succeeded. Giving up leaves the job running."""
        seconds = _read("timeout", options.read_wait, timeout)
        if not self._last.is_finished:
            self._last = _block_on(following.wait(self._client, self._last, seconds, say))
        return records.exit_status(self._last)

    def cancel(self) -> None:
        """Returns once the job has ended. A finished job stays as it is."""
        if not self._last.is_finished:
            records.refuse_client(self._last, records.NO_CANCEL)
            self._last = _block_on(self._client.cancel(self.id))

    def logs(self) -> str:
        """What all of its attempts have printed so far."""
        records.refuse_client(self._last, records.NO_LOG)
        parts: list[JobOutput] = []
        _block_on(self._client.read(self.id, parts.append, follow=False))
        if any(part.is_cut for part in parts):
            say(f"the earlier lines of {self.id} are no longer kept")
        return "".join(f"{line.text}\n" for part in parts for line in part.lines)

    def retry(self) -> "Job":
        """A new job with the same script, arguments and code, whatever has been edited since."""
        records.check_retry(self._current())
        return _start(self._outputs, repeat_job(self._outputs, self.id))

    def __repr__(self) -> str:
        return (
            f"<Job {self.id} {records.name_of(self._last)!r} on {self._outputs.env}/{self._last.spec.model}>"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Job holds the stack's key, so it is not pickled. Pass `job.id` to `daskstack.job(env, id)`."
        )

    @property
    def _client(self) -> JobClient:
        """Looked up each time, since a forked child needs its own. It lasts as long as a Job holds it."""
        self._held = _client_of(self._outputs)
        return self._held

    def _current(self) -> JobRecord:
        if not self._last.is_finished:
            self._last = _block_on(self._client.get(self.id))
        return self._last


def _read(option: str, read: Callable[[Any], T], value: object) -> T:
    try:
        return read(value)
    except ValueError as error:
        raise JobError(f"{option}: {error}") from None


def _start(outputs: Outputs, submission: Submission) -> Job:
    client = _client_of(outputs)
    return Job(client, _block_on(following.start(client, submission, say)))


def _client_of(outputs: Outputs) -> JobClient:
    """A stack's jobs share one, since opening a tunnel runs the kubeconfig's credential plugin."""
    key = os.getpid(), outputs.controller, outputs.credentials.cert
    if (client := _clients.get(key)) is None:
        controller = ControllerClient(outputs)
        client = _clients[key] = JobClient(controller)
        weakref.finalize(client, _close, controller, os.getpid()).atexit = False
    return client


def _close(controller: ControllerClient, pid: int) -> None:
    if pid == os.getpid():
        asyncio.run_coroutine_threadsafe(controller.aclose(), loop_of(pid))


def _block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    """Ctrl-C cancels it, and then waits for it to clean up."""
    loop = loop_of(os.getpid())
    tasks: list[asyncio.Task[T]] = []

    async def watch() -> T:
        tasks.append(asyncio.create_task(coroutine))
        return await tasks[0]

    future = asyncio.run_coroutine_threadsafe(watch(), loop)
    try:
        return future.result()
    except BaseException:
        if not future.done():
            loop.call_soon_threadsafe(lambda: loop.call_soon(tasks[0].cancel))
            with contextlib.suppress(Exception):
                future.result()
        raise
