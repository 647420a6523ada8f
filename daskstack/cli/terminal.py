"""What the commands share: their arguments, and how they speak."""

import json
import sys
from typing import Annotated

import typer
from rich.console import Console

from daskstack.errors import DaskStackError

Env = Annotated[str, typer.Argument(metavar="ENV", help="The environment, as in stacks/ENV.yaml.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="The model's name in the stack file.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
Refresh = Annotated[bool, typer.Option("--refresh", help="First compare Pulumi's state with what exists.")]
StackName = Annotated[str | None, typer.Option("--stack", help="The DaskStack, if the program has several.")]

# No markup, because users' text stays text.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
progress = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def print_json(data: object, *, one_line: bool = False) -> None:
    print(json.dumps(data, indent=None if one_line else 2), flush=True)


def require_consent(yes: bool, command: str) -> None:
    if not yes and not sys.stdin.isatty():
        raise DaskStackError(
            f"`daskstack {command}` changes things, and there is no terminal to ask. Add --yes."
        )


def confirm(question: str) -> None:
    typer.confirm(question, abort=True)
