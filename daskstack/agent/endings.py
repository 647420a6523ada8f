"""The two ways in which a worker's main process ends."""

import contextlib
import logging
import os
import sys
from typing import NoReturn

import psutil

logger = logging.getLogger("distributed.daskstack")


def exit_now() -> NoReturn:
    """An abandoned task's thread would keep an orderly exit waiting."""
    sys.stdout.flush()
    os._exit(0)


def start_over() -> NoReturn:
    """Dask's workers end with their scheduler. Starting over in place avoids a crash back-off."""
    logger.info("Lost the scheduler; starting over")
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
