"""`model`: calling a model's functions by name, whatever this process's Python and Dask."""

import functools
import os
import re
import time
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dask.utils import parse_timedelta

from daskstack import errors
from daskstack.protocol import payload
from daskstack.protocol.calls import CallRoute
from daskstack.protocol.constants import OUTPUTS_VARIABLE
from daskstack.protocol.outputs import Outputs
from daskstack.protocol.resources import read_resources
from daskstack.runtime.call_connection import CallConnection, Future
from daskstack.runtime.job_code import EditWatch, code_for
from daskstack.runtime.transport.controller_client import WAKE_SECONDS
from daskstack.runtime.transport.discovery import Source, choose_stack, find_stacks
from daskstack.user_code.code import NO_CODE, Code
from daskstack.user_code.collect import Choice

_NAME = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_OUTPUTS_CACHE_SECONDS = 30


def model(
    env: str,
    name: str,
    *,
    outputs: Source | None = None,
    stack: str | None = None,
    timeout: float | str = WAKE_SECONDS,
    code: Choice = False,
) -> "Model":
    """A handle for calling functions in a model's image. The arguments are those of `connect`.

    By default it sends no code, since the caller's is seldom the model's.
    """
    if outputs is None and OUTPUTS_VARIABLE not in os.environ:
        stacks = _recent_stacks(env, Path.cwd(), int(time.monotonic() // _OUTPUTS_CACHE_SECONDS))
    else:
        stacks = find_stacks(env, outputs)
    found = choose_stack(stacks, name, stack)
    sent = code_for(found, name, code, by_name=True)
    return Model(found, name, parse_timedelta(timeout), sent, must_send=code is not False)


@functools.lru_cache(maxsize=8)
def _recent_stacks(env: str, folder: Path, period: int) -> list[Outputs]:
    """A script that fans out over sixty models asks Pulumi once."""
    return find_stacks(env)


class Model:
    """Returns `concurrent.futures.Future`s. A call ends with this process, or with `close`."""

    def __init__(
        self, outputs: Outputs, name: str, wake_seconds: float, code: Code = NO_CODE, must_send: bool = False
    ) -> None:
        self.name, self._outputs, self._wake_seconds = name, outputs, wake_seconds
        self._code, self._must_send = code, must_send
        self._edits = EditWatch(code, "Call `daskstack.model` again to run the new one")
        self._connections: dict[int, CallConnection] = {}

    def submit(
        self,
        function: str,
        /,
        *args: Any,
        group: str | None = None,
        resources: Mapping[str, float | str] | None = None,
        **kwargs: Any,
    ) -> Future:
        """Call `module:function` on a worker of `group`, or of the group that has the `resources`."""
        if not isinstance(function, str) or not _NAME.fullmatch(function):
            raise errors.PayloadError(
                f"{function!r:.80} does not name a function. Write 'package.module:name'."
            )
        if not isinstance(group, str | None):
            raise errors.RoutingError(f"group={group!r} is not the name of a group.")
        self._edits.look()
        arguments = payload.encode([args, kwargs])
        route = CallRoute((group,) if group else (), tuple(sorted(read_resources(resources).items())))
        return self._connection.call(function, arguments, route)

    def map(self, function: str, /, *iterables: Iterable[Any], **options: Any) -> list[Future]:
        return [self.submit(function, *args, **options) for args in zip(*iterables, strict=False)]

    def close(self) -> None:
        """Cancel the calls that have not finished."""
        self._connection.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self._outputs.env}/{self.name}>"

    @property
    def _connection(self) -> CallConnection:
        """One for each process: a forked child has neither its parent's thread nor a right to its socket."""
        if os.getpid() not in self._connections:
            connection = CallConnection(
                self._outputs, self.name, self._wake_seconds, self._code, self._must_send
            )
            weakref.finalize(self, connection.close_when_done).atexit = False
            self._connections.setdefault(os.getpid(), connection)
        return self._connections[os.getpid()]
