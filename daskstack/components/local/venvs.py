"""Python environments that stand in for images, built with uv."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from uv import find_uv_bin

from daskstack.errors import ToolError
from daskstack.host.conda import install_from_conda_forge

_BUILD_SECONDS = 1800
# Packages are compiled as they are installed, or the first worker would spend its start on it.
_UV_DEFAULTS = {"UV_COMPILE_BYTECODE": "1"}


def interpreter(environment: Path) -> Path:
    return environment / "bin" / "python"


def with_dask(packages: list[str]) -> list[str]:
    """The packages, and this environment's Dask unless they choose their own."""
    chosen = any(re.match(r"(dask|distributed)\s*(\[.*\])?\s*[=<>~!@]", name, re.I) for name in packages)
    # RAPIDS pins its own Dask.
    chosen |= any(re.match(r"dask[-_]cud[af]|rapids[-_]dask", name, re.I) for name in packages)
    return [*packages, "distributed" if chosen else f"distributed=={version('distributed')}"]


def names_dask_cuda(packages: list[str]) -> bool:
    return any(re.match(r"dask[-_]cuda\b", name, re.I) for name in packages)


def build_environment(environment: Path, python: str, packages: list[str], project: str) -> None:
    try:
        _uv("venv", "--no-project", "--clear", "--python", find_python(python), str(environment), cwd=project)
        target = str(interpreter(environment))
        _uv("pip", "install", "--python", target, "--", *packages, cwd=project)
    except ToolError as error:
        shutil.rmtree(environment, ignore_errors=True)
        raise ToolError(f"{error}\nCheck the model's `local` section: Python {python}, {packages}.") from None


def find_python(python: str) -> str:
    if python == f"{sys.version_info.major}.{sys.version_info.minor}":
        return sys.executable
    try:
        return _uv("python", "find", "--no-project", "--system", python, cwd="/").strip()
    except ToolError:
        return str(interpreter(install_from_conda_forge(f"python-{python}", [f"python {python}.*"])))


def _uv(*arguments: str, cwd: str) -> str:
    try:
        result = subprocess.run(
            [find_uv_bin(), *arguments],
            cwd=cwd,
            env=_UV_DEFAULTS | dict(os.environ),
            capture_output=True,
            text=True,
            timeout=_BUILD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ToolError(f"`uv {arguments[0]}` did not finish in {_BUILD_SECONDS} s.") from None
    if result.returncode:
        raise ToolError(f"`uv {arguments[0]}` failed:\n{result.stderr.strip()}")
    return result.stdout
