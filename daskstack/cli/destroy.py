"""`daskstack destroy`."""

from daskstack.cli.terminal import Env, Yes, confirm, progress, require_consent
from daskstack.host.project import Project


def destroy(env: Env, yes: Yes = False) -> None:
    """Remove everything that the stack made."""
    from daskstack.deploy import protection, updates
    from daskstack.deploy.bulk.runs import User
    from daskstack.deploy.pulumi_stack import PulumiStack

    project = Project.find()
    stack = PulumiStack(project, env)
    if not stack.exists():
        if not project.stack_file(env).exists():
            raise project.not_up(env)
        progress.print(f"The stack {env!r} is not up, so there is nothing to destroy.")
        return
    protection.check_destroy(project, env)
    require_consent(yes, "destroy")
    updates.destroy(stack, User(progress.print, None if yes else confirm))
