"""Dask's own settings, in one spelling, so that levels and files merge setting by setting."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import InitErrorDetails

from daskstack.spec.values import as_data
from daskstack.spec.yaml_reader import MAX_DEPTH

_OWN = ("distributed.comm.tls", "distributed.comm.require-encryption", "scheduler-address")
# The keys under these are names of the user's, with their own dots, dashes and case. Each travels whole.
_MAPS = (
    "logging",
    "distributed.logging",
    "distributed.nanny.environ",
    "distributed.nanny.pre-spawn-environ",
    "distributed.scheduler.default-task-durations",
    "distributed.worker.resources",
)


def read_dask_config(value: object) -> object:
    """Nested and dotted keys become dotted."""
    if not isinstance(value, Mapping):
        return value
    settings = list(_flatten(as_data(value)))
    sections = {section for _, key, _ in settings for section in _sections(key)}
    config: dict[str, Any] = {}
    faults: list[InitErrorDetails] = []
    for written, key, setting in settings:
        is_repeated = key in config and not _are_maps(config[key], setting)
        if fault := _fault(key, is_repeated=is_repeated, is_section=key in sections):
            faults.append({"type": "value_error", "loc": written, "input": None, "ctx": {"error": fault}})
        else:
            config[key] = config[key] | setting if key in config else setting
    if faults:
        raise ValidationError.from_exception_data("dask_config", faults)
    return config


def _fault(key: str, *, is_repeated: bool, is_section: bool) -> str:
    if not re.fullmatch(rf"[a-z][-a-z0-9]*(\.[^.]+){{0,{MAX_DEPTH}}}", key):
        return "this is not a Dask setting. Write it like `array.chunk-size: 64MiB`."
    if any(f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.") for own in _OWN):
        return f"daskstack sets {key} itself, or settings under it. Remove it."
    if is_repeated:
        return f"{key} is also set under another spelling. Keep one."
    return f"{key} holds other settings, so it cannot have a value too. Keep one." if is_section else ""


def overlay(base: dict[str, Any], nearer: dict[str, Any]) -> dict[str, Any]:
    """Both sets of dotted settings. Where one has a value and the other a section, the nearer wins."""
    opened = {section for key in nearer for section in _sections(key)}
    kept = {key: base[key] for key in base if key not in opened and nearer.keys().isdisjoint(_sections(key))}
    return kept | {
        key: kept[key] | setting if _are_maps(kept.get(key), setting) else setting
        for key, setting in nearer.items()
    }


def _flatten(
    config: Mapping[str, Any], parents: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    """Each setting's keys as written, its dotted name, and its value."""
    for key, value in config.items():
        written = (*parents, key)
        dotted = ".".join(written)
        # To Dask, chunk_size and chunk-size are one setting.
        name = ".".join(part.replace("_", "-") if part.islower() else part for part in dotted.split("."))
        if holder := next((holder for holder in _MAPS if name.startswith(f"{holder}.")), None):
            yield written, holder, {dotted[len(holder) + 1 :]: value}
        elif isinstance(value, Mapping) and name not in _MAPS:
            yield from _flatten(value, written)
        else:
            yield written, name, value


def _sections(key: str) -> list[str]:
    parts = key.split(".", MAX_DEPTH)
    return [".".join(parts[:length]) for length in range(1, len(parts))]


def _are_maps(*values: object) -> bool:
    return all(isinstance(value, dict) for value in values)
