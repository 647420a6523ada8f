"""What each part may import."""

import ast
import io
import subprocess
import sys
import zipfile

import pytest

from daskstack.components.code_archive import code_files

WITH_DASK = {"dask", "distributed", "packaging", "psutil", "tornado"}
# Imported only where they are used: outside a cluster, by commands, or for a user's own values.
ON_DEMAND = {"kr8s", "rattler", "numpy", "pyarrow"}


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import daskstack", {"pulumi", "pydantic", "dask"}),
        ("from daskstack import *", {"pulumi", "pydantic", "typer", "rich", "kr8s"}),
        (
            "import daskstack.programs.controller, daskstack.controller.kubernetes.platform",
            {"dask", "pydantic"},
        ),
        ("import daskstack.spec, daskstack.plan", {"pulumi", "dask"}),
    ],
)
def test_imports_stay_light(code, unwanted):
    program = f"{code}\nimport sys\nprint(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert not unwanted & set(loaded.split())


def test_the_shipped_code_needs_only_itself_and_what_dask_installs():
    archive = zipfile.ZipFile(io.BytesIO(code_files()["daskstack.zip"]))
    shipped = {
        name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in archive.namelist()
    }
    imported = set()
    for name in archive.namelist():
        for node in ast.walk(ast.parse(archive.read(name))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    foreign = {module.partition(".")[0] for module in imported - shipped} - sys.stdlib_module_names
    assert foreign <= WITH_DASK | ON_DEMAND
    # A ConfigMap holds 1 MiB.
    assert sum(map(len, code_files().values())) < 2**19
