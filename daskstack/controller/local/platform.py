"""A folder of recipes and the processes started from them, as units and instances."""

import asyncio
import logging
from collections.abc import Collection

from daskstack.controller.local.instance import LocalInstance
from daskstack.controller.local.job_folder import is_job_log
from daskstack.controller.local.recipes import Recipes
from daskstack.controller.platform import Platform, Template, source_name
from daskstack.host.files import write_private
from daskstack.host.processes import Process
from daskstack.host.stack_folder import CONTROLLER, Recipe, StackFolder
from daskstack.protocol.units import Unit, UnitKind

logger = logging.getLogger(__name__)

_BUSY_POLL_SECONDS = 0.25
_IDLE_POLL_SECONDS = 0.5
_DEFAULT_GRACE_SECONDS = 30
_LOGS_KEPT_PER_UNIT = 20


class LocalPlatform(Platform):
    def __init__(self, folder: StackFolder) -> None:
        super().__init__()
        self._folder, self._files = folder, Recipes(folder)
        self._recipes: dict[str, Recipe] = {}
        self._units: dict[str, Unit] = {}
        self._by_model: dict[str, list[Unit]] = {}
        self._instances: dict[str, list[LocalInstance]] = {}

    async def start(self) -> None:
        # What an earlier controller started goes on running.
        for process in Process.find_all(self._folder.run):
            if "unit" not in process.notes or process.record.name == CONTROLLER:
                continue
            if process.is_running():
                unit, revision = process.notes["unit"], process.notes["revision"]
                instance = LocalInstance(
                    self._folder, unit, process.notes.get("logs", unit), revision, process
                )
                self._instances.setdefault(unit, []).append(instance)
            else:
                process.kill()
        self.refresh()

    async def watch(self) -> None:
        try:
            while self._folder.units.exists():
                self.refresh()
                await asyncio.sleep(_BUSY_POLL_SECONDS if self._instances else _IDLE_POLL_SECONDS)
        except FileNotFoundError:
            if self._folder.units.exists():
                raise
        logger.warning("The stack's folder was removed, so nothing could stop it later. Ending it now.")
        for instances in self._instances.values():
            for instance in instances:
                instance.stop(grace=-1)
                instance.tend(None)

    def units(self, model: str) -> list[Unit]:
        return self._by_model.get(model, [])

    def templates(self, model: str) -> list[Template]:
        return self._files.templates.get(model, [])

    async def hold(self, unit: Unit) -> None:
        if self._files.hold(unit.name):
            self._follow_recipes(unit.declaration.model)

    async def release(self, unit: Unit) -> None:
        self._files.release(unit.name)
        self._follow_recipes(unit.declaration.model)

    async def copy(self, model: str, generation: str) -> None:
        scheduler = self._files.copy(model, generation)
        self._follow_recipes(model)
        await self.resize(self._units[scheduler], 1, ())

    async def resize(self, unit: Unit, replicas: int, retire: Collection[str]) -> None:
        if replicas != unit.replicas:
            logger.info("%s: %d -> %d", unit.name, unit.replicas, replicas)
        unit.replicas = replicas
        for instance in self._instances.get(unit.name, ()):
            if instance.name in retire:
                instance.stop(_grace(unit))
        self._tend(unit.name)
        self.on_change(unit.declaration.model)

    async def kill(self, unit: Unit, names: Collection[str]) -> None:
        for instance in self._instances.get(unit.name, ()):
            if instance.name in names:
                instance.stop(grace=-1)

    async def read_memories(self) -> dict[str, str]:
        return {path.stem: path.read_text(errors="replace") for path in self._folder.memory.glob("*.json")}

    async def write_memory(self, model: str, text: str) -> None:
        self._folder.memory.mkdir(exist_ok=True)
        write_private(self._folder.memory / f"{model}.json", text.encode())

    def refresh(self) -> None:
        if self._files.refresh():
            self._follow_recipes()
        for name in {*self._instances, *(name for name, unit in self._units.items() if unit.replicas)}:
            self._tend(name)

    def _follow_recipes(self, *only: str) -> None:
        """`only` is the one model that has changed, where that is known."""
        in_force, self._by_model = self._files.in_force(), {}
        models = {unit.declaration.model for unit in self._units.values()}
        for name in self._units.keys() - in_force.keys():
            del self._recipes[name]
            gone = self._units.pop(name)
            for instance in self._instances.get(name, ()):
                instance.stop(_grace(gone))
        for name, (declaration, recipe) in in_force.items():
            if name not in self._units:
                adopted = [instance.describe() for instance in self._instances.get(name, ())]
                self._units[name] = Unit(name, declaration, len(adopted), adopted)
            unit, self._recipes[name] = self._units[name], recipe
            unit.declaration, unit.revision = declaration, recipe.revision
            unit.is_held = name in self._files.held
            self._by_model.setdefault(declaration.model, []).append(unit)
        for model in models - self._by_model.keys():
            (self._folder.memory / f"{model}.json").unlink(missing_ok=True)
        for model in only or models | self._by_model.keys():
            self.on_change(model)

    def _tend(self, name: str) -> None:
        unit, recipe = self._units.get(name), self._recipes.get(name)
        instances = self._instances.pop(name, [])
        current = [
            one for one in instances if recipe and one.revision == recipe.revision and not one.is_stopping
        ]
        kept = current[: unit.replicas] if unit else []
        for instance in instances:
            if instance not in kept:
                instance.stop(_grace(unit))
        # A new scheduler needs the port of the old one, so it starts only when that has ended.
        if unit and recipe and (unit.kind is UnitKind.WORKER or not instances) and len(kept) < unit.replicas:
            logs = source_name(name, unit.declaration.generation)
            self._prune_logs(logs)
            instances += [
                LocalInstance(self._folder, name, logs, recipe.revision)
                for _ in range(unit.replicas - len(kept))
            ]
        declaration = unit.declaration if unit else None
        for instance in instances:
            instance.tend(recipe)
            self.lives.note(instance.name, instance.span, lambda: declaration)
        if remaining := [instance for instance in instances if not instance.is_gone]:
            self._instances[name] = remaining
        described = [instance.describe() for instance in remaining]
        if unit and described != unit.instances:
            unit.instances = described
            self.on_change(unit.declaration.model)

    def _prune_logs(self, unit: str) -> None:
        in_use = {record.name for record in self._folder.run.glob("*")}
        logs = (self._folder.logs / unit).glob("*.log")
        old = [log for log in logs if log.stem not in in_use and not is_job_log(log)]
        for log in sorted(old, key=lambda log: log.stat().st_mtime)[:-_LOGS_KEPT_PER_UNIT]:
            log.unlink()


def _grace(unit: Unit | None) -> float:
    shape = unit.declaration.shape if unit else None
    return shape.drain_timeout if shape else _DEFAULT_GRACE_SECONDS
