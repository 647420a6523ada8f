"""`daskstack check`: does each model start, and could this environment connect to it?"""

import asyncio
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Annotated

import typer

from daskstack.cli import FAILED
from daskstack.cli.status import ask_models
from daskstack.cli.terminal import Env, Json, StackName, out, print_json, progress
from daskstack.errors import DaskStackError, printable
from daskstack.protocol.package_versions import Difference, differences, this_environment
from daskstack.runtime import version_check
from daskstack.runtime.transport.discovery import Outputs, choose_stack, find_stacks, unknown_model

_AT_ONCE = 4


@dataclass
class Finding:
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


def check(
    env: Env,
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="By default, every model.")] = None,
    as_json: Json = False,
    stack: StackName = None,
) -> None:
    """Wake models, a few at a time, and compare their images with this environment."""
    found = choose_stack(find_stacks(env), model, stack)
    known = list(asyncio.run(ask_models(found)))
    if model is not None and model not in known:
        raise unknown_model(found.env, model, known)
    findings = check_models(found, [model] if model else known, quiet=as_json)
    if as_json:
        print_json({"models": {finding.model: asdict(finding) for finding in findings}})
    elif model and findings[0].differences:
        out.print(f"\n{version_check.table(findings[0].differences)}")
    if any(finding.error for finding in findings):
        raise typer.Exit(FAILED)


def revisions(env: str) -> dict[tuple[str, str], str]:
    """What each model of each stack runs. Empty where nothing answers, so that all count as changed."""
    try:
        return {
            (found.name, name): model["revision"]
            for found in find_stacks(env)
            for name, model in asyncio.run(ask_models(found)).items()
        }
    except DaskStackError:
        return {}


def check_changed(env: str, before: dict[tuple[str, str], str]) -> None:
    failed = []
    for found in find_stacks(env):
        models = asyncio.run(ask_models(found))
        changed = [
            name for name, model in models.items() if before.get((found.name, name)) != model["revision"]
        ]
        failed += [finding.model for finding in check_models(found, changed) if finding.error]
    if failed:
        raise DaskStackError(f"{env} is deployed, but these models do not start: {', '.join(failed)}.")


def check_models(found: Outputs, models: Collection[str], *, quiet: bool = False) -> list[Finding]:
    from daskstack.runtime.transport.scheduler_client import control

    async def check_one(model: str, turns: asyncio.Semaphore) -> Finding:
        try:
            async with turns, control(found, model) as scheduler:
                environments = (await scheduler.daskstack_hello())["environments"]
            theirs = environments["scheduler"]
            found_here = differences(this_environment(), version_check.by_place(environments))
            finding = Finding(model, "", theirs["python"], theirs.get("distributed", "unknown"), found_here)
        except DaskStackError as error:
            finding = Finding(model, str(error))
        (progress if quiet else out).print(str(finding))
        return finding

    async def check_all() -> list[Finding]:
        turns = asyncio.Semaphore(_AT_ONCE)
        return await asyncio.gather(*(check_one(model, turns) for model in models))

    return asyncio.run(check_all())
