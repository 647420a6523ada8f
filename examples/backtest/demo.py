"""Brings a local stack up in a scratch project, runs job.py on it, and takes it down whatever happens."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
DASKSTACK = (sys.executable, "-m", "daskstack.cli")
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
INTERRUPTED = 130


def run(*command: str | Path, folder: str, quiet: bool = False) -> None:
    output = subprocess.DEVNULL if quiet else None
    with subprocess.Popen(
        command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, start_new_session=True
    ) as process:
        try:
            process.wait()
        except KeyboardInterrupt:
            # `up` is left to finish, since Pulumi can remove only what it has recorded.
            ignore_signals()
            if "up" not in command:
                process.terminate()
            process.wait()
            raise
    if process.returncode:
        raise SystemExit(process.returncode)


def ignore_signals() -> None:
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def main() -> None:
    plot = Path("build/backtest.png").resolve()
    plot.parent.mkdir(exist_ok=True)
    for number in SIGNALS:
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="daskstack-demo-") as project:
        # Whatever Pulumi this user is logged in to, the demo's state stays in its own folder.
        os.environ["PULUMI_BACKEND_URL"] = f"file://{Path(project).resolve()}/.daskstack/state"
        run(*DASKSTACK, "init", folder=project, quiet=True)
        shutil.copy(HERE / "stack.yaml", Path(project, "stacks/dev.yaml"))
        try:
            print("Bringing the stack up ...", flush=True)
            run(*DASKSTACK, "up", "dev", "--yes", folder=project)
            run(sys.executable, HERE / "job.py", plot, folder=project)
        finally:
            ignore_signals()
            print("Taking the stack down ...", flush=True)
            run(*DASKSTACK, "destroy", "dev", "--yes", folder=project, quiet=True)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
