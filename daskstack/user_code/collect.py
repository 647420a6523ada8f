"""Takes the user's own modules, as they are now."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from daskstack.errors import CodeError
from daskstack.user_code import places
from daskstack.user_code.code import NO_CODE, Code
from daskstack.user_code.exclusions import is_excluded, is_secret
from daskstack.user_code.manifest import Manifest, content_hash
from daskstack.user_code.mentions import Mentions
from daskstack.user_code.roots import RESERVED, Roots, default_roots, main_file, project_roots
from daskstack.user_code.selection import Program, Selection
from daskstack.user_code.walk import Entry
from daskstack.user_code.watch import Watch

Choice = bool | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def collect(
    choice: Choice, *, script: Path | None = None, by_name: bool = False, project: Path | None = None
) -> Code:
    """`script` is one that will run in the image. With `by_name`, workers may import any module, even it.

    Given the script's `project`, the same files are found however this process's import path is set.
    """
    if choice is False:
        return NO_CODE
    paths = None if choice is True else _paths(choice)
    program = _program(script, by_name)

    def select() -> Selection:
        if paths is None:
            roots = _default_roots(program, project)
        else:
            from daskstack.user_code.named import named_roots

            roots = named_roots(paths, Mentions([program.source]))
        selection = Selection(roots, program)
        selection.choose()
        return selection

    return _code(select)


def collect_folder(root: Path) -> Code:
    """One import root, by the default rules. What is over the limit is borrowed or left out."""
    folder = os.path.realpath(root)

    def select() -> Selection:
        roots = Roots()
        roots.add_root(folder, is_first=True)
        selection = Selection(roots.settle(), Program(is_here=False, by_name=True))
        selection.choose(may_refuse=False)
        return selection

    return _code(select)


def _paths(choice: object) -> list[Path]:
    paths = []
    for item in choice if isinstance(choice, list | tuple) else [choice]:
        if not isinstance(item, str | os.PathLike) or not isinstance(os.fspath(item), str) or item == "":
            raise CodeError(
                f'code must be True, False, a path or a list such as ["src/ranker"], not {item!r:.80}.'
            )
        paths.append(Path(os.path.expanduser(item)))
    return paths


def _program(script: Path | None, by_name: bool) -> Program:
    file = os.path.realpath(script) if script else main_file()
    if file is None:
        # IPython keeps the cells that have run in `In`.
        cells = getattr(sys.modules.get("__main__"), "In", None)
        text = "\n".join(map(str, cells)) if isinstance(cells, list) else ""
        return Program(source=text.encode(errors="replace"), by_name=by_name)
    try:
        source = Path(file).read_bytes()
    except OSError as error:
        if script:
            raise CodeError(f"Cannot read the script {script}: {error.strerror}. Check its path.") from None
        source = b""
    return Program(file, source, is_remote=script is not None, is_here=script is None, by_name=by_name)


def _default_roots(program: Program, project: Path | None) -> Roots:
    if not (program.script and program.is_remote):
        return default_roots(None)
    roots = project_roots(program.script, project) if project else default_roots(program.script)
    folder, _, name = program.script.rpartition("/")
    # The user named the script, so it goes even if git ignores it.
    if not is_excluded(name) and name.removesuffix(".py") not in RESERVED and not places.is_installed(folder):
        roots.modules = [entry for entry in roots.modules if entry.origin != program.script]
        roots.named.append(Entry(name, program.script, False))
    return roots


def _code(select: Callable[[], Selection]) -> Code:
    selection = select()
    files = selection.files()
    contents = {}
    withheld = {path for tree in selection.trees for path in tree.withheld}
    for path, file in files.items():
        data = selection.read(file)
        if data is not None and not is_secret(path, data):
            contents[path] = data
        elif any(entry.path == path for entry in selection.roots.named):
            reason = "it cannot be read" if data is None else "it holds a key, and keys are never sent"
            raise CodeError(f"Cannot send {file.origin}: {reason}. Change the file, or leave it out.")
        elif path.endswith(".py"):
            withheld.add(path)
    origins = {path: files[path].origin for path in contents}
    manifest = Manifest(
        files={path: content_hash(data) for path, data in contents.items()},
        script=_exempt_script(selection.program, origins, contents),
        borrowed=selection.borrowed,
        executable=frozenset(path for path in contents if files[path].status.st_mode & 0o100),
        withheld=frozenset(withheld - contents.keys()),
    )
    return Code(manifest, contents, selection.left_out, origins, Watch(selection, select).has_changed)


def _exempt_script(program: Program, origins: dict[str, str], contents: dict[str, bytes]) -> str:
    paths = [path for path, origin in origins.items() if origin == program.script]
    if program.by_name or len(paths) != 1:
        return ""
    module = paths[0].removesuffix(".py").replace("/", ".")
    if program.is_here and module in sys.modules:
        return ""
    sources = (data for path, data in contents.items() if path.endswith(".py"))
    return "" if Mentions(sources).imports(module) else paths[0]
