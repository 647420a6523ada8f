"""The store of a local stack: a folder for each shelf, and a file for each item."""

from collections.abc import AsyncIterator
from pathlib import Path

from daskstack.controller.store import Store
from daskstack.host.files import write_private


class FileStore(Store):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, shelf: str, name: str) -> Path:
        return self._folder / shelf / name

    async def read_all(self, shelf: str) -> AsyncIterator[tuple[str, bytes]]:
        # Drafts begin with a dot.
        for path in sorted((self._folder / shelf).glob("[!.]*")):
            yield path.name, path.read_bytes()

    async def read(self, shelf: str, name: str) -> bytes | None:
        try:
            return self.path(shelf, name).read_bytes()
        except FileNotFoundError:
            return None

    async def write(self, shelf: str, name: str, content: bytes) -> None:
        # Without their parents, so that a stack's folder which `destroy` has removed stays away.
        self._folder.mkdir(exist_ok=True)
        (self._folder / shelf).mkdir(exist_ok=True)
        write_private(self.path(shelf, name), content)

    async def delete(self, shelf: str, name: str) -> None:
        self.path(shelf, name).unlink(missing_ok=True)
