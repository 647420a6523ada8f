"""What one version of a user's code consists of."""

import functools
import hashlib
import json
from dataclasses import dataclass, field

FORMAT = 1
EXTENSION_SUFFIXES = (".so", ".pyd")
MODULE_SUFFIXES = (".py", *EXTENSION_SUFFIXES)


def content_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def import_name(name: str) -> str:
    """The module that a file or folder of this name gives. Any other name is returned as it is."""
    if name.endswith(".py"):
        return name[:-3]
    return name.partition(".")[0] if name.endswith(EXTENSION_SUFFIXES) else name


@dataclass(frozen=True)
class Manifest:
    """Every path is in POSIX form, and relative to one import root."""

    # The hash of each file's content.
    files: dict[str, str] = field(default_factory=dict)
    # The job's own script, if it is in `files` and nothing imports it.
    script: str = ""
    # The sizes of files too large to send. A folder with too many files ends in "/", and has size 0.
    borrowed: dict[str, int] = field(default_factory=dict)
    executable: frozenset[str] = frozenset()
    # Modules and packages that the client has but must not send. So the image's copies were not deleted.
    withheld: frozenset[str] = frozenset()
    version: int = FORMAT

    @functools.cached_property
    def digest(self) -> str:
        if not self.files and not self.borrowed:
            return ""
        text = json.dumps(
            [self.files, self.borrowed, sorted(self.executable), sorted(self.withheld)], sort_keys=True
        )
        return content_hash(text.encode())[:16]

    @property
    def modules(self) -> set[str]:
        """The top-level names that can be imported."""
        paths = (path for path in (*self.files, *self.borrowed) if path.endswith(MODULE_SUFFIXES))
        names = {import_name(path.partition("/")[0]) for path in paths}
        return {name for name in names if name.isidentifier()} - {"__init__", "__main__"}

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing but the script."""
        return not self.borrowed and self.files.keys() <= {self.script}

    def matches(self, other: "Manifest") -> bool:
        """Whether workers with `other` can serve this job, whose script travels by value."""
        return self._without(self.script) == other._without(self.script)

    def _without(self, script: str) -> tuple[object, ...]:
        files = {path: content for path, content in self.files.items() if path != script}
        return files, self.borrowed, self.executable - {script}, self.withheld
