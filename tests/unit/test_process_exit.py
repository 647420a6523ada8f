"""A worker that loses its scheduler starts over, unless it was told to stop."""

import signal
import subprocess
import sys

import pytest

WORKER = """
import asyncio, os, signal, sys
from daskstack.agent import process_exit

if os.environ.get("STARTED"):
    sys.exit(print("started over"))
os.environ["STARTED"] = "1"

def terminate(*_):
    signal.raise_signal(signal.SIGTERM)

async def main():
    process_exit.on_sigterm(lambda: None)
    if sys.argv[1] == "before":
        terminate()
    if sys.argv[1] == "during":
        process_exit.logger.info = terminate
    process_exit.start_over()

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("sigterm", "status", "output"),
    [("never", 0, "started over\n"), ("before", 0, ""), ("during", -signal.SIGTERM, "")],
)
def test_no_sigterm_is_lost_in_starting_over(sigterm, status, output):
    result = subprocess.run([sys.executable, "-c", WORKER, sigterm], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, output), result.stderr
