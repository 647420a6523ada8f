"""The code archive's `__main__`: `python daskstack.zip PROGRAM ARGUMENT...`."""

import sys
from importlib import import_module

_PROGRAMS = {
    "job": "daskstack.programs.run_script",
    "job-keeper": "daskstack.programs.job_keeper",
    "controller": "daskstack.programs.controller",
    "keeper": "daskstack.programs.controller_supervisor",
    "with-gpu-driver": "daskstack.programs.gpu_preflight",
}

if __name__ == "__main__":
    program, *arguments = sys.argv[1:]
    import_module(_PROGRAMS[program]).main(*arguments)
