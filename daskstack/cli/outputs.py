"""`daskstack outputs`: what a job needs in order to connect."""

import json
from pathlib import Path
from typing import Annotated

import typer

from daskstack.cli.terminal import Env, Json, StackName, out, print_json, progress
from daskstack.errors import DaskStackError
from daskstack.host.files import write_private
from daskstack.runtime.tables import text_table
from daskstack.runtime.transport.discovery import choose_stack, find_stacks


def outputs(
    env: Env,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write them here, keys included.")
    ] = None,
    as_json: Json = False,
    stack: StackName = None,
) -> None:
    """Show the stack's outputs, or write the file that a job needs."""
    found = choose_stack(find_stacks(env), None, stack)
    if (output or as_json) and not found.document:
        raise DaskStackError("Inside a stack there are no outputs to show. Run this in the project's folder.")
    if output:
        try:
            write_private(output, json.dumps(found.document, indent=2).encode())
        except OSError as error:
            raise DaskStackError(f"Cannot write {output}: {error.strerror}.") from None
        progress.print(f"Wrote {output}. It holds a key to the stack, so keep it secret.")
    elif as_json:
        print_json(found.redacted())
    else:
        rows = [
            (name, address, ", ".join(found.groups.get(name, ()))) for name, address in found.models.items()
        ]
        out.print(f"{found.env} on {found.target}, with its controller at {found.controller}\n")
        out.print(text_table([("model", "scheduler", "groups"), *rows]))
