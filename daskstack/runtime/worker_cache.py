"""`per_worker`: values that are made once in each process. Pickles name this module and `value_of`."""

import contextlib
import functools
import gc
import inspect
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, TypeVar, cast

from daskstack.marks import ATTRIBUTE
from daskstack.runtime.fingerprints import Fingerprint, fingerprint

F = TypeVar("F", bound=Callable[..., Any])

# Two jobs may take turns with different versions of a function, so a new one spares the latest few others.
SPARE_VERSIONS, SPARE_SECONDS = 2, 60
# A cancelled task is interrupted only when its thread runs Python.
_WAKE_SECONDS = 0.25


def per_worker(function: F) -> F:
    """Run a function once in each process for each set of arguments, and keep its value for later tasks.

        @per_worker
        def network():
            return torch.load("weights.pt")

    After an edit to the function, or to a function or variable that it uses, it runs again.
    """
    if not callable(function):
        raise TypeError("per_worker takes a function. Write @per_worker, without parentheses.")
    single_use = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(function) for test in single_use):
        raise TypeError("per_worker cannot keep a coroutine or a generator, which can be used only once.")

    # A script's function is copied for every task, so its values cannot be kept in the function.
    def kept(*args: Any, **kwargs: Any) -> Any:
        return value_of(function, args, kwargs)

    functools.update_wrapper(kept, function, updated=())
    if mark := getattr(function, ATTRIBUTE, None):
        setattr(kept, ATTRIBUTE, mark)
    return cast(F, kept)


def value_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = _name(function)
    versions = _by_name.get(name) or _by_name.setdefault(name, _Versions())
    arguments = fingerprint(_by_parameter(function, args, kwargs))
    return versions.value(function, arguments, lambda: function(*args, **kwargs))


@dataclass(eq=False)
class _Version:
    """The values of a function as it was at one time."""

    # Several, since a function may change what it uses, as when it counts its calls.
    fingerprints: dict[bytes, Fingerprint]
    # By the digest of the arguments.
    values: dict[bytes, tuple[Any, Fingerprint]] = field(default_factory=dict)
    used_at: float = 0


class _Versions:
    """Those of the functions that share a name."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._versions: list[_Version] = []
        # The thread that is making each value.
        self._making: dict[tuple[_Version, bytes], int] = {}
        self._last_used_by: weakref.WeakKeyDictionary[Any, _Version] = weakref.WeakKeyDictionary()

    def value(self, function: Callable[..., Any], arguments: Fingerprint, make: Callable[[], Any]) -> Any:
        key = arguments.digest
        with self._changed:
            version, before = self._await_turn(function, key)
            if key in version.values:
                return version.values[key][0]
            self._making[version, key] = threading.get_ident()
        try:
            value = make()
            version.values[key] = value, arguments
            return value
        finally:
            with self._changed:
                self._making.pop((version, key), None)
                self._changed.notify_all()
                after = fingerprint(function)
                if after.modules != before.modules:
                    # Taken before an import, it says nothing of that module, which may be edited later.
                    version.fingerprints.pop(before.digest, None)
                version.fingerprints[after.digest] = after

    def _await_turn(self, function: Callable[..., Any], key: bytes) -> tuple[_Version, Fingerprint]:
        while True:
            now = fingerprint(function)
            version = next((one for one in self._versions if now.digest in one.fingerprints), None)
            others = [one for one, thread in self._making.items() if thread != threading.get_ident()]
            # A function that looks new may only have been changed by a call that is under way.
            awaited = next((one for one in others if version is None or one == (version, key)), None)
            if awaited is None:
                break
            while awaited in self._making:
                self._changed.wait(_WAKE_SECONDS)
        is_new, version = version is None, version or _Version({now.digest: now})
        version.used_at = time.monotonic()
        with contextlib.suppress(TypeError):  # not every callable has weak references
            self._last_used_by[function] = version
        if is_new:
            self._drop_superseded()
            self._versions.append(version)
        return version, now

    def _drop_superseded(self) -> None:
        """Before the new value is made, since a GPU may not have room for both."""
        if not self._versions:
            return
        # A task's copy of a function can be part of a cycle, and so can a model.
        gc.collect()
        in_use = {*self._last_used_by.values(), *(version for version, _ in self._making)}
        unused = [one for one in self._versions if one.values and one not in in_use]
        latest = sorted(unused, key=lambda one: one.used_at)[-SPARE_VERSIONS:]
        in_use.update(one for one in latest if time.monotonic() - one.used_at < SPARE_SECONDS)
        dropped = [one for one in self._versions if one not in in_use]
        for version in dropped:
            self._versions.remove(version)
            version.values.clear()
        if dropped:
            gc.collect()


def _name(function: Callable[..., Any]) -> tuple[str, str]:
    """Every script is `__main__`, so its file tells it from another."""
    inner = inspect.unwrap(function)
    file = getattr(inner, "__globals__", {}).get("__file__") or ""
    home = f"{getattr(inner, '__module__', '')} {PurePath(file).name}"
    return home, getattr(inner, "__qualname__", type(inner).__qualname__)


def _by_parameter(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """So that an argument is the same whether it is named, or left to its default."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return args, kwargs
    bound.apply_defaults()
    return bound.args, sorted(bound.kwargs.items())


def _start_afresh() -> None:
    """A child lacks the threads that hold the locks, and must neither use nor close its parent's sockets."""
    _inherited.extend(_by_name.values())
    _by_name.clear()


_by_name: dict[tuple[str, str], _Versions] = {}
_inherited: list[_Versions] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
