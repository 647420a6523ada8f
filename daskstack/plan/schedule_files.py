"""The script and the modules that a schedule runs, read from the project when it is deployed."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from daskstack.errors import CodeError, Problem, SpecError, suggest
from daskstack.protocol.job_records import LARGEST_SCRIPT
from daskstack.spec import ScheduleSpec
from daskstack.spec.yaml_reader import KeyPath
from daskstack.user_code.collect import collect, collect_folder
from daskstack.user_code.exclusions import is_secret


@dataclass(frozen=True)
class ScheduleFiles:
    """The same on any machine for the same files, so that an `up` there changes nothing."""

    # By SHA-256: the script, and then the archive of the modules if any are sent.
    contents: dict[str, bytes] = field(default_factory=dict, repr=False)
    # These are as in a `JobSpec`.
    script_digest: str = ""
    archive_digest: str = ""
    code: str = ""
    script_in_code: str = ""


def read_files(
    project: Path, specs: Mapping[str, ScheduleSpec], *, is_local: bool
) -> dict[str, ScheduleFiles]:
    """By the schedule's name. Raises one SpecError for all that cannot be sent."""
    files: dict[str, ScheduleFiles] = {}
    problems: list[Problem] = []
    # The schedules of many models tend to share one script.
    known: dict[tuple[str, str], ScheduleFiles] = {}
    for name, spec in specs.items():
        key = (spec.script, repr(spec.code))
        try:
            files[name] = known[key] = known.get(key) or _read(project, ("schedules", name), spec, is_local)
        except SpecError as error:
            problems += error.problems
    if problems:
        raise SpecError(problems)
    return files


def _read(project: Path, path: KeyPath, spec: ScheduleSpec, is_local: bool) -> ScheduleFiles:
    script = Path(os.path.realpath(project / os.path.expanduser(spec.script)))  # noqa: PTH111
    try:
        source = _source(project, script, spec.script)
    except ValueError as error:
        raise SpecError([Problem((*path, "script"), str(error))]) from None
    choice: bool | list[Path] = spec.code is True
    if isinstance(spec.code, list):
        choice = [project / os.path.expanduser(one) for one in spec.code]  # noqa: PTH111
        pairs = zip(spec.code, choice, strict=True)
        if absent := [_absent(project, written) for written, one in pairs if not os.path.exists(one)]:  # noqa: PTH110
            raise SpecError([Problem((*path, "code"), message) for message in absent])
    try:
        code = collect(choice, script=script, project=project)
    except CodeError as error:
        raise SpecError([Problem((*path, "code"), str(error))]) from None
    script_digest = hashlib.sha256(source).hexdigest()
    if code.manifest.is_empty:
        if not is_local:
            return ScheduleFiles({script_digest: source}, script_digest)
        # On `local` the project's folder stands for the image, as it does for `daskstack run`.
        code = collect_folder(project)
    archive = code.exact_archive()
    archive_digest = hashlib.sha256(archive).hexdigest()
    contents = {script_digest: source, archive_digest: archive}
    return ScheduleFiles(
        contents, script_digest, archive_digest, code.manifest.digest, code.path_of(script) or ""
    )


def _source(project: Path, script: Path, written: str) -> bytes:
    try:
        if script.exists() and not script.is_file():
            raise ValueError(f"{written} is not a file. Name the script itself.")
        with script.open("rb") as file:
            source = file.read(LARGEST_SCRIPT + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(_absent(project, written)) from None
    except OSError as error:
        raise ValueError(f"cannot read {written:.200}: {error.strerror}.") from None
    if len(source) > LARGEST_SCRIPT:
        raise ValueError(f"{written} is over {LARGEST_SCRIPT:,} bytes. Move its bulk into a module.")
    if script.suffix in (".ipynb", ".sh"):
        raise ValueError(f"{written} is not Python. Name a Python file, which may start other programs.")
    if is_secret(script.name, source):
        raise ValueError(f"{written} holds a key, and keys are never sent. Read it from a variable of env.")
    return source


def _absent(project: Path, written: str) -> str:
    wanted, (first, _, rest) = project / written, written.partition(" ")
    others = [os.path.relpath(project / "stacks" / written, project), written.replace("\\", "/")]
    if meant := next((one for one in others if os.path.exists(project / one)), None):  # noqa: PTH110
        advice = f"Did you mean {meant!r}?"
    elif rest and (first.startswith("python") or os.path.exists(project / first)):  # noqa: PTH110
        advice = "Give only the path here, and the arguments under args."
    else:
        siblings = sorted(os.path.relpath(one, project) for one in wanted.parent.glob("*.py"))
        advice = suggest(written, siblings) if siblings else "Create it, or mend the path."
    return f"there is no {written:.200} in the project's folder, {project}. {advice}"
