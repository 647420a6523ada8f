"""Whether models start, and whether this process could connect to them."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from daskstack.errors import DaskStackError, printable
from daskstack.protocol.client_controller import StatusReport
from daskstack.protocol.outputs import Outputs
from daskstack.protocol.package_versions import Difference, differences, installed_versions
from daskstack.runtime import version_check
from daskstack.runtime.transport.controller_client import ask_status
from daskstack.runtime.transport.discovery import find_stacks
from daskstack.runtime.transport.scheduler_client import woken_scheduler

_AT_ONCE = 4


@dataclass
class ModelCheck:
    """Its fields are the keys of `daskstack check --json`."""

    model: str
    # Why it does not start.
    error: str = ""
    python: str = ""
    dask: str = ""
    differences: list[Difference] = field(default_factory=list)

    def __str__(self) -> str:
        if self.error:
            return printable(f"{self.model}: FAILED. {self.error}")
        verdict = "differs from here in ways that may not matter" if self.differences else "matches"
        if any(one.breaks for one in self.differences):
            verdict = "cannot be connected to from here; use `daskstack run`, or call it by name"
        return printable(f"{self.model}: starts, with Python {self.python} and Dask {self.dask}; {verdict}")


def check_models(outputs: Outputs, models: Collection[str], tell: Callable[[str], None]) -> list[ModelCheck]:
    async def check_one(model: str, turns: asyncio.Semaphore) -> ModelCheck:
        try:
            async with turns, woken_scheduler(outputs, model) as scheduler:
                packages = (await scheduler.hello()).environments
            check = ModelCheck(
                model,
                python=packages.scheduler["python"],
                dask=packages.scheduler.get("distributed", "unknown"),
                differences=differences(installed_versions(), version_check.by_place(packages)),
            )
        except DaskStackError as error:
            check = ModelCheck(model, str(error))
        tell(str(check))
        return check

    async def check_all() -> list[ModelCheck]:
        turns = asyncio.Semaphore(_AT_ONCE)
        return await asyncio.gather(*(check_one(model, turns) for model in models))

    return asyncio.run(check_all())


def check_changed(env: str, before: Mapping[str, StatusReport], tell: Callable[[str], None]) -> None:
    """`before` is by the name of the DaskStack. All models of one that it lacks count as changed."""
    failed = []
    for outputs in find_stacks(env):
        models = ask_status(outputs).models
        earlier = before[outputs.name].models if outputs.name in before else {}
        changed = [
            name for name in models if name not in earlier or earlier[name].revision != models[name].revision
        ]
        failed += [check.model for check in check_models(outputs, changed, tell) if check.error]
    if failed:
        raise DaskStackError(f"{env} is deployed, but these models do not start: {', '.join(failed)}.")
