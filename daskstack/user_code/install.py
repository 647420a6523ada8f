"""Compares users' code with the image's, and unpacks it over that."""

import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

from daskstack.errors import CodeError
from daskstack.user_code import limits, overlay, places
from daskstack.user_code.code import MANIFEST_FILE, Code
from daskstack.user_code.image import Image, can_change, is_package, locate
from daskstack.user_code.manifest import EXTENSION_SUFFIXES, MODULE_SUFFIXES, Manifest, content_hash


def image_has(manifest: Manifest, *, is_mutable: bool) -> bool:
    """Whether this process can import the same code, but for the script, from files that cannot change."""
    image = Image()
    return all(
        _is_same(
            image.copies(top), top, [path for path in paths if path != manifest.script], manifest, is_mutable
        )
        for top, paths in _entries(manifest).items()
        if paths != [manifest.script]
    )


def lacking(manifest: Manifest) -> list[str]:
    """The borrowed files that the image does not have at their size."""
    image = Image()
    copies = {top: image.copies(top) for top in _entries(manifest)}
    return sorted(
        path for path in manifest.borrowed if not _lends(copies[path.partition("/")[0]], path, manifest)
    )


def unpack(code: Code, folder: Path, *, is_mutable: bool) -> None:
    """Makes `folder`, which must be this code's alone, an import root. It appears whole or not at all."""
    if (folder / MANIFEST_FILE).exists():
        return
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=f".{folder.name}-", dir=folder.parent))
        try:
            _write(code, draft, is_mutable)
            draft.chmod(0o755)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        # Another process may have finished first.
        if not (folder / MANIFEST_FILE).exists():
            raise CodeError(
                f"Cannot unpack your code into {folder}: {error}. Make room there, or use code=False."
            ) from error


def _write(code: Code, folder: Path, is_mutable: bool) -> None:
    manifest, image = code.manifest, Image()
    roots: dict[Path, None] = {}
    entries = {top: (paths, image.copies(top)) for top, paths in _entries(manifest).items()}
    same = _left_to_image(entries, manifest, is_mutable)
    for top, (paths, copies) in entries.items():
        if top not in same:
            for parent in {os.path.dirname(path.rstrip("/")) for path in paths}:
                (folder / parent).mkdir(parents=True, exist_ok=True)
            for path in paths:
                _write_file(code, path, f"{folder}/{path.rstrip('/')}", copies)
            _lay_over(copies, folder / top, manifest)
        roots |= dict.fromkeys(copy.parent for copy in copies)
    if entries.keys() - same:
        for root in roots:
            overlay.link_siblings(root, folder, manifest, skipped=same)
    (folder / MANIFEST_FILE).write_text(manifest.digest)


def _left_to_image(
    entries: dict[str, tuple[list[str], list[Path]]], manifest: Manifest, is_mutable: bool
) -> set[str]:
    same = {
        top
        for top, (paths, copies) in entries.items()
        if manifest.script not in paths and _is_same(copies, top, paths, manifest, is_mutable)
    }
    if same == entries.keys():
        return same
    # Modules find data from their own `__file__`, so new data needs them beside it, as new modules need data.
    data = {top for top, (paths, _) in entries.items() if not all(map(_is_module, paths))}
    data -= {top for top in data if f"{top}/__init__.py" in manifest.files}
    if data - same:
        return {top for top in same - data if places.is_installed(str(entries[top][1][0]))}
    return same - data


def _is_module(path: str) -> bool:
    return path.endswith(MODULE_SUFFIXES)


def _write_file(code: Code, path: str, target: str, copies: list[Path]) -> None:
    # An extension of the client's was built for the client's machine.
    is_extension = path.endswith(EXTENSION_SUFFIXES)
    if (is_extension or path not in code.contents) and (own := locate(copies, path)):
        link = Path(target).with_name(own.name) if is_extension else Path(target)
        if not os.path.lexists(link):
            link.symlink_to(own)
    elif path in code.contents:
        with open(target, "wb") as file:
            file.write(code.contents[path])
        if path in code.manifest.executable:
            os.chmod(target, 0o755)


def _lay_over(copies: list[Path], target: Path, manifest: Manifest) -> None:
    if target.is_symlink() or not target.is_dir():
        return
    top = target.name
    for copy in filter(os.path.isdir, copies):
        overlay.link_missing(copy, target, top, manifest)
    # A namespace package would also search the image's folder. In site-packages, that holds others' modules.
    is_namespace = not is_package(target) and not any(map(is_package, copies))
    is_shared = any(places.is_installed(str(copy)) for copy in copies)
    deleted = (path for copy in copies for path in overlay.deleted_modules(copy, top, manifest))
    if is_namespace and not is_shared and top in manifest.modules and any(deleted):
        (target / "__init__.py").touch()


def _entries(manifest: Manifest) -> dict[str, list[str]]:
    entries = defaultdict(list)
    for path in (*manifest.files, *manifest.borrowed):
        entries[path.partition("/")[0]].append(path)
    return entries


def _is_same(copies: list[Path], top: str, paths: list[str], manifest: Manifest, is_mutable: bool) -> bool:
    for path in paths:
        own = locate(copies, path)
        if own is None or can_change(own, is_mutable=is_mutable):
            return False
        if path in manifest.borrowed:
            if not _lends(copies, path, manifest):
                return False
        elif not path.endswith(EXTENSION_SUFFIXES) and not _has_content(own, path, manifest):
            return False
    for copy in filter(os.path.isdir, copies):
        is_shared = not is_package(copy) and places.is_installed(str(copy))
        for path in overlay.deleted_modules(copy, top, manifest):
            # Other distributions add their own packages to a namespace.
            if not is_shared or any(f"{path.rpartition('/')[0]}/__init__.py" == one for one in paths):
                return False
    return True


def _has_content(file: Path, path: str, manifest: Manifest) -> bool:
    try:
        if not file.is_file() or file.stat().st_size > limits.MOST_BYTES:
            return False
        # Installers drop the executable bit of modules, which do not need it.
        if path in manifest.executable and not path.endswith(".py") and not os.access(file, os.X_OK):
            return False
        return content_hash(file.read_bytes()) == manifest.files[path]
    except OSError:
        return False


def _lends(copies: list[Path], path: str, manifest: Manifest) -> bool:
    own = locate(copies, path)
    if own is None:
        return False
    if path.endswith("/"):
        return own.is_dir()
    return path.endswith(EXTENSION_SUFFIXES) or own.stat().st_size == manifest.borrowed[path]
