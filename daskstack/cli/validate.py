"""`daskstack validate`: every fault of a stack file, with its line."""

from dataclasses import asdict

import typer

from daskstack.cli import BAD_INPUT
from daskstack.cli.terminal import Env, Json, out, print_json, progress
from daskstack.errors import SpecError, count
from daskstack.host.project import Project


def validate(env: Env, as_json: Json = False) -> None:
    """Check a stack file, without Pulumi and without a cluster."""
    from daskstack.plan.review import load_reviewed

    project = Project.find()
    try:
        plan, warnings = load_reviewed(project.stack_file(env), env, project=project.root)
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
        sizes += f" and {count(len(spec.schedules), 'schedule')}" if spec.schedules else ""
        out.print(f"stacks/{project.stack_file(env).name} is valid: {sizes}, on {spec.target}.")
