"""The versions of users' code that one instance has, and the one that its processes import."""

import functools
import importlib
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

from daskstack.host.files import write_private
from daskstack.protocol.constants import IMAGE_VARIABLE, USER_CODE_VARIABLE
from daskstack.protocol.messages import from_data
from daskstack.user_code.code import MANIFEST_FILE, NO_CODE, Code
from daskstack.user_code.install import unpack
from daskstack.user_code.manifest import Manifest

# So that going back and forth between a few versions sends nothing.
_KEPT = 4


def is_image_mutable() -> bool:
    """On `local`, folders that the user edits stand for the image."""
    return IMAGE_VARIABLE not in os.environ


def own_code() -> Code:
    """In a task or under `daskstack run`, the code that this process was given."""
    archive = os.environ.get(USER_CODE_VARIABLE)
    return Code.from_archive(Path(archive).read_bytes()) if archive else NO_CODE


@functools.lru_cache(maxsize=1)
def _read(archive: Path) -> bytes:
    return archive.read_bytes()


class CodeStore:
    """Versions go by their digest, which is empty for the image's own code."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # In a file, since it must outlast an `exec` and reach a nanny's new children.
        self._choice = folder / "current"

    @property
    def active(self) -> str:
        return Path(os.environ.get(USER_CODE_VARIABLE, "")).stem

    def digests(self) -> list[str]:
        """From the one that was used longest ago."""
        return [path.stem for path in sorted(self._folder.glob("*.zip"), key=os.path.getmtime)]

    def archive(self) -> bytes:
        """Of the active version, which is not the image's."""
        return _read(self._archive(self.active))

    def manifest(self) -> Manifest:
        """Of the active version."""
        if not self.active:
            return Manifest()
        with zipfile.ZipFile(self._archive(self.active)) as archive:
            return from_data(Manifest, json.loads(archive.read(MANIFEST_FILE)))

    def add(self, code: Code) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        unpack(code, self._folder / code.manifest.digest, is_mutable=is_image_mutable())
        write_private(self._archive(code.manifest.digest), code.archive())
        for digest in set(self.digests()[:-_KEPT]) - {self.active}:
            self._archive(digest).unlink(missing_ok=True)
            shutil.rmtree(self._folder / digest, ignore_errors=True)

    def choose(self, digest: str) -> bool:
        """Import from this version. False if the process has imported from another, and must start over."""
        if digest == self.active:
            return True
        names = {name for one in (self.active, digest) if one for name in self._modules(one)}
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(self._choice, digest.encode())
        if digest:
            self._archive(digest).touch()
        self.activate()
        return names.isdisjoint(sys.modules)

    def activate(self) -> None:
        """Put the chosen version first on the path of this process, and of those that it starts."""
        digest = self._choice.read_text() if self._choice.exists() else ""
        first = [str(self._folder / digest)] if digest else []

        def with_choice(entries: list[str]) -> list[str]:
            return [*first, *(entry for entry in entries if Path(entry).parent != self._folder)]

        sys.path[:] = with_choice(sys.path)
        importlib.invalidate_caches()
        inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
        variables = {
            "PYTHONPATH": os.pathsep.join(with_choice(inherited)),
            USER_CODE_VARIABLE: str(self._archive(digest)) if digest else "",
        }
        for name, value in variables.items():
            if value:
                os.environ[name] = value
            else:
                os.environ.pop(name, None)

    def _archive(self, digest: str) -> Path:
        return self._folder / f"{digest}.zip"

    def _modules(self, digest: str) -> set[str]:
        return {path.name.partition(".")[0] for path in (self._folder / digest).glob("[!.]*")}
