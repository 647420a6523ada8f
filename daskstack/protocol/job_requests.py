"""Between a client and the controller, about jobs: one request for each connection.

Any request may be answered with a `Refusal`, as all are by a controller before version 5.
"""

from dataclasses import dataclass, field

from daskstack.protocol.job_records import JobRecord, JobSpec, LogLine, Schedule
from daskstack.protocol.messages import Message

# A `Refusal` with this error lists similar ids in `known`.
NO_SUCH_JOB = "no such job"
# In Base64, a part of this size fits the controller's limit on a message.
PART_BYTES = 128 * 2**10


@dataclass(frozen=True)
class LocalSetting:
    """What a job on `local` takes over from the process that starts it. No record holds it."""

    folder: str
    variables: dict[str, str] = field(repr=False)
    # The script's absolute path.
    script: str = ""


@dataclass(frozen=True)
class StartJob(Message):
    """Answered by a `NeedFile` for each file that the controller lacks, and then by a `JobReport`."""

    OP = "start-job"
    # The client makes it up, so that a request which is sent again starts nothing.
    id: str
    spec: JobSpec
    local: LocalSetting | None = None


@dataclass(frozen=True)
class NeedFile(Message):
    """The client answers with the `FilePart`s of the script or the archive that has this SHA-256."""

    OP = "need-file"
    digest: str


@dataclass(frozen=True)
class FilePart(Message):
    OP = "file-part"
    base64: str
    is_last: bool


@dataclass(frozen=True)
class RetryJob(Message):
    """Starts the job `id` with the script and the code of the job `of`. Answered by a `JobReport`."""

    OP = "retry-job"
    id: str
    of: str
    user: str
    local: LocalSetting | None = None


@dataclass(frozen=True)
class CancelJob(Message):
    """Answered by a `JobReport`, once the job has ended."""

    OP = "cancel-job"
    id: str
    user: str


@dataclass(frozen=True)
class GetJob(Message):
    """Answered by a `JobReport`, and with `follow` by one for each change until the job has ended."""

    OP = "get-job"
    id: str
    follow: bool = False


@dataclass(frozen=True)
class JobReport(Message):
    OP = "job-report"
    job: JobRecord


@dataclass(frozen=True)
class FollowJob(Message):
    """Answered by `JobOutput`s and `JobReport`s. The controller closes after a last `JobReport`.

    The report of a finished job comes only after all of its output.
    """

    OP = "follow-job"
    id: str
    # Without it, only the log so far.
    follow: bool = True
    since: float = 0
    # That of the last `JobOutput` which the client has.
    cursor: str = ""


@dataclass(frozen=True)
class JobOutput(Message):
    OP = "job-output"
    lines: list[LogLine]
    cursor: str
    # Whether earlier lines are no longer kept.
    is_cut: bool = False


@dataclass(frozen=True)
class ListJobs(Message):
    OP = "list-jobs"
    # Leaves out those that ended before this.
    since: float = 0


@dataclass(frozen=True)
class JobList(Message):
    OP = "job-list"
    # The oldest first.
    jobs: list[JobRecord]
    schedules: list[Schedule] = field(default_factory=list)
