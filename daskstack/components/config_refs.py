"""Variables that take their value from `pulumi config`."""

from collections.abc import Iterator
from typing import Any, TypeVar

import pulumi

from daskstack.errors import Problem, SpecError
from daskstack.spec import ConfigRef, PodSettings
from daskstack.spec.yaml_reader import KeyPath

S = TypeVar("S", bound=PodSettings)


def with_config(spec: S, path: KeyPath = ()) -> S:
    """`spec` with each `{config: KEY}` replaced by its value. A secret becomes a secret output."""
    missing: list[Problem] = []
    resolved: S = _resolve(spec, path, missing)
    if missing:
        raise SpecError(missing)
    return resolved


def _resolve(value: Any, path: KeyPath, missing: list[Problem]) -> Any:
    if isinstance(value, ConfigRef):
        return _look_up(value.config, path, missing)
    resolved = {key: _resolve(item, (*path, key), missing) for key, item in _parts(value)}
    changes = {key: resolved[key] for key, item in _parts(value) if resolved[key] is not item}
    if not changes:
        return value
    return value | changes if isinstance(value, dict) else value.model_copy(update=changes)


def _parts(value: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, PodSettings):
        yield from ((key, getattr(value, key)) for key in sorted(value.model_fields_set))
    elif isinstance(value, dict):
        yield from value.items()


def _look_up(key: str, path: KeyPath, missing: list[Problem]) -> Any:
    full_key = key if ":" in key else f"{pulumi.get_project()}:{key}"
    value = pulumi.runtime.get_config(full_key)
    if value is None:
        command = f"pulumi config set {key} --stack {pulumi.get_stack()}"
        missing.append(
            Problem(path, f"Pulumi's config has no {key!r}. Run `{command}`, with --secret if it is one.")
        )
    return pulumi.Output.secret(value) if pulumi.runtime.is_config_secret(full_key) else value
