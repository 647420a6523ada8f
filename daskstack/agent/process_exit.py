"""How a worker's main process is told to end, and the two ways in which it does."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import psutil

logger = logging.getLogger("distributed.daskstack")

_was_terminated = False


def on_sigterm(stop: Callable[[], None]) -> None:
    """Call `stop` on the running event loop."""
    loop = asyncio.get_running_loop()

    def handle(*_: object) -> None:
        global _was_terminated
        _was_terminated = True
        loop.call_soon_threadsafe(stop)

    signal.signal(signal.SIGTERM, handle)


def exit_now() -> NoReturn:
    """An abandoned task's thread would keep an orderly exit waiting."""
    sys.stdout.flush()
    os._exit(0)


def start_over() -> NoReturn:
    """Dask's workers end with their scheduler. Starting over in place avoids a crash back-off."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    # A SIGTERM often comes with the scheduler's end, and the event loop will not run again to act on it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if _was_terminated:
        exit_now()
    logger.info("Lost the scheduler; starting over")
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
