"""A stack file and the files that it extends, as one validated spec."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from daskstack.errors import Problem, SpecError, suggest
from daskstack.spec.document import Document, read_document
from daskstack.spec.stack import StackSpec

MAX_FILES = 32

Check = Callable[[StackSpec], object]


def load_spec(path: str | os.PathLike[str], *, check: Check | None = None) -> StackSpec:
    """Read a stack file. Raises one SpecError that lists every fault with its file and line.

    `check` is run on the spec, and the faults that it raises get their file and line too.
    """
    documents = _Chain().read(Path(path))
    data: dict[str, Any] = {}
    for document in documents:
        data = merge(data, document.data)
    problems = [problem for document in documents for problem in document.problems]
    try:
        spec = StackSpec.model_validate(data)
        if check:
            check(spec)
    except SpecError as error:
        problems += [_locate(problem, documents) for problem in error.problems]
    if problems:
        raise SpecError(sorted(problems, key=lambda problem: (problem.file or "", problem.line or 0)))
    return spec


def merge(base: dict[str, Any], nearer: dict[str, Any]) -> dict[str, Any]:
    """Maps merge key by key; of anything else, the nearer wins. An empty value says nothing."""
    merged = dict(base)
    for key, value in nearer.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = merge(base[key], value)
        elif value is not None or key not in base:
            merged[key] = value
    return merged


def _locate(problem: Problem, documents: Sequence[Document]) -> Problem:
    for length in range(len(problem.path), 0, -1):
        for document in reversed(documents):
            if line := document.lines.get(problem.path[:length]):
                return replace(problem, file=document.file, line=line)
    return replace(problem, file=documents[-1].file)


class _Chain:
    """Follows `extends`, and gives the files with the farthest first."""

    def __init__(self) -> None:
        self._open: dict[Path, str] = {}
        self._files_read = 0

    def read(self, path: Path, named_at: Problem | None = None) -> list[Document]:
        shown, real = _shown(path), Path(os.path.realpath(path))
        place = named_at or Problem((), "")
        self._files_read += 1
        if real in self._open:
            cycle = " -> ".join([*self._open.values(), shown])
            raise SpecError([replace(place, message=f"these files form a cycle: {cycle}. Remove one link.")])
        if self._files_read > MAX_FILES:
            raise SpecError([replace(place, message=f"a stack may be made of {MAX_FILES} files at most.")])
        try:
            if path.exists() and not path.is_file():
                raise OSError(0, "it is not a file")
            document = read_document(path, shown)
        except OSError as error:
            raise SpecError([replace(place, message=_unreadable(path, error))]) from None

        here = Problem(("extends",), "", shown, document.lines.get(("extends",)))
        extends = document.data.pop("extends", None) or []
        names = extends if isinstance(extends, list) else [extends]
        if not all(isinstance(name, str) and name.isprintable() for name in names):
            raise SpecError([replace(here, message="give a file's name, or a list of them.")])
        _anchor_paths(document.data, real.parent)
        self._open[real] = shown
        bases = [base for name in names for base in self.read(path.parent / name, here)]
        del self._open[real]
        return [*bases, document]


def _anchor_paths(data: dict[str, Any], folder: Path) -> None:
    """A path in a file is relative to that file, wherever the command runs."""
    section = data.get("kubernetes")
    if isinstance(section, dict) and isinstance(kubeconfig := section.get("kubeconfig"), str):
        section["kubeconfig"] = str(folder / os.path.expanduser(kubeconfig))  # noqa: PTH111


def _shown(path: Path) -> str:
    absolute = Path(os.path.normpath(path.absolute()))
    return str(absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else absolute)


def _unreadable(path: Path, error: OSError) -> str:
    if not isinstance(error, FileNotFoundError):
        return f"cannot read {_shown(path)}: {error.strerror}."
    siblings = sorted(file.name for file in path.parent.glob("*.y*ml") if not file.name.startswith("Pulumi."))
    advice = suggest(path.name, siblings) if siblings else "Create it, or start with `daskstack init`."
    return f"there is no file {_shown(path)}. {advice}"
