"""Shows what a job's tasks print, in the job's terminal."""

import contextlib
import contextvars
import sys

import dask.config
from distributed import Client

from daskstack.errors import printable
from daskstack.protocol.jobs import OUTPUT_TOPIC, STDOUT, Output
from daskstack.protocol.messages import from_data

SETTING = "daskstack.task-output"


def follow(client: Client) -> None:
    """Call it on the client's loop, after each connection to a scheduler."""
    if dask.config.get(SETTING, True):
        # In a client's own context, Jupyter would print under the cell that connected.
        client.subscribe_topic(
            OUTPUT_TOPIC, lambda event: contextvars.Context().run(_show, from_data(Output, event[1]))
        )


def _show(output: Output) -> None:
    for source, text in output.lines:
        stream = sys.stdout if source == STDOUT else sys.stderr
        shown = printable("".join(f"[{output.group}] {line}\n" for line in text.split("\n")))
        encoding = getattr(stream, "encoding", None) or "utf-8"
        # The stream may be closed, or a pipe that nobody reads any more.
        with contextlib.suppress(OSError, ValueError):
            print(
                shown.encode(encoding, "backslashreplace").decode(encoding), end="", file=stream, flush=True
            )
