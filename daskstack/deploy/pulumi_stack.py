"""Finding Pulumi, and running its long commands for one environment."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from daskstack.errors import ToolError
from daskstack.host.conda import install_from_conda_forge
from daskstack.host.files import make_untracked_folder, write_private
from daskstack.host.project import CACHED_PULUMI, Project, installed_pulumi

# Without the Python that they depend on, which would shadow the user's.
_PACKAGES = ("pulumi-core", "pulumi-sdk-python")


def find_pulumi() -> Path:
    """Pulumi from PATH, or else from the user's cache, where it is installed on first use."""
    return (
        installed_pulumi() or install_from_conda_forge(CACHED_PULUMI, _PACKAGES, _PACKAGES) / "bin" / "pulumi"
    )


class PulumiStack:
    def __init__(self, project: Project, env: str, *, needs_plugins: bool = True) -> None:
        self._needs_plugins = needs_plugins
        self._project, self.env, self._pulumi = project, env, find_pulumi()
        self._is_private = project.uses_private_state(env)
        self._settings = project.root / "stacks" / f"Pulumi.{env}.yaml"

    def variables(self, *, needs_plugins: bool) -> dict[str, str]:
        variables = self._project.pulumi_variables(self.env, self._pulumi)
        # The program and its providers run on this Python, whether or not it is activated.
        variables["PULUMI_PYTHON_CMD"] = sys.executable
        if not needs_plugins:
            # Or Pulumi would download a plugin for every SDK that is installed.
            variables["PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION"] = "true"
        if self._is_private:
            variables["PULUMI_DIY_BACKEND_DISABLE_CHECKPOINT_BACKUPS"] = "true"
            variables["PULUMI_DISABLE_CHECKPOINT_BACKUPS"] = "true"
        return variables

    def exists(self) -> bool:
        if self._is_private:
            return self.env in self._project.private_stacks()
        result = self._project.query(self.env, self._pulumi, "stack", "history", "--page-size=1", self._flag)
        if result.returncode and "no stack named" not in result.stderr:
            raise ToolError(f"Pulumi could not read the stack {self.env!r}: {result.stderr.strip()}")
        return not result.returncode

    def create(self) -> None:
        if self._is_private:
            self._prepare_private_state()
        result = self._project.query(self.env, self._pulumi, "stack", "init", "--no-select", self._flag)
        if result.returncode:
            raise ToolError(f"Pulumi could not create the stack {self.env!r}: {result.stderr.strip()}")

    def is_locked(self) -> bool:
        """Only known for private state. On other backends, Pulumi's own message names the lock."""
        return self._is_private and any(self._project.state.glob(f".pulumi/locks/*/*/{self.env}/*.json"))

    def forget(self) -> None:
        """Remove an empty stack from private state: its history holds the keys, and nobody else needs it."""
        if not self._is_private:
            return
        self._project.query(self.env, self._pulumi, "stack", "rm", "--yes", "--preserve-config", self._flag)
        if self.env in self._project.private_stacks():
            return
        for leftover in self._project.state.glob(f".pulumi/*/*/{self.env}.json.*"):
            leftover.unlink()
        self._drop_unused_salt()
        has_secrets = any(
            "secure:" in file.read_text() for file in self._settings.parent.glob("Pulumi.*.yaml")
        )
        if not self._project.private_stacks() and not has_secrets:
            shutil.rmtree(self._project.state)

    def resources(self, *, secrets: bool = False) -> list[dict[str, Any]]:
        state = json.loads(self.ask("stack", "export", *["--show-secrets"] * secrets))
        return list((state.get("deployment") or {}).get("resources") or [])

    def preview_steps(self) -> list[dict[str, Any]]:
        """None at all if the preview fails: the `up` that follows tells why, in Pulumi's own words."""
        result = self._run("preview", "--json", "--non-interactive", capture_output=True)
        try:
            return [] if result.returncode else list(json.loads(result.stdout).get("steps", []))
        except ValueError:
            return []

    def ask(self, *arguments: str) -> str:
        """Run a short command, and return what it prints."""
        result = self._project.query(self.env, self._pulumi, *arguments, self._flag)
        if result.returncode:
            raise ToolError(
                f"Pulumi could not read the stack {self.env!r}: {result.stderr.strip()} {self._advice()}"
            )
        return result.stdout

    def perform(self, command: str, *flags: str, extra: dict[str, str] | None = None) -> None:
        """Run a command on this terminal, where Pulumi shows its own progress."""
        if status := self._run(command, "--suppress-outputs", *flags, extra=extra).returncode:
            raise ToolError(f"`pulumi {command}` ended with status {status}. {self._advice()}")

    def _advice(self) -> str:
        if not self.is_locked():
            return "Mend the cause above, and run it again."
        return (
            "Another command holds the stack's lock. Wait for it; or if it was killed, run "
            f'`eval "$(daskstack shell-env {self.env})"; pulumi cancel --stack {self.env}`.'
        )

    def _run(
        self, *arguments: str, extra: dict[str, str] | None = None, capture_output: bool = False
    ) -> "subprocess.CompletedProcess[bytes]":
        # Ctrl-C reaches Pulumi too, which needs time to record what it has done.
        interrupts: list[object] = []
        previous = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
        try:
            result = subprocess.run(
                [self._pulumi, *arguments, self._flag],
                cwd=self._project.root,
                env=os.environ | self.variables(needs_plugins=self._needs_plugins) | (extra or {}),
                capture_output=capture_output,
            )
        finally:
            signal.signal(signal.SIGINT, previous)
        # Or a run that Ctrl-C left without a word would be followed by the next.
        if interrupts and (capture_output or not result.returncode):
            raise KeyboardInterrupt
        return result

    @property
    def _flag(self) -> str:
        return f"--stack={self.env}"

    def _prepare_private_state(self) -> None:
        make_untracked_folder(self._project.state.parent)
        self._project.state.mkdir(exist_ok=True)
        if not self._project.passphrase_file.exists():
            write_private(self._project.passphrase_file, secrets.token_urlsafe(32).encode())
        self._drop_unused_salt()

    def _drop_unused_salt(self) -> None:
        """A salt from another checkout's passphrase would lock this one out, and protects nothing."""
        text = self._settings.read_text() if self._settings.exists() else "secure:"
        if "secure:" in text:
            return
        if rest := re.sub(r"(?m)^encryptionsalt:.*\n?", "", text).strip():
            self._settings.write_text(rest + "\n")
        else:
            self._settings.unlink()
