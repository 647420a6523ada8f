"""The environment check: telling a client how it differs from a model's images, before it crashes them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Literal

from daskstack.errors import EnvironmentMismatchError, EnvironmentMismatchWarning, printable
from daskstack.protocol.client_scheduler import InstalledPackages
from daskstack.protocol.package_versions import (
    Difference,
    Versions,
    differences,
    installed_versions,
    matching_install,
)
from daskstack.runtime.tables import text_table

Check = Literal["strict", "warn", "off"]

_MOST_ROWS = 15
_warned: set[tuple[str, str, Difference]] = set()


def table(found: Sequence[Difference]) -> str:
    places: dict[tuple[str, str, str, bool], list[str]] = {}
    for one in found:
        places.setdefault((one.package, one.ours, one.theirs, one.breaks), []).append(one.place)
    rows = [
        (package, ours, theirs, ", ".join(where), "breaks" if breaks else "")
        for (package, ours, theirs, breaks), where in places.items()
    ]
    more = f"\n... and {len(rows) - _MOST_ROWS} more" if len(rows) > _MOST_ROWS else ""
    return printable(text_table([("package", "here", "there", "in", ""), *rows[:_MOST_ROWS]]) + more)


def by_place(packages: InstalledPackages) -> dict[str, Versions]:
    """From what a scheduler says of itself and its groups."""
    own: dict[str, Versions] = {"the scheduler": packages.scheduler} if packages.scheduler else {}
    return own | {f"the group {name}": one for name, one in packages.groups.items()}


def check_environments(env: str, model: str, theirs: Mapping[str, Versions], check: Check) -> None:
    found = differences(installed_versions(), theirs) if check != "off" else []
    if check == "strict" and found and found[0].breaks:
        raise EnvironmentMismatchError(
            f"This process cannot exchange pickles with the model {model!r}:\n\n{table(found)}\n\n"
            "There are three ways out:\n"
            f"  1. Match it:             {printable(matching_install(theirs[found[0].place]))}\n"
            f"  2. Run in its image:     daskstack run {env} {model} script.py\n"
            f"  3. Call it by name:      daskstack.model({env!r}, {model!r}).submit('module:function', ...)"
        )
    if new := [one for one in found if (env, model, one) not in _warned]:
        _warned.update((env, model, one) for one in new)
        message = f"This process differs from the model {model!r}:\n{table(new)}"
        warnings.warn(message, EnvironmentMismatchWarning, stacklevel=1)
