"""Run commands against a real Kubernetes cluster on this machine. Needs root."""

import argparse
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

from . import host
from .bed import Testbed
from .errors import TestbedError
from .prepare import prepare

log = logging.getLogger(__package__)

_SAVED_LOGS = Path(__file__).resolve().parents[2] / "build" / "testbed-logs"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GRACE_SECONDS = 10


class Stopped(BaseException):
    """A signal asked this process to stop."""

    def __init__(self, number: int) -> None:
        self.number = number


def main() -> int:
    arguments = _parse(sys.argv[1:])
    logging.basicConfig(format="testbed: %(message)s")
    log.setLevel(logging.INFO)
    try:
        host.require_root()
        match arguments.action:
            case "prepare":
                prepare()
            case "run":
                return _run(arguments.command)
            case "up":
                print(_up().directory)
            case "exec":
                bed = Testbed(arguments.directory)
                command = bed.command(arguments.command)
                signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python's ignoring it would be inherited
                os.execvpe(command[0], command, bed.environment())
            case "down":
                Testbed(arguments.directory).down()
    except TestbedError as error:
        log.error("%s", error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Stopped as stop:
        return 128 + stop.number
    return 0


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.testbed", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("prepare", help="install and build what a cluster needs")
    run = actions.add_parser("run", help="run a command against a new cluster, then remove the cluster")
    actions.add_parser("up", help="start a cluster and print its directory")
    execute = actions.add_parser("exec", help="run a command against a cluster that is up")
    down = actions.add_parser("down", help="remove a cluster")
    for action in (execute, down):
        action.add_argument("directory", type=Path, help="what `up` printed")
    for action in (run, execute):
        action.add_argument("command", nargs="+", help="the command and its arguments, after --")
    arguments = parser.parse_args(argv)
    if "--" in argv:  # argparse can swallow the command's own `--`, as in `kubectl exec POD -- ls`
        arguments.command = argv[argv.index("--") + 1 :]
    return arguments


def _up() -> Testbed:
    materials = prepare()
    started = time.monotonic()
    for number in _STOP_SIGNALS:
        signal.signal(number, _raise_stopped)
    bed = Testbed.create(materials)
    try:
        bed.up()
    except BaseException:
        _tear_down(bed, failed=True)
        raise
    log.info("%s is up after %.1f s", bed.directory, time.monotonic() - started)
    return bed


def _run(command: Sequence[str]) -> int:
    bed = _up()
    status = None
    try:
        status = _wait(subprocess.Popen(bed.command(command), env=bed.environment()))
        return status if status >= 0 else 128 - status  # as a shell reports death by a signal
    finally:
        _tear_down(bed, failed=status != 0)


def _wait(process: subprocess.Popen[bytes]) -> int:
    try:
        return process.wait()
    except Stopped as stop:
        # A terminal has sent its Ctrl-C to the command as well, and a second would cut its clean-up short.
        if stop.number != signal.SIGINT or not _is_in_foreground():
            process.send_signal(stop.number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        raise


def _is_in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _raise_stopped(number: int, _frame: FrameType | None) -> None:
    _ignore_stop_signals()
    raise Stopped(number)


def _ignore_stop_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _tear_down(bed: Testbed, *, failed: bool) -> None:
    _ignore_stop_signals()  # an interrupted teardown would leave a cluster behind
    try:
        if failed:
            log.info("the cluster's logs are in %s", bed.save_logs(_SAVED_LOGS))
    finally:
        bed.down()


if __name__ == "__main__":
    sys.exit(main())
