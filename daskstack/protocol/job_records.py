"""What a job is asked to run, and what became of it. Times are seconds since the epoch."""

import json
import re
from dataclasses import dataclass, field
from typing import Literal

from daskstack.protocol.messages import to_data

JobState = Literal["pending", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[JobState, ...] = ("pending", "running")

# Between SIGTERM and SIGKILL.
GRACE_SECONDS = 5
# A finished job's record is kept this long, and its whole log this long, unless that many have come since.
RECORD_SECONDS, MOST_RECORDS = 30 * 86400, 6000
WHOLE_LOG_SECONDS, MOST_WHOLE_LOGS = 3 * 86400, 50
MOST_UNFINISHED = 200
MOST_RETRIES = 20
LARGEST_SCRIPT = 900_000
# Code of 32 MiB that does not compress, with its manifest.
LARGEST_ARCHIVE = 36 * 2**20
# The scripts and archives that are kept for retries. Those that were used longest ago make room.
MOST_FILES, MOST_FILE_BYTES = 500, 128 * 2**20
# As JSON. Nearly all of it is for the arguments.
LARGEST_SPEC = 16 * 2**10
_LONGEST_TIMEOUT = 100 * 365 * 86400


@dataclass(frozen=True)
class JobSpec:
    model: str
    # The script's path, as the user gave it.
    script: str
    arguments: list[str] = field(default_factory=list)
    name: str = ""
    user: str = ""
    # The SHA-256 of the script's content.
    script_digest: str = ""
    # The digest of the user's modules, and the SHA-256 of their archive. Both are empty if none are sent.
    code: str = ""
    archive_digest: str = ""
    # The script's path among those modules, if it is one of them.
    script_in_code: str = ""
    # What the job's own pod requests.
    cores: float = 0.5
    memory: int = 2 * 2**30
    gpus: int = 0
    retries: int = 0
    # Seconds for all attempts together.
    timeout: float | None = None
    # The schedule that it is a run of, and the id of the job that it repeats.
    schedule: str = ""
    retry_of: str = ""


@dataclass(frozen=True)
class Attempt:
    # Its pod, or its process on `local`.
    instance: str
    started: float | None = None
    ended: float | None = None
    # None if the script never gave one, as when its node was lost.
    exit_status: int | None = None
    # Why it ended, where the status does not say.
    reason: str = ""


@dataclass(frozen=True)
class LogLine:
    time: float
    text: str


@dataclass(frozen=True)
class JobRecord:
    id: str
    spec: JobSpec
    created: float
    state: JobState = "pending"
    # A "client" is a connected process that the stack did not start.
    kind: Literal["run", "client"] = "run"
    image: str = ""
    attempts: list[Attempt] = field(default_factory=list)
    ended: float | None = None
    exit_status: int | None = None
    # Why it waits, or why it ended.
    reason: str = ""
    # The end of its log. Lists of jobs leave it out.
    log: list[LogLine] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return self.state not in UNFINISHED


@dataclass(frozen=True)
class Schedule:
    name: str
    job: JobSpec
    cron: str
    timezone: str = "UTC"
    # What a run does when the last has not ended, in a CronJob's words.
    concurrency: Literal["Forbid", "Allow", "Replace"] = "Forbid"
    suspend: bool = False
    # The seconds by which a run may start late.
    starting_deadline: float = 3600
    # The time that its latest run was due, or before the first, when it was deployed.
    counted_from: float | None = None


def is_job_id(text: str) -> bool:
    """An id is also the name of a Kubernetes Job, and of a folder."""
    return re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", text) is not None


def spec_problem(spec: JobSpec) -> str | None:
    """Why no stack would run this job, as a sentence."""
    if not 0 <= spec.retries <= MOST_RETRIES:
        return f"A job may have 0 to {MOST_RETRIES} retries, and not {spec.retries}."
    if spec.timeout is not None and not 0 < spec.timeout <= _LONGEST_TIMEOUT:
        return "A job's timeout must be above 0 and below a hundred years. For none, leave it out."
    if not (0.001 <= spec.cores <= 2**20 and 0 < spec.memory < 2**60 and 0 <= spec.gpus <= 2**20):
        return "No machine has the CPU, memory or GPUs that the job asks for. Check their signs and units."
    if (size := len(json.dumps(to_data(spec)))) > LARGEST_SPEC:
        return (
            f"The job's arguments and names take {size:,} bytes, and the limit is {LARGEST_SPEC:,}. "
            "Put long input in a file among your code, or in a bucket."
        )
    if any("\0" in text for text in (*spec.arguments, spec.user, spec.script, spec.script_in_code)):
        return "An argument or a name of the job holds a NUL character, which no process can be given."
    return None
