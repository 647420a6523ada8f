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
from daskstack.host.processes import Process, last_lines
from daskstack.host.stack_folder import CONTROLLER, StackFolder, inherited_variables
from daskstack.protocol.constants import CODE_ARCHIVE, TLS_VARIABLE

Properties = dict[str, Any]

_START_SECONDS = 60


class _MachineProvider(dynamic.ResourceProvider):
    """Creating and updating are one step: make the machine match the inputs."""

    @abstractmethod
    def ensure(self, layout: StackFolder, props: Properties) -> Properties:
        """Returns the outputs beyond the inputs."""

    @abstractmethod
    def is_intact(self, layout: StackFolder, props: Properties) -> bool: ...

    @abstractmethod
    def remove(self, layout: StackFolder, props: Properties) -> None: ...

    def create(self, props: Properties) -> dynamic.CreateResult:
        return dynamic.CreateResult(props["root"], props | self.ensure(_layout(props), props))

    def diff(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.DiffResult:
        if _olds["root"] != _news["root"]:
            return dynamic.DiffResult(changes=True, replaces=["root"], delete_before_replace=True)
        inputs = (key for key, value in _news.items() if value is not None and not key.startswith("__"))
        differs = any(_olds.get(key) != _news[key] for key in inputs)
        return dynamic.DiffResult(changes=differs or not self.is_intact(_layout(_olds), _olds))

    def update(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(_news | self.ensure(_layout(_news), _news))

    def delete(self, _id: str, _props: Properties) -> None:
        self.remove(_layout(_props), _props)


def _layout(props: Properties) -> StackFolder:
    return StackFolder(Path(props["root"]))


class FolderProvider(_MachineProvider):
    def ensure(self, layout: StackFolder, props: Properties) -> Properties:
        make_untracked_folder(layout.root)
        for folder in (layout.units, layout.run, layout.ports):
            folder.mkdir(exist_ok=True)
        return {}

    def is_intact(self, layout: StackFolder, props: Properties) -> bool:
        return all(folder.is_dir() for folder in (layout.units, layout.run, layout.ports))

    def remove(self, layout: StackFolder, props: Properties) -> None:
        # This goes last, so it also ends what an interrupted `up` never recorded.
        _stop_controller(layout)
        for process in Process.find_all(layout.run):
            process.kill()
        if layout.root.exists():
            shutil.rmtree(layout.root)


class FilesProvider(_MachineProvider):
    def ensure(self, layout: StackFolder, props: Properties) -> Properties:
        for path, content in self._contents(layout, props).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_private(path, content)
        return {}

    def is_intact(self, layout: StackFolder, props: Properties) -> bool:
        contents = self._contents(layout, props).items()
        return all(path.is_file() and path.read_bytes() == content for path, content in contents)

    def remove(self, layout: StackFolder, props: Properties) -> None:
        for name in props["files"]:
            (layout.root / name).unlink(missing_ok=True)

    def _contents(self, layout: StackFolder, props: Properties) -> dict[Path, bytes]:
        return {layout.root / name: base64.b64decode(text) for name, text in props["files"].items()}


class PortProvider(_MachineProvider):
    """A port that stays the same from one start to the next, so that clients can reconnect."""

    def ensure(self, layout: StackFolder, props: Properties) -> Properties:
        return {"port": ports.reserve(layout.ports)}

    def is_intact(self, layout: StackFolder, props: Properties) -> bool:
        port = int(props["port"])
        if not (layout.ports / str(port)).exists():
            return False
        return ports.is_free(port) or any(process.is_running() for process in Process.find_all(layout.run))

    def remove(self, layout: StackFolder, props: Properties) -> None:
        ports.release(layout.ports, int(props["port"]))


class EnvironmentProvider(_MachineProvider):
    def ensure(self, layout: StackFolder, props: Properties) -> Properties:
        build_environment(
            layout.environment(props["name"]), props["python"], props["packages"], props["folder"]
        )
        return {}

    def is_intact(self, layout: StackFolder, props: Properties) -> bool:
        return interpreter(layout.environment(props["name"])).exists()

    def remove(self, layout: StackFolder, props: Properties) -> None:
        shutil.rmtree(layout.environment(props["name"]), ignore_errors=True)


class ControllerProvider(_MachineProvider):
    def ensure(self, layout: StackFolder, props: Properties) -> Properties:
        _stop_controller(layout)
        log = layout.log(CONTROLLER, CONTROLLER)
        keeper = Process.start(
            layout.run / CONTROLLER,
            [
                props["python"],
                str(layout.code / CODE_ARCHIVE),
                "keeper",
                props["root"],
                str(int(props["port"])),
            ],
            inherited_variables() | {TLS_VARIABLE: str(layout.tls(CONTROLLER))},
            "/",
            log,
            notes={},
        )
        deadline = time.monotonic() + _START_SECONDS
        while not layout.ready.exists():
            if time.monotonic() > deadline or not keeper.is_running():
                keeper.kill()
                raise ToolError(f"The controller did not start. The end of {log}:\n{last_lines(log)}")
            time.sleep(0.02)
        return {}

    def is_intact(self, layout: StackFolder, props: Properties) -> bool:
        keeper = Process.find(layout.run / CONTROLLER)
        return keeper is not None and keeper.is_running()

    def remove(self, layout: StackFolder, props: Properties) -> None:
        _stop_controller(layout)


def _stop_controller(layout: StackFolder) -> None:
    if keeper := Process.find(layout.run / CONTROLLER):
        keeper.kill()
    layout.ready.unlink(missing_ok=True)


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
