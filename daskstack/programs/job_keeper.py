"""Runs the attempts of one local job, and reports them in its folder, whether or not a controller is up."""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from daskstack.controller.jobs import outcomes
from daskstack.controller.local.job_attempt import POLL_SECONDS, RunningAttempt
from daskstack.controller.local.job_folder import CALLER_PREFIX, JobFolder, Report
from daskstack.host.stack_folder import Recipe, StackFolder
from daskstack.loops import Backoff
from daskstack.protocol import constants
from daskstack.protocol.job_manifest import SCRIPT
from daskstack.protocol.job_records import Attempt, JobRecord, JobSpec, JobState

_LONGEST_BACK_OFF_SECONDS = 30
_CANCELLED = "it was cancelled"


def memory_limit(spec: JobSpec) -> int:
    """The default is no limit here, since earlier releases let a local script have the whole machine."""
    return sys.maxsize if spec.memory == JobSpec.memory else spec.memory


def main(root: str, job: str, origin: str) -> None:
    """`origin` is where the user has the script."""
    folder = JobFolder(StackFolder(Path(root)), job)
    if (report := folder.read()) is None:
        sys.exit(f"The job {job} has no folder.")
    try:
        Keeper(folder, report, origin).run()
    except FileNotFoundError:
        if folder.root.exists():
            raise


class Keeper:
    def __init__(self, folder: JobFolder, report: Report, origin: str) -> None:
        self._folder, self._unit, self._record, self._origin = folder, report.unit, report.record, origin
        self._spec = report.record.spec

    def run(self) -> None:
        backoff = Backoff(1, _LONGEST_BACK_OFF_SECONDS)
        while not (reason := self._must_stop()):
            self._attempt()
            record = outcomes.ended_by_attempt(self._record)
            if record.state == "failed" and (reason := self._must_stop()):
                break
            if record.state == "succeeded" or len(record.attempts) > self._spec.retries:
                self._report(record)
                return
            self._report(outcomes.awaiting_retry(self._record))
            due = time.monotonic() + backoff.next_delay()
            while time.monotonic() < due and not self._must_stop():
                time.sleep(POLL_SECONDS)
        state: JobState = "cancelled" if reason == _CANCELLED else "failed"
        self._report(outcomes.ended_from_outside(self._record, state, reason, time.time()))

    def _must_stop(self) -> str:
        if self._folder.stop.exists() or not self._folder.root.exists():
            return _CANCELLED
        is_late = self._spec.timeout is not None and time.time() > self._record.created + self._spec.timeout
        return outcomes.timed_out(self._spec) if is_late else ""

    def _attempt(self) -> None:
        stack, earlier = self._folder.stack, self._record.attempts
        attempt = Attempt(self._folder.instance(len(earlier) + 1), started=time.time())
        log = stack.log(self._unit, attempt.instance)
        try:
            # Read each time, since an `up` may have replaced the model's environment.
            recipe = Recipe.read(stack.units / f"{self._unit}.json")
            for part in (stack.logs, log.parent):
                part.mkdir(exist_ok=True)
            with log.open("ab", buffering=0) as output:
                attempts, python = [*earlier, attempt], recipe.command[0]
                self._report(
                    replace(self._record, state="running", reason="", attempts=attempts, image=python)
                )
                running = RunningAttempt(stack.run / attempt.instance, self._folder.root / "output", output)
                launcher = [python, recipe.environment[constants.CODE_VARIABLE], "job"]
                status = running.run(
                    [*launcher, str(self._folder.files / SCRIPT), *self._spec.arguments],
                    self._variables(recipe),
                    self._must_stop,
                    (memory_limit(self._spec), outcomes.out_of_memory(self._spec)),
                )
            reason = running.stopped_for or outcomes.by_signal(status) if status else ""
            attempt = replace(attempt, exit_status=status, reason=reason)
        except (OSError, ValueError) as error:
            has_model = (stack.units / f"{self._unit}.json").exists()
            cause = str(error) if has_model else f"the stack no longer has the model {self._spec.model!r}"
            attempt = replace(attempt, started=None, reason=outcomes.clipped(f"it could not start: {cause}"))
        self._record = replace(self._record, attempts=[*earlier, replace(attempt, ended=time.time())])

    def _variables(self, recipe: Recipe) -> dict[str, str]:
        theirs = {
            name.removeprefix(CALLER_PREFIX): value
            for name, value in os.environ.items()
            if name.startswith(CALLER_PREFIX)
        }
        own = {
            constants.JOB_VARIABLE: self._record.id,
            constants.USER_VARIABLE: self._spec.user,
            constants.JOB_CODE_VARIABLE: str(self._folder.files),
            constants.JOB_SCRIPT_VARIABLE: self._spec.script_in_code,
            constants.JOB_ORIGIN_VARIABLE: self._origin,
        }
        return theirs | recipe.environment | own

    def _report(self, record: JobRecord) -> None:
        self._record = record
        self._folder.write(Report(record, self._unit))
