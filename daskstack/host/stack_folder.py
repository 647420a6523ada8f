"""A local stack's folder: what Pulumi writes and the controller reads."""

import contextlib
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
    def held(self) -> Path:
        """The controller's own recipes: of units that keep their revision through an `up`, and of copies."""
        return self.root / "held"

    @property
    def memory(self) -> Path:
        """What the schedulers have measured: a file for each model."""
        return self.root / "memory"

    @property
    def store(self) -> Path:
        """The records of jobs and of usage."""
        return self.root / "store"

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

    def retirement(self, environment: str) -> Path:
        """Marks an environment that Pulumi has let go, for the controller to delete once it is unused."""
        return self.environment(environment) / ".retired"

    def is_held(self, path: Path) -> bool:
        """Whether a held recipe runs a program below `path`."""
        return any(path in Path(recipe.command[0]).parents for recipe in read_recipes(self.held).values())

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
    # As in the controller's `Template`.
    model_revision: str = ""
    version: int = 1

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @classmethod
    def read(cls, path: Path) -> "Recipe":
        return from_data(cls, json.loads(path.read_text()))


def read_recipes(folder: Path) -> dict[str, Recipe]:
    """By the names of their units."""
    recipes = {}
    for path in folder.glob("*.json"):
        with contextlib.suppress(FileNotFoundError):
            recipes[path.stem] = Recipe.read(path)
    return recipes


def inherited_variables() -> dict[str, str]:
    """This process's variables, less Pulumi's secrets and the settings of any other Dask."""
    foreign = ("PULUMI_", "DASK_", "DASKSTACK_")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
