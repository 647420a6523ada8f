"""A pytest fixture that gives your jobs' tests a small local stack with your own groups.

In `conftest.py`:

    from daskstack.testing import stack_fixture

    stack = stack_fixture("stacks/prod.yaml")

A test that takes `stack` can then call code which does `daskstack.connect("prod", "prophet")`.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from daskstack.errors import ToolError
from daskstack.host.project import Project
from daskstack.plan import StackPlan
from daskstack.protocol.constants import OUTPUTS_VARIABLE
from daskstack.spec import load_spec

_MOST_WORKERS = 2


def stack_fixture(stack_file: str | os.PathLike[str], *, scope: Any = "session") -> Any:
    """A fixture that yields the path of the stack's outputs, and sets `DASKSTACK_OUTPUTS` to it."""
    import pytest

    @pytest.fixture(scope=scope)
    def stack(pytestconfig: pytest.Config) -> Iterator[Path]:
        path = pytestconfig.rootpath / stack_file
        with local_stack(path) as outputs, pytest.MonkeyPatch.context() as patch:
            patch.setenv(OUTPUTS_VARIABLE, str(outputs))
            yield outputs

    return stack


@contextlib.contextmanager
def local_stack(stack_file: str | os.PathLike[str]) -> Iterator[Path]:
    """Deploy a file's models on this Python, two workers a group at most. Yields the outputs file."""
    env = Path(stack_file).stem
    declared = _in_miniature(StackPlan(env, env, load_spec(stack_file)))
    with tempfile.TemporaryDirectory(prefix="daskstack-") as folder:
        project = Project(Path(folder).resolve())
        # Its own state whatever the user is logged in to, and workers that import what the tests can.
        variables = {
            "PULUMI_BACKEND_URL": f"file://{project.state}",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        inherited = {name: value for name, value in os.environ.items() if name != OUTPUTS_VARIABLE}

        def command(*arguments: str) -> None:
            result = subprocess.run(
                [sys.executable, "-m", "daskstack.cli", *arguments],
                cwd=project.root,
                env=inherited | variables,
                capture_output=True,
                text=True,
            )
            if result.returncode:
                raise ToolError(f"`daskstack {arguments[0]}` failed:\n{result.stdout}{result.stderr}")

        command("init")
        project.stack_file(env).write_text(json.dumps(declared))
        try:
            command("up", env, "--yes")
            command("outputs", env, "--output", "outputs.json")
            yield project.root / "outputs.json"
        finally:
            command("destroy", env, "--yes")


def _in_miniature(plan: StackPlan) -> dict[str, Any]:
    """The same names and shapes, so that tasks are routed as in production."""
    models = {}
    for name, model in plan.spec.models.items():
        groups = {}
        for group in plan.groups(name, model):
            shape, settings = group.shape, group.settings
            groups[shape.name] = {
                **{
                    key: getattr(shape, key) for key in ("memory", "gpus", "threads", "resources", "fallback")
                },
                "cpu": shape.cores,
                "max": min(shape.max, _MOST_WORKERS),
                "env": {key: value for key, value in settings.env.items() if isinstance(value, str)},
                "dask_config": settings.dask_config,
            }
        models[name] = {"groups": groups}
    names = {group for model in models.values() for group in model["groups"]}
    return {"target": "local", "groups": {name: {} for name in sorted(names)}, "models": models}
