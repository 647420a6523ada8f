"""Restarts a local controller that dies, as Kubernetes would its pod."""

import subprocess
import sys
import time
from pathlib import Path

from daskstack.host.stack_folder import StackFolder

_RESTART_SECONDS = 0.5


def main(folder: str, port: str) -> None:
    command = [sys.executable, sys.argv[0], "controller", "local", folder, port]
    while StackFolder(Path(folder)).units.exists():
        # The controller shares this process's lock, so the group can be found while either lives.
        subprocess.run(command, close_fds=False, check=False)
        time.sleep(_RESTART_SECONDS)
