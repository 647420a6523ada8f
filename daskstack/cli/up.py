"""`daskstack up`."""

from typing import Annotated

import typer

from daskstack.cli.terminal import AllowDowngrade, Env, Refresh, Yes, confirm, out, progress, require_consent
from daskstack.host.project import Project


def up(
    env: Env,
    yes: Yes = False,
    refresh: Refresh = False,
    check: Annotated[
        bool, typer.Option("--check", help="Wake each changed model to prove that it starts.")
    ] = False,
    now: Annotated[bool, typer.Option("--now", help="End the work that runs on old versions.")] = False,
    allow_downgrade: AllowDowngrade = False,
) -> None:
    """Make what runs match the stack file. Running jobs finish on the version that they began with."""
    from daskstack.deploy.bulk.runs import User
    from daskstack.deploy.updates import Update
    from daskstack.operations import running_work
    from daskstack.runtime.transport.discovery import find_stacks

    update = Update(Project.find(), env, may_downgrade=allow_downgrade)
    require_consent(yes, "up")
    before = running_work.statuses(env, progress.print)
    update.up(User(progress.print, None if yes else confirm), refresh=refresh, running=before, now=now)
    for outputs in find_stacks(env, from_pulumi=True) if now else ():
        if ended := running_work.restart(outputs, None):
            progress.print(f"Ended the old versions of {', '.join(ended)}.")
    if check:
        from daskstack.operations import checks

        checks.check_changed(env, before, out.print)
    example = next(iter(update.plan.spec.models), "MODEL")
    progress.print(f"{env} is up. In a job: daskstack.connect({env!r}, {example!r})")
