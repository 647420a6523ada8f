"""The script that `--preload` names. It runs in images that lack daskstack, so it finds the rest itself."""

import os
import sys
import traceback
from importlib import import_module
from typing import Any

# First on the path: the agent must match the controller, whatever daskstack the image holds.
if os.environ["DASKSTACK_CODE"] not in sys.path:
    sys.path.insert(0, os.environ["DASKSTACK_CODE"])


async def dask_setup(server: Any) -> None:
    try:
        role = "worker" if "DASKSTACK_GROUP" in os.environ else "scheduler"
        await import_module(f"daskstack.agent.{role}").setup(server)
    except Exception:
        # Dask would log this and carry on, as a process that routes nothing.
        traceback.print_exc()
        os._exit(1)
