"""`daskstack schema`: the JSON Schema of stack files."""

from pathlib import Path
from typing import Annotated

import typer

from daskstack.cli.terminal import progress
from daskstack.errors import DaskStackError
from daskstack.host.project import SCHEMA_FILE


def schema(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help=f"Write it here, usually {SCHEMA_FILE}.")
    ] = None,
) -> None:
    """Print the JSON Schema of stack files, for completion in editors."""
    from daskstack.spec.schema import schema_text

    if output is None:
        print(schema_text(), end="")
        return
    if output.suffix != ".json":
        raise DaskStackError(f"The schema is JSON, and {output} is not. Name a file like {SCHEMA_FILE}.")
    try:
        output.write_text(schema_text(), encoding="utf-8")
    except OSError as error:
        raise DaskStackError(f"Cannot write {output}: {error.strerror}.") from None
    progress.print(f"Wrote {output}.")
