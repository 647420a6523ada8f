"""How long the commands take to answer for 5,000 records: python -m benchmarks.records

Each time is that of the whole command, with Python's start and with finding the outputs.
"""

import asyncio
import hashlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import spread, timed
from benchmarks.made_up_usage import store_usage
from daskstack.controller.jobs import book
from daskstack.controller.journal import Journal
from daskstack.controller.local.file_store import FileStore
from daskstack.controller.store import Store
from daskstack.host.stack_folder import StackFolder
from daskstack.protocol.job_records import Attempt, JobRecord, JobSpec
from tests.support.waiting import until
from tests.support.workspace import LocalWorkspace

RECORDS = 5000
MODELS = [f"model-{index}" for index in range(60)]
MOST_SECONDS = 2
RUNS = 7
COMMANDS = ["jobs dev", "jobs dev --json", "usage dev", "usage dev --since 90d --by job --json"]


def made_up_jobs(now: float) -> list[JobRecord]:
    """A week's. One in five has failed three times."""
    chance, jobs = random.Random(0), []
    for index in range(RECORDS):
        digest = hashlib.sha256(str(index).encode()).hexdigest()
        job, created = f"job-{digest[:10]}", now - 6.9 * 86400 * (1 - index / RECORDS) - 3600
        statuses = [137] * 3 if chance.random() < 0.2 else [0]
        reason = "It ran out of memory. Give it more with --memory." if statuses[-1] else ""
        attempts = [
            Attempt(
                f"{job}-{number}", created + 600 * number + 5, created + 600 * (number + 1), status, reason
            )
            for number, status in enumerate(statuses)
        ]
        spec = JobSpec(
            chance.choice(MODELS),
            "jobs/backtest.py",
            ["--horizon", "48", "--day", str(index)],
            name="backtest",
            user=f"user-{chance.randrange(12)}",
            script_digest=digest,
            code=digest[:16],
            archive_digest=digest[::-1],
            retries=2,
        )
        jobs.append(
            JobRecord(
                job,
                spec,
                created,
                "failed" if statuses[-1] else "succeeded",
                image=f"registry.example.com/ml/{spec.model}:2026.03.{index % 30}",
                attempts=attempts,
                ended=attempts[-1].ended,
                exit_status=statuses[-1],
                reason=reason,
            )
        )
    return jobs


async def fill(store: Store) -> None:
    entries = Journal(store, book.SHELF, book.Entry, book.PER_PAGE)
    jobs = made_up_jobs(time.time())
    entries.update({job.id: book.Entry(job) for job in jobs})
    await entries.save()
    await store_usage(store, jobs, time.time())


def with_records(stack: Any) -> None:
    """Writes them behind the controller's back, and has the next controller load them."""
    (controller,) = (one for one in stack.processes() if one.cmdline()[2:3] == ["controller"])
    controller.suspend()
    asyncio.run(fill(FileStore(StackFolder(stack.root / ".daskstack/local/dev").store)))
    controller.kill()

    def listed() -> int:
        return len(json.loads(stack.cli("jobs", "dev", "--json", check=False).stdout or "[]"))

    until(lambda: listed() == RECORDS, "the records to be listed")


def main() -> int:
    status = 0
    with tempfile.TemporaryDirectory() as folder, LocalWorkspace(Path(folder) / "project") as stack:
        stack.up({"groups": {"cpu": {}}, "models": {name: {} for name in MODELS}})
        with_records(stack)
        stack.cli("outputs", "dev", "--output", file := stack.root / "outputs.json")
        for source, variables in {"Pulumi": {}, "a file": {"DASKSTACK_OUTPUTS": str(file)}}.items():
            for command in COMMANDS:

                def run(command: str = command, variables: dict[str, str] = variables) -> None:
                    stack.cli(*command.split(), **variables)

                status |= _report(f"{command}, with the outputs from {source}", run)
    return status


def _report(title: str, run: Callable[[], None]) -> bool:
    times = [timed(run) for _ in range(RUNS)]
    is_missed = statistics.median(times) > MOST_SECONDS
    print(
        f"{title}: {spread(times)}, goal at most {MOST_SECONDS} s: {'MISSED' if is_missed else 'met'}",
        flush=True,
    )
    return is_missed


if __name__ == "__main__":
    raise SystemExit(main())
