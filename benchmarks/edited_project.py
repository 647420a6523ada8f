"""A project of 500 files, and the time from saving one to its result."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FILES = 500
RUNS = 15
_MODULE = "".join(f"def function_{number}(value):\n    return value + {number}\n\n\n" for number in range(50))
_JOB = """
import daskstack
from ranker import core

with daskstack.connect("dev", "bench") as client:
    print(client.submit(core.version).result())
"""


class Project:
    def __init__(self, folder: Path) -> None:
        self.folder, self._version = folder, 0
        for number in range(FILES - 2):
            package = folder / "ranker" / f"part_{number // 25}"
            package.mkdir(parents=True, exist_ok=True)
            (package / f"module_{number}.py").write_text(f"# {number}\n{_MODULE}")
        (folder / "ranker/__init__.py").touch()
        (folder / "job.py").write_text(_JOB)
        self.edit()

    def edit(self) -> None:
        self._version += 1
        # Of a new length each time, since Python would take a cached module of the same size and second.
        (self.folder / "ranker/core.py").write_text(
            f"def version(): return {self._version}{' ' * self._version}"
        )

    def rerun(
        self, variables: Mapping[str, str], python: str = sys.executable, script: str = "job.py"
    ) -> float:
        """From the start of the job's process until it has printed the current version."""
        began = time.perf_counter()
        with subprocess.Popen(
            [python, "-u", script],
            cwd=self.folder,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            text=True,
        ) as job:
            assert job.stdout is not None
            result, seconds = job.stdout.readline(), time.perf_counter() - began
        if result != f"{self._version}\n":
            raise RuntimeError(f"{script} printed {result!r}, and not the version {self._version}")
        return seconds


def variables_for(stack: Any) -> dict[str, str]:
    file = stack.root / ".daskstack/outputs.json"
    file.write_text(json.dumps(stack.outputs))
    return {"DASKSTACK_OUTPUTS": str(file)}
