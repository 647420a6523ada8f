"""Which code a job sends, and telling the job when its files have changed since."""

import time
from pathlib import Path

from daskstack.protocol.outputs import Outputs
from daskstack.runtime.news import say
from daskstack.runtime.transport.membership import is_part_of
from daskstack.user_code.code import NO_CODE, Code
from daskstack.user_code.collect import Choice, collect, collect_folder
from daskstack.user_code.store import own_code

_MOST_NAMED = 5
_LOOK_SECONDS = 1


def code_for(
    outputs: Outputs, model: str, choice: Choice, *, script: Path | None = None, by_name: bool = False
) -> Code:
    # A task's own calls are part of its job, and must see the same version.
    if script is None and isinstance(choice, bool) and is_part_of(outputs, None if choice else model):
        return own_code()
    code = collect(choice, script=script, by_name=by_name)
    if code.left_out:
        names = ", ".join(code.left_out[:_MOST_NAMED]) + (", ..." if code.left_out[_MOST_NAMED:] else "")
        say(
            f"not sending {names}: too large, and not imported so far. To choose, give `code` a list of paths"
        )
    return _image_code(outputs) if code.manifest.is_empty else code


def _image_code(outputs: Outputs) -> Code:
    """On `local` the project's folder stands for the image, and warm workers would not see an edit to it."""
    if outputs.local_folder is None or not outputs.local_folder.exists():
        return NO_CODE
    return collect_folder(outputs.local_folder.parents[2])


class EditWatch:
    """A notebook's client outlives edits, and its results must not be taken for those of the new code."""

    def __init__(self, code: Code, remedy: str) -> None:
        self._code, self._remedy = code, remedy
        self._next_look = time.monotonic() + _LOOK_SECONDS

    def look(self) -> None:
        """Call it when work is submitted."""
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            if self._code.has_changed():
                self._code = NO_CODE
                say(f"your code has changed, and this job keeps the version it began with. {self._remedy}")
