"""A local stack's recipes: those that Pulumi writes, and those that the controller holds."""

import shutil
import socket
from dataclasses import replace

from daskstack.controller.platform import Template, copied, copy_name, in_force, source_name
from daskstack.host.files import write_private
from daskstack.host.stack_folder import Recipe, StackFolder, read_recipes
from daskstack.protocol.channel import split_address
from daskstack.protocol.constants import GENERATION_VARIABLE
from daskstack.protocol.units import Declaration, UnitKind


class Recipes:
    def __init__(self, folder: StackFolder) -> None:
        self._folder = folder
        self._declared: dict[str, Recipe] = {}
        self._templates: dict[str, Template] = {}
        self._file_ids: dict[str, tuple[int, int]] = {}
        self.held = read_recipes(folder.held)
        self.templates: dict[str, list[Template]] = {}

    def refresh(self) -> bool:
        """Read what Pulumi has changed. Returns whether it has."""
        files = {}
        for path in self._folder.units.glob("*.json"):
            try:
                stat = path.stat()
                files[path.stem] = (stat.st_ino, stat.st_mtime_ns)
                if files[path.stem] != self._file_ids.get(path.stem):
                    recipe = self._declared[path.stem] = Recipe.read(path)
                    declaration = Declaration.from_json(recipe.declaration)
                    self._templates[path.stem] = Template(declaration, recipe.revision, recipe.model_revision)
            except FileNotFoundError:
                files.pop(path.stem, None)
        if files == self._file_ids:
            return False
        self._file_ids, self.templates = files, {}
        for name in self._declared.keys() - files.keys():
            del self._declared[name], self._templates[name]
        for template in self._templates.values():
            self.templates.setdefault(template.declaration.model, []).append(template)
        for name, recipe in list(self.held.items()):
            declaration = Declaration.from_json(recipe.declaration)
            if not (declaration.model in self.templates if declaration.generation else name in files):
                self.release(name)
            elif (current := self._in_force(name, recipe)) != declaration:
                self._write(name, replace(recipe, declaration=current.to_json()))
        return True

    def in_force(self) -> dict[str, tuple[Declaration, Recipe]]:
        """Every unit, by name."""
        declared = {name: (self._templates[name].declaration, one) for name, one in self._declared.items()}
        return declared | {
            name: (Declaration.from_json(one.declaration), one) for name, one in self.held.items()
        }

    def hold(self, name: str) -> bool:
        """Never a unit of an earlier release, whose code is overwritten by the `up` that replaces it."""
        recipe = self._declared.get(name)
        if recipe and recipe.model_revision:
            self._write(name, recipe)
        return name in self.held

    def release(self, name: str) -> None:
        (self._folder.held / f"{name}.json").unlink(missing_ok=True)
        self.held.pop(name, None)
        for environment in self._folder.root.glob("environments/*"):
            if self._folder.retirement(environment.name).exists() and not self._folder.is_held(environment):
                shutil.rmtree(environment, ignore_errors=True)

    def copy(self, model: str, generation: str) -> str:
        """Returns the name of the new scheduler's unit."""
        own = {
            name: one.declaration for name, one in self._templates.items() if one.declaration.model == model
        }
        scheduler = next(name for name, one in own.items() if one.kind is UnitKind.SCHEDULER)
        host, port = split_address(address := own[scheduler].address)
        with socket.create_server((host, 0)) as probe:
            new_port = probe.getsockname()[1]
        new_address = f"tls://{host}:{new_port}"
        for name, declaration in own.items():
            recipe = self._declared[name]
            renamed = {address: new_address} | ({str(port): str(new_port)} if name == scheduler else {})
            variables = {"DASK_SCHEDULER_ADDRESS": new_address, GENERATION_VARIABLE: generation}
            copy = replace(
                recipe,
                declaration=copied(declaration, generation, new_address).to_json(),
                command=[renamed.get(word, word) for word in recipe.command],
                environment=recipe.environment | variables,
            )
            self._write(copy_name(name, generation), copy)
        return copy_name(scheduler, generation)

    def _in_force(self, name: str, recipe: Recipe) -> Declaration:
        held = Declaration.from_json(recipe.declaration)
        return in_force(held, recipe.revision, self._templates.get(source_name(name, held.generation)))

    def _write(self, name: str, recipe: Recipe) -> None:
        self._folder.held.mkdir(exist_ok=True)
        write_private(self._folder.held / f"{name}.json", recipe.to_json().encode())
        self.held[name] = recipe
