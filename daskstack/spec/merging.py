"""How a file is laid over one that it extends."""

from contextlib import suppress
from typing import Any

from daskstack.spec.dask_config import overlay, read_dask_config
from daskstack.spec.pod_settings import VOLUME_SOURCES
from daskstack.spec.yaml_reader import KeyPath

# Users name the entries of these, so an entry called `env` is not the key `env`.
_NAMED_ENTRIES = ("models", "groups", "pools", "schedules", "volumes", "env")
_ANY_NAME = "*"


def merge(base: dict[str, Any], nearer: dict[str, Any], path: KeyPath = ()) -> dict[str, Any]:
    """Maps merge key by key; of anything else, the nearer wins. An empty value says nothing."""
    holder = path[-1] if path else None
    if holder == "dask_config":
        # A fault in either is told when the result is validated.
        with suppress(ValueError):
            return overlay(*(_dotted(config) for config in (base, nearer)))
    if path[-2:] == ("volumes", _ANY_NAME) and any(nearer.get(key) for key in VOLUME_SOURCES):
        base = {key: value for key, value in base.items() if key not in VOLUME_SOURCES}
    merged = dict(base)
    for key, value in nearer.items():
        place = (*path, _ANY_NAME if holder in _NAMED_ENTRIES else key)
        farther = _as_map(base.get(key)) if place == ("models", _ANY_NAME, "groups") else base.get(key)
        if isinstance(value, dict) and isinstance(farther, dict):
            merged[key] = merge(farther, value, place)
        elif value is not None or key not in base or holder == "env":
            merged[key] = value
    return merged


def _dotted(config: dict[str, Any]) -> dict[str, Any]:
    dotted = read_dask_config(config)
    assert isinstance(dotted, dict)
    return dotted


def _as_map(groups: Any) -> Any:
    """A model's list of groups is short for a map, so an override of one group keeps the others."""
    names = [groups] if isinstance(groups, str) else groups
    is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return {name: {} for name in names} if is_list else groups
