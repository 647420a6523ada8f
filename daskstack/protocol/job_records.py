"""What a job is asked to run, and what became of it. Times are seconds since the epoch."""

from dataclasses import dataclass, field
from typing import Literal

JobState = Literal["pending", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[JobState, ...] = ("pending", "running")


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
