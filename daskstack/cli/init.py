"""`daskstack init`: a new project."""

import re
from pathlib import Path
from typing import Annotated

import typer

from daskstack.cli.terminal import out
from daskstack.errors import DaskStackError
from daskstack.host.project import SCHEMA_FILE

_TEMPLATE = Path(__file__).parent / "template"
_IGNORED = """\
.daskstack/
# These are tied to the passphrase in .daskstack. With a shared backend, remove this line and commit them.
stacks/Pulumi.*.yaml
"""


def init(folder: Annotated[Path, typer.Argument(help="Where to write it.")] = Path()) -> None:
    """Write a project: Pulumi.yaml, infra/, a local stack with its schema in stacks/, and an example job."""
    from daskstack.spec.schema import schema_text

    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", folder.resolve().name).strip("-.")[:100] or "dask"
    files = {
        source.relative_to(_TEMPLATE).with_suffix(""): source.read_text(encoding="utf-8").replace(
            "{{name}}", name
        )
        for source in sorted(_TEMPLATE.rglob("*.template"))
    }
    files[SCHEMA_FILE] = schema_text()
    if taken := [str(path) for path in files if (folder / path).exists()]:
        raise DaskStackError(f"{folder.resolve()} already holds {', '.join(taken)}. Use an empty folder.")
    try:
        for path in files:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            (folder / path).write_text(text, encoding="utf-8")
        with (folder / ".gitignore").open("a") as ignored:
            ignored.write(f"\n{_IGNORED}" if ignored.tell() else _IGNORED)
    except OSError as error:
        raise DaskStackError(f"Cannot write {error.filename}: {error.strerror}.") from None
    out.print(f"Wrote {', '.join(map(str, files))}. Next, in {folder.resolve()}:")
    out.print("  daskstack up dev --yes\n  python job.py\n  daskstack destroy dev --yes")
