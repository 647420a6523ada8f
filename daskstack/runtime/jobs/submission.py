"""What a client sends to start a job: its description, its script and its code."""

import hashlib
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path

from daskstack.errors import JobError
from daskstack.host.stack_folder import inherited_variables
from daskstack.host.user import current_user
from daskstack.protocol.job_records import LARGEST_SCRIPT, JobSpec, spec_problem
from daskstack.protocol.job_requests import LocalSetting, RetryJob, StartJob
from daskstack.protocol.outputs import Outputs
from daskstack.protocol.schedules import StartSchedule
from daskstack.runtime.jobs.options import LONGEST_NAME
from daskstack.user_code.code import Code


@dataclass
class Submission:
    request: StartJob | RetryJob | StartSchedule
    # By their SHA-256.
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    # Whether the controller may have all that it needs, so that giving up could leave a job behind.
    may_have_started: bool = False


def read_script(script: Path) -> bytes:
    try:
        if script.exists() and not script.is_file():
            raise JobError(f"{script} is not a file. Name the Python script to run.")
        with script.open("rb") as file:
            content = file.read(LARGEST_SCRIPT + 1)
    except OSError as error:
        raise JobError(f"Cannot read the script {script}: {error.strerror}. Check its path.") from None
    if len(content) > LARGEST_SCRIPT:
        raise JobError(f"{script} is over {LARGEST_SCRIPT:,} bytes. Move its bulk into a module.")
    return content


def new_job(outputs: Outputs, wanted: JobSpec, script: bytes, code: Code) -> Submission:
    """`wanted` has what the user chose. Who that is, and the digests, are added here."""
    path = Path(wanted.script)
    archive = code.archive() if code.manifest.digest else b""
    spec = replace(
        wanted,
        name=wanted.name or path.stem[:LONGEST_NAME],
        user=current_user(),
        script_digest=hashlib.sha256(script).hexdigest(),
        code=code.manifest.digest,
        archive_digest=hashlib.sha256(archive).hexdigest() if archive else "",
        script_in_code=code.path_of(path) or "",
    )
    if problem := spec_problem(spec):
        raise JobError(problem)
    request = StartJob(_new_id(), spec, _local_setting(outputs, str(path.resolve())))
    return Submission(request, {spec.script_digest: script, spec.archive_digest: archive})


def repeat_job(outputs: Outputs, of: str) -> Submission:
    return Submission(RetryJob(_new_id(), of, current_user(), _local_setting(outputs)))


def scheduled_job(schedule: str) -> Submission:
    return Submission(StartSchedule(_new_id(), schedule, current_user()))


def _new_id() -> str:
    return f"job-{secrets.token_hex(5)}"


def _local_setting(outputs: Outputs, script: str = "") -> LocalSetting | None:
    return LocalSetting(str(Path.cwd()), inherited_variables(), script) if outputs.target == "local" else None
