"""A client that lives inside its scheduler, so that nothing between the two is pickled or encrypted."""

import asyncio
import inspect
import itertools
import pickle
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from dask._task_spec import Task, TaskRef
from distributed import Scheduler, Worker
from distributed.comm.core import CommClosedError
from distributed.core import ConnectionPool
from distributed.metrics import time
from distributed.protocol.serialize import Serialize, Serialized, deserialize
from distributed.scheduler import TaskState
from distributed.versions import get_versions

from daskstack.agent.dask_internals.scheduler_ops import stimulus

# As in `Client.submit`: tasks that come within this time are of one age.
_FIFO_SECONDS = 0.1
# Dask keeps its last thousand batches for debugging, except those of this many bytes.
_TOO_LARGE_TO_KEEP = 10**6
_GRAPH_PARAMETERS = inspect.signature(Scheduler._create_taskstate_from_graph).parameters


class NewTask(NamedTuple):
    key: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    # The keys of the tasks whose results follow the arguments.
    inputs: Sequence[str] = ()


class _Line:
    """What a scheduler needs of a client's comm."""

    name = peer_address = "a caller"

    def __init__(self, hear: Callable[[list[dict[str, Any]]], Awaitable[None]]) -> None:
        self._hear, self._closed = hear, asyncio.Event()

    async def read(self) -> None:
        await self._closed.wait()
        raise CommClosedError("the caller has left")

    async def write(self, batch: list[dict[str, Any]], **options: Any) -> int:
        await self._hear(batch)
        return _TOO_LARGE_TO_KEEP

    async def close(self) -> None:
        self.abort()

    def abort(self) -> None:
        self._closed.set()

    def closed(self) -> bool:
        return self._closed.is_set()


class InnerClient:
    def __init__(
        self, scheduler: Scheduler, name: str, hear: Callable[[list[dict[str, Any]]], Awaitable[None]]
    ) -> None:
        """`hear` gets each batch of Dask's messages. The next gathers until it returns."""
        self._scheduler, self.name, self._line = scheduler, name, _Line(hear)
        self._order = itertools.count()

    async def run(self) -> None:
        """Joins in its first step. When it ends or is cancelled, the client's tasks are released."""
        try:
            await self._scheduler.add_client(self._line, self.name, get_versions())  # type: ignore[arg-type]
        finally:
            self._line.abort()

    def submit(self, tasks: Sequence[NewTask], wanted: Collection[str]) -> None:
        """Each input is among the tasks, or is known to the scheduler."""
        graph = {
            one.key: Task(one.key, one.function, *one.arguments, *map(TaskRef, one.inputs)) for one in tasks
        }
        details: dict[str, Any] = {}
        if "dependencies" in _GRAPH_PARAMETERS:  # older Dasks
            details["dependencies"] = {one.key: set(one.inputs) for one in tasks}
        self._scheduler._create_taskstate_from_graph(
            start=time(),
            dsk=graph,  # type: ignore[arg-type]
            keys=set(wanted),
            ordered=dict(zip(graph, self._order, strict=False)),
            client=self.name,
            annotations_by_type={},
            global_annotations=None,
            stimulus_id=stimulus(),
            submitting_task=None,
            span_metadata={"collections": []},
            fifo_timeout=_FIFO_SECONDS,
            **details,
        )

    def release(self, keys: Collection[str]) -> None:
        if keys and self.name in self._scheduler.clients:
            self._scheduler.client_releases_keys(keys, self.name, stimulus())

    def post(self, message: dict[str, Any]) -> None:
        """To `hear`, in order with Dask's own messages."""
        self._scheduler.client_send(self.name, message)

    def subscribe(self, topics: Iterable[str]) -> None:
        for topic in topics:
            self._scheduler.subscribe_topic(topic, self.name)


def failure_of(task: TaskState) -> tuple[Any, BaseException]:
    """For an erred task: the key of the task that failed first, and its error."""
    cause = task.exception_blame or task
    error: Any = cause.exception.data if isinstance(cause.exception, Serialize) else cause.exception
    try:
        error = deserialize(error.header, error.frames) if isinstance(error, Serialized) else error
        error = error if isinstance(error, BaseException) else pickle.loads(error)
    except Exception:
        error = RuntimeError(cause.exception_text)
    return cause.key, error


def retry(scheduler: Scheduler, key: Any) -> None:
    """Run a failed task again, and all that failed with it."""
    if (task := scheduler.tasks.get(key)) and task.state == "erred":
        scheduler.stimulus_retry([key])


def discard_result(scheduler: Scheduler, key: Any) -> None:
    """From every worker. Dask computes it again if it is wanted."""
    if (task := scheduler.tasks.get(key)) and task.state == "memory":
        scheduler.transitions({key: "released"}, stimulus())


def new_pool(scheduler: Scheduler) -> ConnectionPool:
    return ConnectionPool(connection_args=scheduler.connection_args)


def hear_workers(scheduler: Scheduler, op: str, hear: Callable[..., None]) -> None:
    scheduler.stream_handlers[op] = hear


def tell_scheduler(worker: Worker, message: Mapping[str, Any]) -> None:
    """From a task's thread. It arrives just before the news that the task has finished."""
    worker.loop.add_callback(worker.batched_send, dict(message))
