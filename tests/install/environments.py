"""New Python environments, with daskstack installed the ways that users install it."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from daskstack.components.local.venvs import find_python

ROOT = Path(__file__).parents[2]
OLDEST_PYTHON, NEWEST_PYTHON = "3.10", "3.15"

# These would show the checkout or the tests' own packages, or have every start compile them anew.
_LEFT_OUT = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE")


def run(*command, cwd=None, status=0, **variables):
    result = subprocess.run(
        command,
        cwd=cwd,
        env={name: value for name, value in os.environ.items() if name not in _LEFT_OUT} | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, f"{command}:\n{result.stdout}\n{result.stderr}"
    assert "Traceback" not in result.stdout + result.stderr, f"{command}:\n{result.stdout}\n{result.stderr}"
    return result


def commit_working_tree(folder):
    """A repository of its own, so that edits which are not committed yet are tested too."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], [*author, "commit", "--message=Everything"]):
        run("git", *command, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


def build_wheel(source, folder):
    """By way of the source distribution, as a release is."""
    run(find_uv_bin(), "build", "--out-dir", folder, source)
    (wheel,) = folder.glob("*.whl")
    return wheel


@dataclass(frozen=True)
class Environment:
    folder: Path

    @classmethod
    def oldest(cls, folder, wheel, *extras):
        """From the wheel, with the oldest release of each dependency that `pyproject.toml` allows."""
        uv = find_uv_bin()
        run(uv, "venv", "--no-project", "--python", find_python(OLDEST_PYTHON), folder)
        bounds = ("--resolution=lowest-direct", "--requirements", ROOT / "pyproject.toml")
        chosen = [f"--extra={extra}" for extra in extras]
        run(uv, "pip", "install", "--python", folder, *bounds, *chosen, _requirement(wheel.as_uri(), extras))
        return cls(folder)

    @classmethod
    def newest(cls, folder, repository, *extras):
        """From a git URL, with pip and whatever it chooses today."""
        run(find_python(NEWEST_PYTHON), "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--no-compile", _requirement(f"git+{repository.as_uri()}", extras))
        return cls(folder)

    def shell(self, script, cwd, *, pulumi=None, **options):
        """As if activated, on a machine that has only its system's programs, and `pulumi` if given."""
        path = [self.folder / "bin", *([pulumi.parent] if pulumi else []), os.defpath]
        return run("sh", "-ec", script, cwd=cwd, PATH=os.pathsep.join(map(str, path)), **options)


def _requirement(url, extras):
    return f"daskstack[{','.join(extras)}] @ {url}" if extras else f"daskstack @ {url}"
