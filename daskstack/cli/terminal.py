"""What the commands share: their arguments, and how they speak."""

import json
import sys
from collections.abc import Callable
from typing import Annotated, TypeVar

import typer
from rich.console import Console

from daskstack.errors import DaskStackError

Given = TypeVar("Given")
Parsed = TypeVar("Parsed")

# Beyond any real count, and within what floats and Kubernetes' integers hold.
LARGEST_COUNT = 10**9

Env = Annotated[str, typer.Argument(metavar="ENV", help="The environment, as in stacks/ENV.yaml.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="The model's name in the stack file.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
Refresh = Annotated[bool, typer.Option("--refresh", help="First compare Pulumi's state with what exists.")]
AllowDowngrade = Annotated[
    bool, typer.Option("--allow-downgrade", help="Go on though a newer daskstack deployed the stack.")
]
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
    try:
        typer.confirm(question, abort=True)
    except typer.Abort as abort:
        # Typer takes Ctrl-C for a "no".
        if isinstance(abort.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise


def read_flag(flag: str, parse: Callable[[Given], Parsed], value: Given) -> Parsed:
    """Reports a ValueError as Typer reports a flag of the wrong type."""
    try:
        return parse(value)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=f"'{flag}'") from None
