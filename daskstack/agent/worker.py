"""The agent in a worker: names its group, drains on SIGTERM, and outlives its scheduler."""

import asyncio
import contextlib
import logging
import os
import signal
from pathlib import Path
from typing import Any

from distributed import Worker
from distributed.core import Status

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.registry import INTRODUCTION, marker_resource
from daskstack.agent.process_exit import exit_now, on_sigterm, start_over
from daskstack.protocol import constants
from daskstack.protocol.package_versions import this_environment
from daskstack.protocol.tls import follow_certificate

logger = logging.getLogger("distributed.daskstack")

# What is left of the grace period for saying goodbye.
_GOODBYE_SECONDS = 2
_PLENTY = 1e6
_STARTED = ("executing", "long-running", "memory", "error", "resumed")


class WorkerAgent:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._leaving: asyncio.Task[None] | None = None
        group, instance = os.environ[constants.GROUP_VARIABLE], os.environ[constants.INSTANCE_VARIABLE]
        introduction = {"group": group, "instance": instance, "environment": this_environment()}
        if fault := os.environ.get(constants.GPU_FAULT_VARIABLE):
            introduction["gpu_fault"] = fault
        worker.name = f"{group}-worker-{instance[-5:]}" + (f"-{os.getpid()}" if worker.nanny else "")
        worker.startup_information[INTRODUCTION] = lambda _: introduction
        worker.handlers.update(
            daskstack_pause=self.pause, daskstack_resume=self.resume, daskstack_stop=self.stop
        )
        if not scheduler_ops.available():
            for resources in (worker.state.total_resources, worker.state.available_resources):
                resources[marker_resource(group)] = _PLENTY
        tls_folder = Path(os.environ[constants.TLS_VARIABLE])
        self._renewing = asyncio.create_task(
            follow_certificate(tls_folder, scheduler_ops.tls_contexts(worker))
        )
        # A nanny passes a SIGTERM on as a request, and sends one itself only to end a worker at once.
        if not worker.nanny:
            on_sigterm(self.stop)

    def pause(self, keys: list[Any]) -> list[bool]:
        """Start no more tasks, and say which of these have started."""
        if self._worker.status in (Status.running, Status.paused):
            self._worker.status = Status.closing_gracefully
        tasks = self._worker.state.tasks
        return [key in tasks and tasks[key].state in _STARTED for key in keys]

    def resume(self) -> None:
        if self._worker.status == Status.closing_gracefully and not self._leaving:
            self._worker.status = Status.running

    def stop(self) -> None:
        self._leaving = self._leaving or asyncio.create_task(self._leave())

    async def _leave(self) -> None:
        worker = self._worker
        if worker.nanny:
            # If the request came from the scheduler, the nanny would take this exit for a crash.
            os.kill(os.getppid(), signal.SIGTERM)
        if worker.status in (Status.running, Status.paused, Status.closing_gracefully):
            seconds = max(float(os.environ[constants.DRAIN_VARIABLE]) - _GOODBYE_SECONDS, 0)
            logger.info("Told to stop; draining for up to %g s", seconds)
            with contextlib.suppress(OSError):
                await worker.scheduler.daskstack_leave(address=worker.address, seconds=seconds)
        exit_now()

    def closing(self) -> None:
        if self._leaving:
            exit_now()
        # One that never joined should show as a crash.
        if self._worker.batched_stream.comm is not None and not self._worker.nanny:
            start_over()


async def setup(worker: Worker) -> None:
    worker.extensions[INTRODUCTION] = WorkerAgent(worker)


def teardown(worker: Worker) -> None:
    worker.extensions[INTRODUCTION].closing()
