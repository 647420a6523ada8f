"""What each part may import, and where Dask's private parts may be used."""

import ast
import io
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from daskstack.agent.dask_internals import contract as agent_contract
from daskstack.components.code_archive import code_files
from daskstack.runtime.dask_internals import contract

WITH_DASK = {"dask", "distributed", "packaging", "psutil", "tornado"}
# Imported only where they are used: outside a cluster, or for a user's own values.
ON_DEMAND = {"joblib", "kr8s", "numpy", "pandas", "pyarrow"}
ROOT = Path(__file__).parents[2]
SOURCES = {
    path.relative_to(ROOT / "daskstack"): ast.parse(path.read_text())
    for path in (ROOT / "daskstack").rglob("*.py")
}
CONTRACT = {*contract.CLIENT, *contract.ON_BLOCKS, *contract.DATA_FRAMES}.union(
    *agent_contract.PARTS.values()
)
# In the contract, but too common as words to search for.
COMMON_WORDS = {
    "Index",
    "executing",
    "long_running",
    "nthreads",
    "resources",
    "wait",
    "tasks",
    "state",
    "transition",
    "valid_workers",
}
RESTRICTIONS = {"worker_restrictions", "host_restrictions", "resource_restrictions", "loose_restrictions"}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def allowed_imports():
    """From the table in the architecture page: for each part, our modules and the libraries."""
    table = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    rows = [row.split("|")[1:-1] for row in table.splitlines() if row.startswith("| `")]
    return {
        part.strip("` /*").removesuffix(".py"): {
            *(f"daskstack.{name}" for name in re.findall(r"`(.+?)`", ours)),
            *re.findall(r"`(.+?)`", libraries),
        }
        for part, _, ours, libraries in rows
    }


def part_of(path):
    return path.parts[0].removesuffix(".py")


def is_within(name, module):
    return f"{name}.".startswith(f"{module}.")


@pytest.mark.parametrize("part", sorted({part_of(path) for path in SOURCES}))
def test_a_part_imports_exactly_what_the_architecture_page_lists(part):
    listed = allowed_imports()[part]
    used = {
        name
        for path, tree in SOURCES.items()
        if part_of(path) == part
        for name in imports(tree)
        if name.partition(".")[0] not in sys.stdlib_module_names
        and name != "daskstack"
        and not any(is_within(name, own) for own in (f"daskstack.{part}", "daskstack.errors"))
    }
    assert {name for name in used if not any(is_within(name, module) for module in listed)} == set()
    assert {module for module in listed if not any(is_within(name, module) for name in used)} == set()


def test_no_command_imports_another():
    files = {path.stem for path in SOURCES if path.parts[0] == "cli"}
    commands = {name for name in files if not name.endswith("_view")} - {"app", "terminal"}
    for path, tree in SOURCES.items():
        if path.parts[0] == "cli" and path.stem in commands:
            ours = {name.split(".")[2] for name in imports(tree) if name.startswith("daskstack.cli.")}
            assert not ours & commands, path


def private_uses(tree):
    """Dask's private modules, other objects' private attributes, and what the contracts name."""
    names = {re.split("[.:]", part)[-1] for part in CONTRACT} - COMMON_WORDS
    libraries = [name for name in imports(tree) if name.startswith(("dask.", "distributed."))]
    found = {name for name in libraries if "._" in name or name.rpartition(".")[2] in names}
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        if isinstance(node.value, ast.Name) and node.value.id == "self":
            own.add(node.attr)
            continue
        rewrites_a_task = node.attr in RESTRICTIONS and isinstance(node.ctx, ast.Store)
        if rewrites_a_task or node.attr in names or re.match("_[a-z]", node.attr):
            found.add(node.attr)
    # A subclass of Dask's client could override its private methods.
    is_client = any(isinstance(node, ast.ClassDef) and "Client" in ast.unparse(node.bases) for node in nodes)
    return (found - own - {"_replace", "_exit", "_current_frames"}) | (own & names if is_client else set())


def test_dasks_private_parts_are_used_in_two_folders_only():
    uses = {
        str(path): private_uses(tree)
        for path, tree in SOURCES.items()
        if path.parts[0] in ("agent", "runtime", "protocol", "marks.py")
        and "dask_internals" not in path.parts
    }
    # This one is kr8s's.
    assert {path: found for path, found in uses.items() if found} == {
        "runtime/transport/kube_api.py": {"_session"}
    }


@pytest.mark.parametrize(
    "code",
    [
        "from dask._task_spec import Task",
        "from distributed.worker import thread_state",
        "scheduler._broker",
        "self._scheduler.transitions({}, '')",
        "task.worker_restrictions = None",
        "class Ours(Client):\n    def _reconnect(self): ...",
    ],
)
def test_a_private_use_is_noticed(code):
    assert private_uses(ast.parse(code))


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
    assert sum(map(len, code_files(compressed=True).values())) < 0.9 * 2**20
