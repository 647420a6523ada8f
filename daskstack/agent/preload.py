"""The script that `--preload` names. It runs in images that lack daskstack, so it finds the rest itself."""

import os
import sys
import traceback
import warnings
from importlib import import_module
from typing import Any

import dask.config
from distributed import Nanny
from distributed.preloading import process_preloads

# First on the path: the agent must match the controller, whatever daskstack the image holds.
if os.environ["DASKSTACK_CODE"] not in sys.path:
    sys.path.insert(0, os.environ["DASKSTACK_CODE"])

# Before any other preload, which may import the user's modules.
instance_code = import_module("daskstack.agent.instance_code")
instance_code.store().activate()

# The processes of a worker with several GPUs are all given one port, and all but the first take another.
warnings.filterwarnings("ignore", r"Port \d+ is already in use")


if "DASKSTACK_GROUP" in os.environ:
    import_module("daskstack.agent.lifetime").drain_at_lifetime()


def _role(server: Any) -> str:
    if "DASKSTACK_GROUP" not in os.environ:
        return "scheduler"
    return "nanny" if isinstance(server, Nanny) else "worker"


async def dask_setup(server: Any) -> None:
    role = _role(server)
    contract = import_module("daskstack.agent.dask_internals.contract")
    if refusal := contract.refusal(role, server, dask.__version__):
        print(refusal, file=sys.stderr)
        os._exit(1)
    try:
        # Our `--preload` displaces those in Dask's configuration, the image's own included.
        names, arguments = (
            dask.config.get(f"distributed.{role}.{key}") for key in ("preload", "preload-argv")
        )
        configured = process_preloads(server, *(([], []) if role == "nanny" else (names, arguments)))
        await import_module(f"daskstack.agent.{role}").setup(server)
        await configured.start()
        if role != "scheduler":
            await instance_code.setup(server)
    except Exception:
        # Dask would log this and carry on, as a process that routes nothing.
        traceback.print_exc()
        os._exit(1)


def dask_teardown(server: Any) -> None:
    if (role := _role(server)) != "scheduler":
        import_module(f"daskstack.agent.{role}").teardown(server)
