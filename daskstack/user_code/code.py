"""One version of a user's code, held in memory."""

import io
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from daskstack.errors import CodeError
from daskstack.protocol.messages import from_data, to_data
from daskstack.user_code import limits
from daskstack.user_code.manifest import FORMAT, Manifest, content_hash

# Dotfiles are never sent, so no user's file has this name.
MANIFEST_FILE = ".daskstack-code.json"
# The files stand end to end in one member, since a member for each would double the time to pack them.
CONTENTS_FILE, SIZES_FILE = "contents", "sizes.json"


@dataclass(eq=False)
class Code:
    manifest: Manifest
    contents: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    # Top-level entries that the program does not seem to use, and that did not fit. The largest is first.
    left_out: list[str] = field(default_factory=list)
    # Where on this machine each file was read.
    origins: Mapping[str, str] = field(default_factory=dict, repr=False)
    watch: Callable[[], bool] | None = field(default=None, repr=False)
    _archive: bytes | None = field(default=None, init=False, repr=False)

    def archive(self) -> bytes:
        """A zip file of the manifest, and of the files as they were when collected."""
        if self._archive is None:
            self._archive = self._pack(compress=True)
        return self._archive

    def exact_archive(self) -> bytes:
        """The same bytes on any machine. So it is not compressed, since builds of zlib differ."""
        return self._pack(compress=False)

    def _pack(self, *, compress: bool) -> bytes:
        import zipfile

        paths, buffer = sorted(self.contents), io.BytesIO()
        members = {
            MANIFEST_FILE: json.dumps(to_data(self.manifest), sort_keys=True).encode(),
            SIZES_FILE: json.dumps({path: len(self.contents[path]) for path in paths}).encode(),
            CONTENTS_FILE: b"".join(self.contents[path] for path in paths),
        }
        method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data, method, compresslevel=1)
        return buffer.getvalue()

    @classmethod
    def from_archive(cls, data: bytes) -> "Code":
        import zipfile
        import zlib

        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                # The manifest takes room too.
                if sum(member.file_size for member in archive.infolist()) > 2 * limits.MOST_BYTES:
                    raise ValueError("it unpacks to more than the limit")
                manifest = from_data(Manifest, json.loads(archive.read(MANIFEST_FILE)))
                _check(manifest)
                joined = io.BytesIO(archive.read(CONTENTS_FILE))
                sizes = from_data(dict[str, int], json.loads(archive.read(SIZES_FILE)))
            read = {path: joined.read(size) for path, size in sizes.items()}
            contents = {path: read[path] for path in manifest.files}
            for path, content in contents.items():
                if content_hash(content) != manifest.files[path]:
                    raise ValueError(f"{path} does not match its hash")
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
            raise CodeError(
                f"The archive of your code is damaged: {error}. Connect again to resend it."
            ) from None
        code = cls(manifest, contents)
        code._archive = data
        return code

    def has_changed(self) -> bool:
        """Whether a file has been edited, added or deleted since it was collected."""
        return self.watch is not None and self.watch()

    def path_of(self, file: Path) -> str | None:
        """The path in the manifest of a file on this machine. Of several, the shortest."""
        real = os.path.realpath(file)
        names = (os.sep + file.name, os.sep + Path(real).name)
        paths = [
            path
            for path, origin in self.origins.items()
            if origin.endswith(names) and os.path.realpath(origin) == real
        ]
        return min(paths, key=len, default=None)

    def refusal(self) -> CodeError:
        """The error for an image that lacks the borrowed files."""
        sizes = {path: len(data) for path, data in self.contents.items()} | self.manifest.borrowed
        return limits.too_large(sizes, "The image does not have the files that are over it.")


NO_CODE = Code(Manifest())


def _check(manifest: Manifest) -> None:
    if manifest.version > FORMAT:
        raise CodeError(
            f"Your code was packed in format {manifest.version}, and this stack reads format {FORMAT}. "
            "Run `daskstack up` with the client's release of daskstack."
        )
    for path in (
        *manifest.files,
        *manifest.withheld,
        *(path.removesuffix("/") for path in manifest.borrowed),
    ):
        if "\0" in path or any(not part or part[0] == "." for part in path.split("/")):
            raise ValueError(f"{path!r} is not a plain path inside the code's folder")
    folders = {path[:end] for path in manifest.files for end, letter in enumerate(path) if letter == "/"}
    if both := folders & manifest.files.keys():
        raise ValueError(f"{min(both)} is both a file and a folder")
