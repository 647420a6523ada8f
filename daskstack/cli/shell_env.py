"""`daskstack shell-env`."""

import shlex

from daskstack.cli.terminal import Env, progress
from daskstack.host.project import Project


def shell_env(env: Env) -> None:
    """Print the exports with which plain `pulumi` works on the same stack as these commands."""
    from daskstack.deploy.updates import Update

    for name, value in Update(Project.find(), env).variables(progress.print).items():
        print(f"export {name}={shlex.quote(value)}")
