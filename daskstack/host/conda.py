"""Programs from conda-forge, installed into the user's cache."""

import fcntl
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from daskstack.errors import ToolError
from daskstack.host.cache import COMPLETE, cache_folder, installed

_INSTALL_SECONDS = 900


def install_from_conda_forge(name: str, specs: Sequence[str], only: Collection[str] | None = None) -> Path:
    """The prefix that holds `specs`, installed on first use. `only` leaves out all other dependencies."""
    prefix = cache_folder() / name
    if installed(name):
        return prefix
    print(f"Installing {name} from conda-forge into {prefix} ...", file=sys.stderr)
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with (prefix.parent / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not installed(name):
                _install(prefix, specs, only)
                (prefix / COMPLETE).touch()
    except Exception as error:  # rattler's errors share no base
        raise ToolError(
            f"Could not install {name} from conda-forge: {str(error) or 'timed out'}\n"
            "Check the network, or install it yourself and put it on PATH."
        ) from None
    return prefix


def _install(prefix: Path, specs: Sequence[str], only: Collection[str] | None) -> None:
    import asyncio

    import rattler

    async def install() -> None:
        system = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=system)
        wanted = [record for record in records if only is None or record.name.normalized in only]
        await rattler.install(wanted, prefix, show_progress=False)

    asyncio.run(asyncio.wait_for(install(), _INSTALL_SECONDS))
