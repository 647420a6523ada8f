"""`daskstack check`: does each model start, and could this environment connect to it?"""

from dataclasses import asdict
from typing import Annotated

import typer

from daskstack.cli import FAILED
from daskstack.cli.terminal import Env, Json, StackName, out, print_json, progress
from daskstack.runtime import version_check
from daskstack.runtime.transport.controller_client import ask_status
from daskstack.runtime.transport.discovery import choose_stack, find_stacks, unknown_model


def check(
    env: Env,
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="By default, every model.")] = None,
    as_json: Json = False,
    stack: StackName = None,
) -> None:
    """Wake models, a few at a time, and compare their images with this environment."""
    from daskstack.operations.checks import check_models

    found = choose_stack(find_stacks(env), model, stack)
    known = list(ask_status(found).models)
    if model is not None and model not in known:
        raise unknown_model(found.env, model, known)
    checks = check_models(found, [model] if model else known, (progress if as_json else out).print)
    if as_json:
        print_json({"models": {one.model: asdict(one) for one in checks}})
    elif model and checks[0].differences:
        out.print(f"\n{version_check.table(checks[0].differences)}")
    if any(one.error for one in checks):
        raise typer.Exit(FAILED)
