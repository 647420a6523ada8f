"""The code archive's `__main__`: `python daskstack.zip PROGRAM ARGUMENT...`."""

import os
import sys
from importlib import import_module

_GPU_DRIVER = "/usr/local/nvidia"
_PROGRAMS = {
    "job": "daskstack.agent.job",
    "controller": "daskstack.controller.main",
    "keeper": "daskstack.controller.local.keeper",
}


def with_gpu_driver(*command: str) -> None:
    """Run a command with GKE's driver folders added. A pod's `env` could only replace the image's value."""
    for variable, folder in (("LD_LIBRARY_PATH", "lib64"), ("PATH", "bin")):
        entries = [entry for entry in os.environ.get(variable, "").split(":") if entry]
        os.environ[variable] = ":".join(dict.fromkeys([*entries, f"{_GPU_DRIVER}/{folder}"]))
    try:
        os.execvp(command[0], command)
    except FileNotFoundError:
        sys.exit(f"{command[0]} is not on this image's PATH. Install it in the image.")


if __name__ == "__main__":
    program, *arguments = sys.argv[1:]
    run = with_gpu_driver if program == "with-gpu-driver" else import_module(_PROGRAMS[program]).main
    run(*arguments)
