"""`daskstack render`: a stack's manifests, for review."""

import json
from pathlib import Path
from typing import Annotated

import typer

from daskstack.cli.terminal import Env, Json, progress
from daskstack.errors import DaskStackError, count
from daskstack.host.project import Project

_HEADER = """\
# For review; `daskstack up` is what deploys. Secrets and the ConfigMaps with code are left out.
# Pulumi adds a suffix to the names of those ConfigMaps and of the Secrets that end in -env.
"""


def render(
    env: Env,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write them to this file.")] = None,
    as_json: Json = False,
) -> None:
    """Print the Kubernetes manifests of a stack file, without secrets."""
    import yaml

    from daskstack.plan.kubernetes.objects import render as render_objects
    from daskstack.plan.review import load_reviewed
    from daskstack.plan.schedule_files import read_files

    project = Project.find()
    plan, _ = load_reviewed(project.stack_file(env), env, project=project.root)
    if plan.spec.target == "local":
        raise DaskStackError(
            f"The target of {env!r} is local, which has no manifests. Render a stack on kubernetes or gke."
        )
    objects = render_objects(plan, read_files(project.root, plan.spec.schedules, is_local=False))
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}, indent=2) + "\n"
    if not as_json:
        # Through JSON, so that YAML finds no shared parts to write as aliases.
        text = _HEADER + yaml.safe_dump_all(json.loads(text)["items"], sort_keys=False, explicit_start=True)
    if output is None:
        print(text, end="")
        return
    try:
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise DaskStackError(f"Cannot write {output}: {error.strerror}.") from None
    progress.print(f"Wrote {count(len(objects), 'object')} to {output}.")
