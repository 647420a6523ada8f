"""A local job's folder: what the controller gives the job's keeper, and what the keeper reports."""

import json
from dataclasses import dataclass
from pathlib import Path

from daskstack.host.files import write_private
from daskstack.host.stack_folder import StackFolder
from daskstack.protocol.job_records import JobRecord
from daskstack.protocol.messages import from_data, to_data

# Begins the names under which a keeper holds the variables of whoever started the job. No file has them.
CALLER_PREFIX = "DASKSTACK_CALLER_"


@dataclass(frozen=True)
class Report:
    record: JobRecord
    # The name of its model's scheduler, whose recipe it runs with and whose logs it joins.
    unit: str
    version: int = 1


@dataclass(frozen=True)
class JobFolder:
    stack: StackFolder
    job: str

    @staticmethod
    def parent(stack: StackFolder) -> Path:
        return stack.root / "jobs"

    @property
    def root(self) -> Path:
        return self.parent(self.stack) / self.job

    @property
    def files(self) -> Path:
        return self.root / "files"

    @property
    def stop(self) -> Path:
        """Its existence cancels the job."""
        return self.root / "stop"

    @property
    def keeper(self) -> Path:
        """The record of the keeper's process. It sorts before its attempts', so `destroy` ends it first."""
        return self.stack.run / f"+keeper-{self.job}"

    def instance(self, number: int) -> str:
        return f"{self.job}.{number}"

    def read(self) -> Report | None:
        try:
            return from_data(Report, json.loads((self.root / "report.json").read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None

    def write(self, report: Report) -> None:
        write_private(self.root / "report.json", json.dumps(to_data(report)).encode())


def is_job_log(log: Path) -> bool:
    """No unit's instance has a dot in its name."""
    return "." in log.stem
