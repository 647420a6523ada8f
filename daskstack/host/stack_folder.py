"""A local stack's folder: what Pulumi writes and the controller reads."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from daskstack.protocol.messages import from_data

CONTROLLER = "controller"


@dataclass(frozen=True)
class StackFolder:
    root: Path

    @property
    def code(self) -> Path:
        return self.root / "code"

    @property
    def units(self) -> Path:
        return self.root / "units"

    @property
    def run(self) -> Path:
        return self.root / "run"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def ports(self) -> Path:
        return self.root / "ports"

    @property
    def scratch(self) -> Path:
        return self.root / "scratch"

    @property
    def ready(self) -> Path:
        return self.root / "ready"

    def tls(self, unit: str) -> Path:
        return self.root / "tls" / unit

    def environment(self, name: str) -> Path:
        return self.root / "environments" / name

    def log(self, unit: str, instance: str) -> Path:
        return self.logs / unit / f"{instance}.log"


@dataclass(frozen=True)
class Recipe:
    """What a Deployment is to Kubernetes: a unit's declaration, and how to start one instance."""

    declaration: str
    command: list[str]
    environment: dict[str, str]
    folder: str
    memory: int
    # Changes when running instances must be replaced.
    revision: str

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @classmethod
    def read(cls, path: Path) -> "Recipe":
        return from_data(cls, json.loads(path.read_text()))


def inherited_variables() -> dict[str, str]:
    """This process's variables, less Pulumi's secrets and the settings of any other Dask."""
    foreign = ("PULUMI_", "DASK_", "DASKSTACK_")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
