"""The agent in a worker: names its group, drains on SIGTERM, and outlives its scheduler."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Callable
from pathlib import Path

from distributed import Worker
from distributed.comm.core import Comm
from distributed.core import Status

from daskstack.agent.dask_internals import server_ops
from daskstack.agent.process_exit import exit_now, on_sigterm, start_over
from daskstack.loops import supervise
from daskstack.protocol import constants, rpc
from daskstack.protocol.messages import VERSION, to_data
from daskstack.protocol.package_versions import installed_versions
from daskstack.protocol.scheduler_worker import INTRODUCTION, DrainMe, Introduction, Pause, Resume, Stop
from daskstack.protocol.tls import follow_certificate

logger = logging.getLogger("distributed.daskstack")

# The drain ends this long before the grace period does, so that the worker exits before it is killed.
_EXIT_SECONDS = 2


class WorkerAgent:
    def __init__(
        self, worker: Worker, introduction: Introduction, grace_seconds: float, end: Callable[[], object]
    ) -> None:
        self._worker, self._grace_seconds, self._end = worker, grace_seconds, end
        self._stopping: asyncio.Task[None] | None = None
        name = f"{introduction.group}-worker-{introduction.instance[-5:]}"
        if worker.nanny:
            name += f"-{os.getpid()}"
        server_ops.introduce(worker, name, INTRODUCTION, to_data(introduction))
        rpc.register(worker, Pause, self._pause)
        rpc.register(worker, Resume, self._resume)
        rpc.register(worker, Stop, self._stop)

    @property
    def is_stopping(self) -> bool:
        return self._stopping is not None

    def stop(self) -> None:
        if not self.is_stopping:
            self._stopping = supervise("The drain before exit", self._drain_and_end)

    async def _pause(self, request: Pause, comm: Comm) -> list[bool]:
        server_ops.pause(self._worker)
        return [server_ops.has_started(self._worker, key) for key in request.keys]

    async def _resume(self, request: Resume, comm: Comm) -> None:
        if not self.is_stopping:
            server_ops.resume(self._worker)

    async def _stop(self, request: Stop, comm: Comm) -> None:
        self.stop()

    async def _drain_and_end(self) -> None:
        worker = self._worker
        if worker.nanny:
            # If the stop came from the scheduler, the nanny would take this worker's exit for a crash.
            os.kill(os.getppid(), signal.SIGTERM)
        if worker.status in (Status.running, Status.paused, Status.closing_gracefully):
            seconds = max(self._grace_seconds - _EXIT_SECONDS, 0)
            logger.info("Told to stop; draining for up to %g s", seconds)
            with contextlib.suppress(OSError):
                await rpc.call(worker.scheduler, DrainMe(worker.address, seconds))
        self._end()


async def setup(worker: Worker) -> None:
    variables = os.environ
    introduction = Introduction(
        group=variables[constants.GROUP_VARIABLE],
        instance=variables[constants.INSTANCE_VARIABLE],
        environment=installed_versions(),
        gpu_fault=variables.get(constants.GPU_FAULT_VARIABLE),
        version=VERSION,
    )
    agent = WorkerAgent(worker, introduction, float(variables[constants.DRAIN_VARIABLE]), exit_now)
    worker.extensions[INTRODUCTION] = agent
    follow_certificate(Path(variables[constants.TLS_VARIABLE]), server_ops.tls_contexts(worker))
    # A nanny passes a SIGTERM on as `Stop`. It sends the signal itself only to end a worker at once.
    if not worker.nanny:
        on_sigterm(agent.stop)


def teardown(worker: Worker) -> None:
    if worker.extensions[INTRODUCTION].is_stopping:
        exit_now()
    # A worker that never joined must exit, so that its failure shows as a crash.
    if server_ops.has_ever_joined(worker) and not worker.nanny:
        start_over()
