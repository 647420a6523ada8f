"""The agent in a worker: names its group, drains on SIGTERM, and outlives its scheduler."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Any

import psutil
from distributed import Worker
from distributed.core import Status

from daskstack import contract
from daskstack.agent import hooks
from daskstack.agent.fleet import INTRODUCTION, marker_resource
from daskstack.environment import this_environment
from daskstack.renewal import follow_certificate

logger = logging.getLogger("distributed.daskstack")

# What is left of the grace period for saying goodbye.
_GOODBYE_SECONDS = 2
_PLENTY = 1e6
_STARTED = ("executing", "long-running", "memory", "error", "resumed")


class WorkerAgent:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._leaving: asyncio.Task[None] | None = None
        group, instance = os.environ[contract.GROUP_VARIABLE], os.environ[contract.INSTANCE_VARIABLE]
        introduction = {"group": group, "instance": instance, "environment": this_environment()}
        worker.name = f"{group}-worker-{instance[-5:]}"
        worker.startup_information[INTRODUCTION] = lambda _: introduction
        worker.handlers.update(
            daskstack_pause=self.pause, daskstack_resume=self.resume, daskstack_stop=self.stop
        )
        if not hooks.available():
            for resources in (worker.state.total_resources, worker.state.available_resources):
                resources[marker_resource(group)] = _PLENTY
        tls_folder = Path(os.environ[contract.TLS_VARIABLE])
        self._renewing = asyncio.create_task(follow_certificate(tls_folder, hooks.tls_contexts(worker)))
        loop = asyncio.get_running_loop()
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(self.stop))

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
        if worker.status in (Status.running, Status.paused, Status.closing_gracefully):
            seconds = max(float(os.environ[contract.DRAIN_VARIABLE]) - _GOODBYE_SECONDS, 0)
            logger.info("Told to stop; draining for up to %g s", seconds)
            with contextlib.suppress(OSError):
                await worker.scheduler.daskstack_leave(address=worker.address, seconds=seconds)
        _exit()

    def closing(self) -> None:
        """Dask's workers end with their scheduler. Starting over in place avoids a crash back-off."""
        if self._leaving:
            _exit()
        if self._worker.batched_stream.comm is None:
            return  # it never joined, and that should show as a crash
        logger.info("Lost the scheduler; starting over")
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _exit() -> None:
    """At once: an abandoned task's thread would keep an orderly exit waiting."""
    sys.stdout.flush()
    os._exit(0)


async def setup(worker: Worker) -> None:
    worker.extensions[INTRODUCTION] = WorkerAgent(worker)


def teardown(worker: Worker) -> None:
    worker.extensions[INTRODUCTION].closing()
