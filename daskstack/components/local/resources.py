"""Folders, files, ports and the controller's process, as Pulumi resources.

Each compares its record with the machine, so `up` repairs what a reboot or a clean-up took.
Pulumi stores a dynamic provider by its import path, so moving one needs the old path kept.
"""

import base64
import shutil
import time
from abc import abstractmethod
from pathlib import Path
from typing import Any

import pulumi
from pulumi import dynamic

from daskstack.components.local import ports
from daskstack.components.local.venvs import build_environment, interpreter
from daskstack.errors import ToolError
from daskstack.host.files import make_untracked_folder, write_private
from daskstack.host.processes import Process, kill_unrecorded, last_lines, unrecorded
from daskstack.host.stack_folder import CONTROLLER, StackFolder, inherited_variables
from daskstack.protocol.constants import CODE_ARCHIVE, TLS_VARIABLE

Properties = dict[str, Any]

_START_SECONDS = 60


class _MachineProvider(dynamic.ResourceProvider):
    """Creating and updating are one step: make the machine match the inputs."""

    @abstractmethod
    def ensure(self, folder: StackFolder, props: Properties) -> Properties:
        """Returns the outputs beyond the inputs."""

    @abstractmethod
    def is_intact(self, folder: StackFolder, props: Properties) -> bool: ...

    @abstractmethod
    def remove(self, folder: StackFolder, props: Properties) -> None: ...

    def create(self, props: Properties) -> dynamic.CreateResult:
        return dynamic.CreateResult(props["root"], props | self.ensure(_stack_folder(props), props))

    def diff(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.DiffResult:
        if _olds["root"] != _news["root"]:
            return dynamic.DiffResult(changes=True, replaces=["root"], delete_before_replace=True)
        inputs = (key for key, value in _news.items() if value is not None and not key.startswith("__"))
        differs = any(_olds.get(key) != _news[key] for key in inputs)
        return dynamic.DiffResult(changes=differs or not self.is_intact(_stack_folder(_olds), _olds))

    def update(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(_news | self.ensure(_stack_folder(_news), _news))

    def delete(self, _id: str, _props: Properties) -> None:
        self.remove(_stack_folder(_props), _props)


def _stack_folder(props: Properties) -> StackFolder:
    return StackFolder(Path(props["root"]))


class FolderProvider(_MachineProvider):
    def ensure(self, folder: StackFolder, props: Properties) -> Properties:
        # Before any other resource is compared, since these hold the stack's ports.
        kill_unrecorded(folder.run, folder.code)
        make_untracked_folder(folder.root)
        for part in (folder.units, folder.run, folder.ports):
            part.mkdir(exist_ok=True)
        return {}

    def is_intact(self, folder: StackFolder, props: Properties) -> bool:
        has_parts = all(part.is_dir() for part in (folder.units, folder.run, folder.ports))
        return has_parts and not unrecorded(folder.run, folder.code)

    def remove(self, folder: StackFolder, props: Properties) -> None:
        # This goes last, so it also ends what an interrupted `up` never recorded.
        _stop_controller(folder)
        kill_unrecorded(folder.run, folder.code)
        for process in Process.find_all(folder.run):
            process.kill()
        if folder.root.exists():
            shutil.rmtree(folder.root)


class FilesProvider(_MachineProvider):
    def ensure(self, folder: StackFolder, props: Properties) -> Properties:
        for path, content in self._contents(folder, props).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_private(path, content)
        return {}

    def is_intact(self, folder: StackFolder, props: Properties) -> bool:
        contents = self._contents(folder, props).items()
        return all(path.is_file() and path.read_bytes() == content for path, content in contents)

    def remove(self, folder: StackFolder, props: Properties) -> None:
        for name in props["files"]:
            (folder.root / name).unlink(missing_ok=True)

    def _contents(self, folder: StackFolder, props: Properties) -> dict[Path, bytes]:
        return {folder.root / name: base64.b64decode(text) for name, text in props["files"].items()}


class PortProvider(_MachineProvider):
    """A port that stays the same from one start to the next, so that clients can reconnect."""

    def ensure(self, folder: StackFolder, props: Properties) -> Properties:
        return {"port": ports.reserve(folder.ports)}

    def is_intact(self, folder: StackFolder, props: Properties) -> bool:
        port = int(props["port"])
        if not (folder.ports / str(port)).exists():
            return False
        return ports.is_free(port) or any(process.is_running() for process in Process.find_all(folder.run))

    def remove(self, folder: StackFolder, props: Properties) -> None:
        ports.release(folder.ports, int(props["port"]))


class EnvironmentProvider(_MachineProvider):
    def ensure(self, folder: StackFolder, props: Properties) -> Properties:
        environment, retirement = folder.environment(props["name"]), folder.retirement(props["name"])
        if retirement.exists():
            # An `up` has gone back to one that jobs still run in.
            retirement.unlink()
        else:
            build_environment(environment, props["python"], props["packages"], props["folder"])
        return {}

    def is_intact(self, folder: StackFolder, props: Properties) -> bool:
        return interpreter(folder.environment(props["name"])).exists()

    def remove(self, folder: StackFolder, props: Properties) -> None:
        environment = folder.environment(props["name"])
        if environment.exists() and folder.is_held(environment):
            folder.retirement(props["name"]).touch()
        else:
            shutil.rmtree(environment, ignore_errors=True)


class ControllerProvider(_MachineProvider):
    def ensure(self, folder: StackFolder, props: Properties) -> Properties:
        _stop_controller(folder)
        log = folder.log(CONTROLLER, CONTROLLER)
        supervisor = Process.start(
            folder.run / CONTROLLER,
            [
                props["python"],
                str(folder.code / props.get("code", "") / CODE_ARCHIVE),
                "keeper",
                props["root"],
                str(int(props["port"])),
            ],
            inherited_variables() | {TLS_VARIABLE: str(folder.tls(CONTROLLER))},
            "/",
            log,
            notes={},
        )
        deadline = time.monotonic() + _START_SECONDS
        while not folder.ready.exists():
            if time.monotonic() > deadline or not supervisor.is_running():
                supervisor.kill()
                raise ToolError(f"The controller did not start. The end of {log}:\n{last_lines(log)}")
            time.sleep(0.02)
        return {}

    def is_intact(self, folder: StackFolder, props: Properties) -> bool:
        supervisor = Process.find(folder.run / CONTROLLER)
        return supervisor is not None and supervisor.is_running()

    def remove(self, folder: StackFolder, props: Properties) -> None:
        _stop_controller(folder)


def _stop_controller(folder: StackFolder) -> None:
    if supervisor := Process.find(folder.run / CONTROLLER):
        supervisor.kill()
    folder.ready.unlink(missing_ok=True)


class Folder(dynamic.Resource, module="daskstack", name="Folder"):
    def __init__(self, name: str, props: Properties, opts: pulumi.ResourceOptions) -> None:
        super().__init__(FolderProvider(), name, dict(props), opts)


class Files(dynamic.Resource, module="daskstack", name="Files"):
    """`files` maps paths under the root to their content in base64."""

    files: pulumi.Output[dict[str, str]]

    def __init__(self, name: str, props: Properties, opts: pulumi.ResourceOptions) -> None:
        super().__init__(FilesProvider(), name, dict(props), opts)


class Port(dynamic.Resource, module="daskstack", name="Port"):
    port: pulumi.Output[float]

    def __init__(self, name: str, props: Properties, opts: pulumi.ResourceOptions) -> None:
        super().__init__(PortProvider(), name, props | {"port": None}, opts)

    @property
    def address(self) -> pulumi.Output[str]:
        return self.port.apply(lambda port: f"tls://{ports.LOOPBACK}:{int(port or 0)}")


class Environment(dynamic.Resource, module="daskstack", name="Environment"):
    name: pulumi.Output[str]

    def __init__(self, name: str, props: Properties, opts: pulumi.ResourceOptions) -> None:
        super().__init__(EnvironmentProvider(), name, props | {"name": name}, opts)


class Controller(dynamic.Resource, module="daskstack", name="Controller"):
    def __init__(self, name: str, props: Properties, opts: pulumi.ResourceOptions) -> None:
        super().__init__(ControllerProvider(), name, dict(props), opts)
