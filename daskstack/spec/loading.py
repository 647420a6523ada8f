"""A stack file and the files that it extends, as one validated spec."""

import difflib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from daskstack.errors import Problem, SpecError, suggest
from daskstack.spec.base import faults_of_values
from daskstack.spec.merging import merge
from daskstack.spec.stack import StackSpec
from daskstack.spec.yaml_reader import MAX_VALUES, Document, KeyPath, read_document

MAX_FILES = 32
# Top-level keys that start so are not read. They are a place for YAML anchors.
SCRATCH_PREFIX = "x-"

Check = Callable[[StackSpec], object]


def load_spec(path: str | os.PathLike[str], *, check: Check | None = None) -> StackSpec:
    """Read a stack file. Raises one SpecError that lists every fault with its file and line.

    `check` is run on the spec, and the faults that it raises get their file and line too.
    """
    chain = _Chain()
    chain.read(Path(path), Problem((), ""))
    documents = chain.documents
    data: dict[str, Any] = {}
    for document in documents:
        data = merge(data, document.data)
    problems = [problem for document in documents for problem in document.problems]
    if chain.gaps:
        # What a file that was not read declares is unknown, so names and required keys go unchecked.
        problems += [_locate(problem, documents) for problem in faults_of_values(StackSpec, data)]
        raise _in_order([*chain.gaps, *problems])
    if not documents[-1].size:
        # Taken at its word, a file that was lost in saving would remove every model.
        message = "the file is empty. Declare groups and models; to remove a stack, run `daskstack destroy`."
        raise SpecError([Problem((), message, documents[-1].file)])
    try:
        spec = StackSpec.model_validate(data)
        if check:
            check(spec)
    except SpecError as error:
        problems += [_locate(problem, documents) for problem in error.problems]
    if problems:
        raise _in_order(problems)
    return spec


def _in_order(problems: list[Problem]) -> SpecError:
    unique = dict.fromkeys(problems)
    return SpecError(sorted(unique, key=lambda problem: (problem.file or "", problem.line or 0)))


def _locate(problem: Problem, documents: Sequence[Document]) -> Problem:
    for length in range(len(problem.path), 0, -1):
        path = problem.path[:length]
        if holders := [document for document in reversed(documents) if path in document.lines]:
            # A key that is left empty did not give the value.
            holder = next((one for one in holders if not _is_empty(one.data, path)), holders[0])
            return replace(problem, file=holder.file, line=holder.lines[path])
    return replace(problem, file=documents[-1].file)


def _is_empty(data: Any, path: KeyPath) -> bool:
    for part in path:
        if not isinstance(data, dict):
            return False
        data = data.get(part)
    return data is None


class _Chain:
    """Follows `extends`, and gathers the files with the farthest first."""

    def __init__(self) -> None:
        self.documents: list[Document] = []
        # Why some files could not be read.
        self.gaps: list[Problem] = []
        self._open: dict[Path, str] = {}
        self._seen: set[Path] = set()
        self._values = 0

    def read(self, path: Path, named_at: Problem) -> None:
        shown, real = _shown(path), Path(os.path.realpath(path))
        if real in self._open:
            cycle = " -> ".join([*self._open.values(), shown])
            self.gaps.append(
                replace(named_at, message=f"these files form a cycle: {cycle}. Remove one link.")
            )
        # A base that two files share is laid once, or it would undo the first one's changes.
        if real in self._seen:
            return
        self._seen.add(real)
        if len(self._seen) > MAX_FILES:
            raise SpecError([replace(named_at, message=f"a stack may be made of {MAX_FILES} files at most.")])
        if document := self._parse(path, named_at):
            self._open[real] = shown
            here = Problem(("extends",), "", shown, document.lines.get(("extends",)))
            for name in self._take_extends(document, here):
                self.read(path.parent / name, here)
            del self._open[real]
            document.data = {
                key: value for key, value in document.data.items() if not key.startswith(SCRATCH_PREFIX)
            }
            _anchor_paths(document.data, real.parent)
            self.documents.append(document)

    def _parse(self, path: Path, named_at: Problem) -> Document | None:
        try:
            if path.exists() and not path.is_file():
                raise OSError(0, "it is not a file")
            document = read_document(path, _shown(path))
        except OSError as error:
            self.gaps.append(replace(named_at, message=_unreadable(path, error)))
            return None
        except SpecError as error:
            self.gaps += error.problems
            return None
        self._values += document.size
        if self._values > MAX_VALUES:
            message = f"together, the stack's files are over the limit of {MAX_VALUES:,} values."
            raise SpecError([replace(named_at, message=message)])
        return document

    def _take_extends(self, document: Document, here: Problem) -> list[str]:
        extends = document.data.pop("extends", None) or []
        for key in difflib.get_close_matches("extends", document.data, cutoff=0.8):
            del document.data[key]
            message = "unknown key. Did you mean 'extends'?"
            self.gaps.append(Problem((key,), message, document.file, document.lines[(key,)]))
        names = extends if isinstance(extends, list) else [extends]
        if all(isinstance(name, str) and name.isprintable() for name in names):
            return list(dict.fromkeys(names))
        self.gaps.append(replace(here, message="give a file's name, or a list of them."))
        return []


def _anchor_paths(data: dict[str, Any], folder: Path) -> None:
    """A path in a file is relative to that file, wherever the command runs."""
    owners = [data, *_entries(data.get("models"))]
    groups = [group for owner in owners for group in _entries(owner.get("groups"))]
    for holder, key in [(data.get("kubernetes"), "kubeconfig"), *((one, "pod_template") for one in groups)]:
        path = holder.get(key) if isinstance(holder, dict) else None
        if isinstance(path, str) and path and path.isprintable():
            holder[key] = str(folder / os.path.expanduser(path))  # type: ignore[index]  # noqa: PTH111


def _entries(named: object) -> list[dict[str, Any]]:
    return [entry for entry in named.values() if isinstance(entry, dict)] if isinstance(named, dict) else []


def _shown(path: Path) -> str:
    absolute = Path(os.path.normpath(path.absolute()))
    return str(absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else absolute)


def _unreadable(path: Path, error: OSError) -> str:
    if not isinstance(error, FileNotFoundError):
        return f"cannot read {_shown(path)}: {error.strerror}."
    siblings = sorted(file.name for file in path.parent.glob("*.y*ml") if not file.name.startswith("Pulumi."))
    advice = suggest(path.name, siblings) if siblings else "Create it, or start with `daskstack init`."
    return f"there is no file {_shown(path)}. {advice}"
