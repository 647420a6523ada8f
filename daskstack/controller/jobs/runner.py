"""What the jobs' desk needs of the place where they run."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from typing import ClassVar

from daskstack.controller.jobs.lines import Batch
from daskstack.protocol.job_records import Attempt, JobRecord, JobSpec
from daskstack.protocol.job_requests import LocalSetting


class RefusedError(Exception):
    """A sentence for people on why a request cannot be met. Sending it again would not help."""


class Runner(ABC):
    """A job runs, retries and times out without the controller, which only looks on and records.

    Every method raises OSError if it is worth trying again.
    """

    # How often to look at a job of which `on_change` has said nothing.
    POLL_SECONDS: ClassVar[float] = 1

    def __init__(self) -> None:
        self.on_change: Callable[[str], None] = lambda job: None

    @abstractmethod
    async def start(self) -> None:
        """Complete the view."""

    async def watch(self) -> None:  # noqa: B027
        """Keep the view current, and call `on_change` with the id of each job that changed."""

    @abstractmethod
    def jobs(self) -> Collection[str]:
        """The ids of all that it has, whoever started them."""

    @abstractmethod
    def describe(self, job: str) -> JobRecord | None:
        """The record of a job as it was made. None if it has no such job."""

    @abstractmethod
    async def launch(self, job: str, spec: JobSpec, items: Sequence[str], local: LocalSetting | None) -> None:
        """`items` are the script and each part of the archive, on the shelf of files. Raises RefusedError."""

    @abstractmethod
    def observe(self, record: JobRecord, now: float) -> JobRecord:
        """The record, brought up to date. Attempts are only added, and one that has ended stays as it is."""

    @abstractmethod
    async def stop(self, job: str) -> None:
        """Send SIGTERM, and SIGKILL after the grace, and make no further attempt."""

    @abstractmethod
    async def release(self, job: str) -> None:
        """Its record is final and stored. End whatever still runs or waits, but keep the logs."""

    @abstractmethod
    async def discard(self, record: JobRecord) -> None:
        """Remove all that is left of a finished job."""

    @abstractmethod
    def log(self, job: str, attempt: Attempt, after: int, *, follow: bool) -> AsyncGenerator[Batch, None]:
        """The lines that are stamped later than `after`. Yields nothing at all if the log is not kept."""

    @abstractmethod
    async def end_of_log(self, job: str, attempt: Attempt) -> Batch:
        """Of an attempt that has ended, it also makes sure that `log` has something to read from now on."""

    def origins(self, job: str) -> list[str]:
        """Where a job that somebody else made has its script and each part of its archive."""
        return []

    async def read_origin(self, origin: str) -> bytes | None:
        return None
