"""Notices that collected code has been edited."""

import os
from collections.abc import Callable

from daskstack.errors import CodeError
from daskstack.user_code.selection import Selection


class Watch:
    def __init__(self, selection: Selection, select: Callable[[], Selection]) -> None:
        self._select = select
        self._files = selection.files()
        self._folders = _folders(selection)

    def has_changed(self) -> bool:
        if any(_differs(file.origin, file.status) for file in self._files.values()):
            return True
        if not any(_differs(folder, status) for folder, status in self._folders.items()):
            return False
        # Logs and bytecode change a folder too, so only the rules can tell whether a new file counts.
        try:
            selection = self._select()
        except CodeError:
            return True
        folders = tuple(f"{folder}/" for folder in self._folders)
        for path, file in selection.files().items():
            if path not in self._files and file.origin.startswith(folders):
                return True
        self._folders = {
            folder: status for folder, status in _folders(selection).items() if folder in self._folders
        }
        return False


def _folders(selection: Selection) -> dict[str, os.stat_result]:
    folders = dict(selection.roots.folders)
    for tree in selection.trees:
        folders |= tree.folders
    return folders


def _differs(path: str, before: os.stat_result) -> bool:
    try:
        now = os.stat(path)
    except OSError:
        return True
    return (now.st_mtime_ns, now.st_ctime_ns, now.st_size) != (
        before.st_mtime_ns,
        before.st_ctime_ns,
        before.st_size,
    )
