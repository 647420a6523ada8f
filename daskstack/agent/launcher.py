"""The code archive's `__main__`: `python daskstack.zip PROGRAM ARGUMENT...`."""

import sys
from importlib import import_module

_PROGRAMS = {
    "job": "daskstack.agent.job",
    "controller": "daskstack.controller.main",
    "keeper": "daskstack.controller.local.keeper",
    "with-gpu-driver": "daskstack.agent.gpus",
}

if __name__ == "__main__":
    program, *arguments = sys.argv[1:]
    import_module(_PROGRAMS[program]).main(*arguments)
