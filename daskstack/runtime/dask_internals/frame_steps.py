"""The steps of a data frame's plan that have a mark. Graphs name `restore`, so it must stay here."""

import functools
import hashlib
from typing import Any, ClassVar

from daskstack.marks import Mark
from daskstack.runtime.dask_internals.layers import mark_task
from daskstack.runtime.on_blocks import name_of


def mark_step(step: Any, mark: Mark) -> Any:
    """The same step, with other keys and with the mark on its tasks. It must need no more lowering."""
    head, _, token = step._name.rpartition("-")
    token = hashlib.sha256(f"{token}/{mark!r}".encode()).hexdigest()[:32]
    state = {"operands": list(step.operands), "_name": f"{head}-{token}", "_determ_token": token}
    return _new(type(step), mark, state)


def has_mark(step: Any) -> bool:
    return isinstance(step, _MarkedStep)


def restore(mark: Mark, name: str, make: Any, *arguments: Any) -> Any:
    step = make(*arguments)
    return _new(type(step), mark, vars(step) | {"_name": name})


def _new(kind: type, mark: Mark, state: dict[str, Any]) -> Any:
    step: Any = object.__new__(_marked_kind(kind, mark))
    vars(step).update(state)
    return step


@functools.lru_cache(maxsize=1024)
def _marked_kind(kind: type, mark: Mark) -> type:
    """The mark is in the class, because that is all that Dask keeps when it gives a step other inputs."""
    return type(kind.__name__, (_MarkedStep, kind), {"_kind": kind, "_mark": mark})


class _MarkedStep:
    _kind: ClassVar[type]
    _mark: ClassVar[Mark]
    _name: str

    def __new__(cls, *operands: Any) -> Any:
        return mark_step(cls._kind(*operands), cls._mark)

    def _unmarked(self) -> Any:
        """The same state in Dask's own class, whose methods end up in tasks."""
        step: Any = object.__new__(self._kind)
        object.__setattr__(step, "__dict__", vars(self))
        return step

    def _task(self, key: Any, index: int) -> Any:
        return mark_task(key, self._unmarked()._task(key, index), self._mark)

    def _layer(self) -> dict[Any, Any]:
        step = self._unmarked()
        # A step without inputs may hold a whole graph that was defined earlier.
        has_inputs = bool(step.dependencies())
        return {
            key: mark_task(key, task, self._mark) if has_inputs or name_of(key) == self._name else task
            for key, task in step._layer().items()
        }

    def _stay(self, *arguments: Any) -> None:
        """Any other step that took this one's place would lack the mark."""

    _lower = _simplify_down = _simplify_up = _tune_down = _tune_up = _stay

    def __dask_tokenize__(self) -> str:
        return self._name

    def __reduce__(self) -> tuple[Any, ...]:
        make, arguments = self._unmarked().__reduce__()
        return restore, (self._mark, self._name, make, *arguments)
