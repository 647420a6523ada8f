"""`daskstack up`."""

from typing import Annotated

import typer

from daskstack.cli.terminal import Env, Refresh, Yes, confirm, out, progress, require_consent
from daskstack.host.project import Project


def up(
    env: Env,
    yes: Yes = False,
    refresh: Refresh = False,
    check: Annotated[
        bool, typer.Option("--check", help="Wake each changed model to prove that it starts.")
    ] = False,
) -> None:
    """Make what runs match the stack file."""
    from daskstack.deploy.bulk.runs import User
    from daskstack.deploy.updates import Update

    update, user = Update(Project.find(), env), User(progress.print, None if yes else confirm)
    require_consent(yes, "up")
    if check:
        from daskstack.operations import checks

        before = checks.revisions(env)
        update.up(user, refresh=refresh)
        checks.check_changed(env, before, out.print)
    else:
        update.up(user, refresh=refresh)
    example = next(iter(update.plan.spec.models), "MODEL")
    progress.print(f"{env} is up. In a job: daskstack.connect({env!r}, {example!r})")
