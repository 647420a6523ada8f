"""How a worker's main process is told to end, and the two ways in which a process does."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

import psutil

logger = logging.getLogger("distributed.daskstack")

_was_terminated = False
_forking = threading.local()


def on_sigterm(stop: Callable[[], None]) -> None:
    """Call `stop` on the running event loop."""
    loop = asyncio.get_running_loop()

    def handle(*_: object) -> None:
        global _was_terminated
        _was_terminated = True
        loop.call_soon_threadsafe(stop)

    signal.signal(signal.SIGTERM, handle)
    _restore_signals_in_children()


@functools.cache  # hooks cannot be unregistered, and a second pair would leave the signal held
def _restore_signals_in_children() -> None:
    os.register_at_fork(
        before=_hold_signals, after_in_parent=_release_signals, after_in_child=_restore_signals
    )


def _hold_signals() -> None:
    """A child that is terminated at once would otherwise get the signal before its handler is restored."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_signals() -> None:
    """A task's child inherits handlers that never exit, so `Pool.terminate` would wait for ever."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _release_signals()


def exit_now() -> NoReturn:
    """An abandoned task's thread would keep an orderly exit waiting."""
    sys.stdout.flush()
    os._exit(0)


def start_over() -> NoReturn:
    """For a worker without its scheduler, and for new code. An exit would bring a crash back-off."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    # A SIGTERM often comes with the scheduler's end, and the event loop will not run again to act on it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if _was_terminated:
        exit_now()
    logger.info("Starting over")
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
