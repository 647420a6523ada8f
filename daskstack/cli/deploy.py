"""The commands that check and deploy a stack file."""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from daskstack.cli import BAD_INPUT
from daskstack.cli.check import check_changed, revisions
from daskstack.cli.terminal import Env, Json, Yes, count, out, print_json, progress, require_consent
from daskstack.deploy import protection
from daskstack.deploy.bulk import runs as bulk
from daskstack.deploy.pulumi_stack import PulumiStack
from daskstack.errors import Problem, SpecError
from daskstack.host.project import Project

if TYPE_CHECKING:
    from daskstack.plan import StackPlan
    from daskstack.spec import StackSpec

Refresh = Annotated[bool, typer.Option("--refresh", help="First compare Pulumi's state with what exists.")]


def load(project: Project, env: str) -> tuple["StackPlan", list[Problem]]:
    """The plan of an environment's stack file, and its warnings."""
    from daskstack.plan.review import load_reviewed

    return load_reviewed(project.stack_file(env), env)


def validate(env: Env, as_json: Json = False) -> None:
    """Check a stack file, without Pulumi and without a cluster."""
    project = Project.find()
    try:
        plan, warnings = load(project, env)
    except SpecError as error:
        if not as_json:
            raise
        print_json({"valid": False, "problems": [asdict(problem) for problem in error.problems]})
        raise typer.Exit(BAD_INPUT) from None
    spec = plan.spec
    groups = {name: list(spec.groups_of(model)) for name, model in spec.models.items()}
    if as_json:
        told = [asdict(warning) for warning in warnings]
        print_json({"valid": True, "problems": [], "warnings": told, "target": spec.target, "models": groups})
    else:
        for warning in warnings:
            progress.print(f"warning: {warning}")
        sizes = f"{count(len(groups), 'model')} with {count(sum(map(len, groups.values())), 'group')}"
        out.print(f"stacks/{project.stack_file(env).name} is valid: {sizes}, on {spec.target}.")


def preview(env: Env, as_json: Json = False, refresh: Refresh = False) -> None:
    """Show what `up` would change."""
    stack, _ = _prepare(env)
    flags = ["--json"] * as_json + ["--refresh"] * refresh
    stack.perform("preview", *flags)


def up(
    env: Env,
    yes: Yes = False,
    refresh: Refresh = False,
    check: Annotated[
        bool, typer.Option("--check", help="Wake each changed model to prove that it starts.")
    ] = False,
) -> None:
    """Make what runs match the stack file."""
    stack, spec = _prepare(env, consent=yes)
    before = revisions(env) if check else {}
    if spec.target != "local":
        bulk.recover(stack)
        if len(spec.models) >= bulk.FEWEST_MODELS:
            if refresh:
                stack.perform("refresh", *_unasked(yes))
            yes, refresh = bulk.up(stack, yes=yes) or yes, False
    stack.perform("up", *_unasked(yes), *["--refresh"] * refresh)
    if check:
        check_changed(env, before)
    example = next(iter(spec.models), "MODEL")
    progress.print(f"{env} is up. In a job: daskstack.connect({env!r}, {example!r})")


def destroy(env: Env, yes: Yes = False) -> None:
    """Remove everything that the stack made."""
    project = Project.find()
    stack = PulumiStack(project, env)
    if not stack.exists():
        if not project.stack_file(env).exists():
            raise project.not_up(env)
        progress.print(f"The stack {env!r} is not up, so there is nothing to destroy.")
        return
    protection.check_destroy(project, env)
    require_consent(yes, "destroy")
    # The stack file is not read: a stack must go even if its file is broken or gone.
    bulk.recover(stack)
    stack.perform("destroy", *_unasked(bulk.destroy(stack, yes=yes) or yes))
    stack.forget()


def shell_env(env: Env) -> None:
    """Print the exports with which plain `pulumi` works on the same stack as these commands."""
    stack, spec = _prepare(env, guard=False)
    for name, value in stack.variables(needs_plugins=spec.target != "local").items():
        print(f"export {name}={shlex.quote(value)}")


def _prepare(env: str, consent: bool = True, guard: bool = True) -> tuple[PulumiStack, "StackSpec"]:
    project = Project.find()
    plan, _ = load(project, env)  # Pulumi shows the warnings
    require_consent(consent, "up")
    stack = PulumiStack(project, env, needs_plugins=plan.spec.target != "local")
    if not stack.exists():
        progress.print(f"Creating the Pulumi stack {env!r} ...")
        stack.create()
    elif guard:
        protection.check_update(project, env, plan)
    return stack, plan.spec


def _unasked(yes: bool) -> tuple[str, ...]:
    return bulk.AT_ONCE if yes else ()
