"""Programs from conda-forge, without a conda client on the machine."""

import asyncio
import platform
from collections.abc import Sequence
from pathlib import Path

from . import cache
from .errors import TestbedError


def install(specs: Sequence[str], prefix: Path, *, final_prefix: Path) -> None:
    """Install into `prefix` an environment that will be used from `final_prefix`."""
    import rattler  # slow to import, and not needed once the cache is warm

    async def solve_and_install() -> None:
        records = await rattler.solve(
            ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, alternative_target_prefix=final_prefix, show_progress=False)

    try:
        asyncio.run(solve_and_install())
    except Exception as error:  # rattler's exceptions have no common base
        raise TestbedError(
            f"Could not install {', '.join(specs)}. Check that conda-forge can be reached: {error}"
        ) from error


def programs(kind: str, specs: Sequence[str]) -> Path:
    """The `bin` directory of a cached environment that holds `specs`."""
    prefix = cache.entry(kind, [platform.machine(), *specs])
    return cache.ensure(prefix, lambda staging: install(specs, staging, final_prefix=prefix)) / "bin"
