"""`daskstack import`: a stack file from Helm values or from the operator's objects."""

from pathlib import Path
from typing import Annotated

import typer

from daskstack.cli.terminal import progress
from daskstack.errors import DaskStackError
from daskstack.host.project import SCHEMA_FILE


def import_stack(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="The Dask chart's values.yaml, or a DaskCluster.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new file to write, such as stacks/prod.yaml.")
    ] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="MODEL", help="The model's name.")] = None,
) -> None:
    """Turn Helm values or an operator's DaskCluster into a stack file, and list what is left behind."""
    from daskstack.importing import convert

    converted = convert(file, name)
    if output is None:
        print(converted.text, end="")
    else:
        has_schema = output.with_name(SCHEMA_FILE.name).is_file() if output.name else False
        modeline = f"# yaml-language-server: $schema={SCHEMA_FILE.name}\n" if has_schema else ""
        _write_new(output, modeline + converted.text)
    if converted.notes:
        progress.print("\n  ".join(["Not carried over, or changed:", *map(str, converted.notes)]))
    if output:
        progress.print(f"Wrote {output}.")


def _write_new(path: Path, text: str) -> None:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise DaskStackError(f"{path} exists already. Name a new file with --output.") from None
    except OSError as error:
        raise DaskStackError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        path.unlink()
        raise DaskStackError(f"Cannot write {path}: {error.strerror}.") from None
