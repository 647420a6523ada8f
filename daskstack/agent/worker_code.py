"""Gives a worker its scheduler's version of the user's code, before it joins."""

import functools
import logging
from collections.abc import Callable

from distributed import Nanny, Worker
from distributed.versions import get_versions

from daskstack.agent.dask_internals import joining
from daskstack.agent.process_exit import exit_now, start_over
from daskstack.loops import Backoff
from daskstack.protocol import rpc
from daskstack.protocol.code import WORKERS_CODE, GetCode
from daskstack.user_code.code import Code
from daskstack.user_code.store import CodeStore

logger = logging.getLogger("distributed.daskstack")


async def setup(server: Worker | Nanny, store: CodeStore) -> None:
    if isinstance(server, Nanny):
        # Its worker's preloads may import the user's modules, and that process cannot start over by itself.
        await _take_code(server, store, start_over)
    else:
        # Joining needs these, and Dask keeps them. After an edit the scheduler is not ready yet anyway.
        get_versions()
        take_code = functools.partial(_take_code, server, store, exit_now if server.nanny else start_over)
        joining.before_joining(server, take_code, WORKERS_CODE, lambda: store.active)


async def _take_code(server: Worker | Nanny, store: CodeStore, restart: Callable[[], object]) -> None:
    backoff = Backoff(0.05, 1)
    while True:
        try:
            current = await rpc.call(server.scheduler, GetCode(store.digests()))
            break
        except OSError as error:
            logger.info("Waiting for the scheduler's code: %s", error)
            await backoff.wait()
    if current and current.archive is not None:
        store.add(Code.from_archive(bytes(current.archive)))
    if not store.choose(current.digest if current else ""):
        restart()
