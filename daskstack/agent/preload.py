"""The script that `--preload` names. It runs in images that lack daskstack, so it finds the rest itself."""

import gc
import os
import shutil
import sys
import tempfile
import traceback
import warnings
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import dask.config
from distributed import Nanny
from distributed.preloading import process_preloads

_SCRATCH = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
_FOLDER = Path(_SCRATCH).absolute() / f"daskstack-{os.environ['DASKSTACK_INSTANCE']}"


def _unpack_agent() -> str:
    """Python compiles a zip file's modules twice at every start, and a folder's once for all restarts."""
    archive, unpacked = Path(os.environ["DASKSTACK_CODE"]), _FOLDER / "agent"
    if archive.is_dir():
        return str(archive)
    if not unpacked.exists():
        _FOLDER.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = tempfile.mkdtemp(dir=_FOLDER)
        shutil.unpack_archive(archive, draft)
        Path(draft).rename(unpacked)
    return str(unpacked)


def _load(name: str) -> ModuleType:
    """Each edit waits for this, so it writes bytecode, which many images turn off, and skips collections."""
    was_off, sys.dont_write_bytecode = sys.dont_write_bytecode, False
    gc.disable()
    try:
        return import_module(f"daskstack.{name}")
    finally:
        sys.dont_write_bytecode = was_off
        gc.enable()


# First on the path: the agent must match the controller, whatever daskstack the image holds.
if (_agent := _unpack_agent()) not in sys.path:
    sys.path.insert(0, _agent)

# Before any other preload, which may import the user's modules.
_store = _load("user_code.store").CodeStore(_FOLDER / "code")
_store.activate()

# The processes of a worker with several GPUs are all given one port, and all but the first take another.
warnings.filterwarnings("ignore", r"Port \d+ is already in use")


if "DASKSTACK_GROUP" in os.environ:
    _load("agent.lifetime").drain_at_lifetime()


def _role(server: Any) -> str:
    if "DASKSTACK_GROUP" not in os.environ:
        return "scheduler"
    return "nanny" if isinstance(server, Nanny) else "worker"


async def dask_setup(server: Any) -> None:
    role = _role(server)
    contract = _load("agent.dask_internals.contract")
    if refusal := contract.refusal(role, server, dask.__version__):
        print(refusal, file=sys.stderr)
        os._exit(1)
    try:
        # Our `--preload` displaces those in Dask's configuration, the image's own included.
        names, arguments = (
            dask.config.get(f"distributed.{role}.{key}") for key in ("preload", "preload-argv")
        )
        configured = process_preloads(server, *(([], []) if role == "nanny" else (names, arguments)))
        if role == "scheduler":
            await _load("agent.scheduler").setup(server, _store)
        else:
            await _load(f"agent.{role}").setup(server)
            await _load("agent.worker_code").setup(server, _store)
        await configured.start()
    except Exception:
        # Dask would log this and carry on, as a process that routes nothing.
        traceback.print_exc()
        os._exit(1)


def dask_teardown(server: Any) -> None:
    if (role := _role(server)) != "scheduler":
        _load(f"agent.{role}").teardown(server)
