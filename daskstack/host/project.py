"""A project folder, and running Pulumi's command line in it."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from daskstack.errors import StackNotUpError, ToolError, suggest
from daskstack.host import cache
from daskstack.protocol.constants import OUTPUTS_VARIABLE

PRIVATE_FOLDER = ".daskstack"
SCHEMA_FILE = Path("stacks/stack.schema.json")
CACHED_PULUMI = "pulumi"

_QUERY_SECONDS = 120
_NO_UPDATE_CHECK = {"PULUMI_SKIP_UPDATE_CHECK": "true"}
_PASSPHRASE_VARIABLES = ("PULUMI_CONFIG_PASSPHRASE", "PULUMI_CONFIG_PASSPHRASE_FILE")


def find_root() -> Path | None:
    here = Path.cwd()
    return next((one for one in (here, *here.parents) if _project_file(one)), None)


def _project_file(folder: Path) -> Path | None:
    return next((file for name in ("Pulumi.yaml", "Pulumi.yml") if (file := folder / name).is_file()), None)


def installed_pulumi() -> Path | None:
    if on_path := shutil.which("pulumi"):
        return Path(on_path)
    prefix = cache.installed(CACHED_PULUMI)
    return prefix and prefix / "bin" / "pulumi"


def _require_pulumi() -> Path:
    if pulumi := installed_pulumi():
        return pulumi
    raise ToolError(f"Reading a project's stacks needs Pulumi. Install it, or set {OUTPUTS_VARIABLE}.")


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def find(cls) -> "Project":
        if root := find_root():
            return cls(root)
        raise StackNotUpError(
            f"There is no Pulumi.yaml in {Path.cwd()} or above it. Go to the project's folder, or make one "
            f"with `daskstack init`. A job elsewhere needs {OUTPUTS_VARIABLE} set to an outputs file."
        )

    @property
    def state(self) -> Path:
        return self.root / PRIVATE_FOLDER / "state"

    @property
    def passphrase_file(self) -> Path:
        return self.state / "passphrase"

    def stack_file(self, env: str) -> Path:
        name = env.rpartition("/")[2]
        files = [self.root / "stacks" / f"{name}.{extension}" for extension in ("yaml", "yml")]
        return next((file for file in files if file.exists()), files[0])

    def environments(self) -> list[str]:
        files = (self.root / "stacks").glob("*.y*ml")
        return sorted(file.stem for file in files if not file.name.startswith("Pulumi."))

    def private_stacks(self) -> list[str]:
        if not self.state.exists():
            return []
        with tempfile.TemporaryDirectory() as scratch:
            # Pulumi would otherwise remember the private state as the backend that the user is logged in to.
            variables = {"PULUMI_BACKEND_URL": f"file://{self.state}", "PULUMI_CREDENTIALS_PATH": scratch}
            result = self._capture(_require_pulumi(), ("stack", "ls", "--json", "--all"), variables)
        if result.returncode:
            raise ToolError(f"Pulumi could not list the stacks in {self.state}: {result.stderr.strip()}")
        return sorted(stack["name"].rpartition("/")[2] for stack in json.loads(result.stdout))

    def uses_private_state(self, env: str) -> bool:
        """Where no backend is configured. A later `pulumi login` does not make a stack's state vanish."""
        project_file = _project_file(self.root)
        if project_file and re.search(r"^backend\s*:", project_file.read_text(errors="replace"), re.M):
            return False
        if url := os.environ.get("PULUMI_BACKEND_URL"):
            return url == f"file://{self.state}"
        return not _is_logged_in() or env in self.private_stacks()

    def pulumi_variables(self, env: str, pulumi: Path) -> dict[str, str]:
        """What Pulumi needs beyond the user's own environment."""
        variables = dict(_NO_UPDATE_CHECK)
        if not shutil.which("pulumi"):
            variables["PATH"] = f"{pulumi.parent}{os.pathsep}{os.environ.get('PATH', '')}"
        if self.uses_private_state(env):
            variables["PULUMI_BACKEND_URL"] = f"file://{self.state}"
            if not any(name in os.environ for name in _PASSPHRASE_VARIABLES):
                variables["PULUMI_CONFIG_PASSPHRASE_FILE"] = str(self.passphrase_file)
        return variables

    def query(self, env: str, pulumi: Path, *arguments: str) -> "subprocess.CompletedProcess[str]":
        """Run a short Pulumi command, and capture what it prints."""
        return self._capture(pulumi, arguments, self.pulumi_variables(env, pulumi))

    def _capture(
        self, pulumi: Path, arguments: tuple[str, ...], variables: dict[str, str]
    ) -> "subprocess.CompletedProcess[str]":
        try:
            return subprocess.run(
                [pulumi, *arguments, "--non-interactive"],
                cwd=self.root,
                env=os.environ | _NO_UPDATE_CHECK | variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_QUERY_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise ToolError(
                f"Pulumi's backend did not answer in {_QUERY_SECONDS} s. Check the network."
            ) from None

    def stack_outputs(self, env: str) -> dict[str, Any]:
        if self.uses_private_state(env) and not self.state.exists():
            raise self.not_up(env)
        pulumi = _require_pulumi()
        result = self.query(env, pulumi, "stack", "output", "--json", "--show-secrets", f"--stack={env}")
        if "no stack named" in result.stderr:
            raise self.not_up(env)
        if result.returncode:
            raise ToolError(f"Pulumi could not read the stack {env!r}: {result.stderr.strip()}")
        return dict(json.loads(result.stdout))

    def not_up(self, env: str) -> StackNotUpError:
        if self.stack_file(env).exists() or not self.environments():
            return StackNotUpError(f"The stack {env!r} is not up. Run `daskstack up {env}`.")
        return StackNotUpError(f"There is no stack {env!r}. {suggest(env, self.environments())}")


def _is_logged_in() -> bool:
    """Not from `pulumi whoami`, which needs the network, and fails alike for an expired login and none."""
    if os.environ.get("PULUMI_ACCESS_TOKEN"):
        return True
    home = Path(os.environ.get("PULUMI_HOME") or Path.home() / ".pulumi")
    try:
        current = json.loads((home / "credentials.json").read_text()).get("current") or ""
    except (OSError, ValueError):
        return False
    # Pulumi remembers the last backend that it used, even if that was some project's private state.
    return bool(current) and not current.rstrip("/").endswith(f"{PRIVATE_FOLDER}/state")
