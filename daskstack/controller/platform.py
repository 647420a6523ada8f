"""What the controller needs of the place where a stack runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from daskstack.controller.usage.lives import Lives
from daskstack.protocol.units import Declaration, Unit

# A copy of a model that never sleeps must still go when it is no longer used.
_LONGEST_IDLE_SECONDS = 30 * 60


@dataclass(frozen=True)
class Template:
    """A unit as the latest `up` declared it."""

    declaration: Declaration
    revision: str
    # Digests of what a model's units share, and then of its image if the unit has that. Empty before 0.2.
    model_revision: str = ""


class Platform(ABC):
    """Knows the declared units and their instances, and changes how many there are."""

    def __init__(self) -> None:
        self.on_change: Callable[[str], None] = lambda model: None
        # It notes here when each instance began and ended.
        self.lives = Lives()

    @abstractmethod
    async def start(self) -> None:
        """Complete the view, and call `on_change` with every model in it."""

    @abstractmethod
    async def watch(self) -> None:
        """Keep the view current, and call `on_change` with each model that changed."""

    @abstractmethod
    def units(self, model: str) -> list[Unit]:
        """Those of all its generations."""

    @abstractmethod
    def templates(self, model: str) -> list[Template]: ...

    @abstractmethod
    async def resize(self, unit: Unit, replicas: int, retire: Collection[str]) -> None:
        """Set a unit's size, and end the instances named. Raises OSError if it is worth trying again."""

    @abstractmethod
    async def kill(self, unit: Unit, names: Collection[str]) -> None:
        """End instances without their grace period, also those that are stopping. Raises as `resize` does."""

    @abstractmethod
    async def hold(self, unit: Unit) -> None:
        """Keep a unit at its revision, also through the controller's own restart. It may take a while."""

    @abstractmethod
    async def release(self, unit: Unit) -> None:
        """Let a held unit follow its template again. A copy is removed."""

    @abstractmethod
    async def copy(self, model: str, generation: str) -> None:
        """Make held units from a model's templates, and start their scheduler."""

    @abstractmethod
    async def read_memories(self) -> dict[str, str]:
        """By model, what `write_memory` was last given."""

    @abstractmethod
    async def write_memory(self, model: str, text: str) -> None:
        """Keep this for as long as the model is declared. Raises as `resize` does."""

    def refresh(self) -> None:  # noqa: B027
        """Catch up at once, where the view is polled."""


def copy_name(name: str, generation: str) -> str:
    return f"{name}-{generation}"


def source_name(name: str, generation: str) -> str:
    """The name of the unit's template, which for a model's own units is their own."""
    return name.removesuffix(f"-{generation}") if generation else name


def copied(declaration: Declaration, generation: str, address: str) -> Declaration:
    """Only a model's own units keep its `min`, so that a copy can sleep."""
    if declaration.shape:
        return replace(declaration, generation=generation, shape=replace(declaration.shape, min=0))
    idle_timeout = min(declaration.idle_timeout, _LONGEST_IDLE_SECONDS)
    return replace(declaration, generation=generation, address=address, idle_timeout=idle_timeout)


def in_force(held: Declaration, revision: str, template: Template | None) -> Declaration:
    """A held unit takes new limits, such as a `max`, for as long as its instances are the declared ones."""
    if template is None or template.revision != revision:
        return held
    if held.generation:
        return copied(template.declaration, held.generation, held.address)
    return template.declaration
