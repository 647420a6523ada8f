"""A wait for a scheduler: its reason, when to tell that, and its end."""

import re
import time

from daskstack.errors import ConnectError, printable
from daskstack.protocol.client_controller import WakeProgress
from daskstack.protocol.progress import STEP_WORDS, Progress, describe_step
from daskstack.protocol.units import NODE_COMING, Step, Trouble, step_of
from daskstack.runtime.news import say
from daskstack.runtime.progress import QUIET_SECONDS, ProgressView
from daskstack.runtime.scheduler_endings import describe

REMINDER_SECONDS = 30
_STARTING, _LOADING = "starting", "loading your code"
# How a reason of the platform's begins, where the controller's own are sentences.
_PLATFORM_REASON = re.compile(r"([A-Z]\w+)(:|\.|$)")
_ON_COURSE = (NODE_COMING, "Pulling", "Pulled")
# The line is renewed each second, so a wait whose event loop has stopped leaves none behind.
_LINE_SECONDS = 2


class WakeWait:
    """One wait for a scheduler, over however many connections it takes."""

    def __init__(self, env: str, model: str, timeout: float) -> None:
        self._env, self.model, self.reason = env, model, _STARTING
        self.view = ProgressView(model)
        self._step: Step = "process"
        self._usual_seconds, self._has_failed = 0.0, False
        self._is_silent = False
        # The `Attach.process` of a scheduler that is starting over with new code. Its successor is awaited.
        self.restarting: str | None = None
        self._timeout, self._began = timeout, time.monotonic()
        self._told: str | None = None
        self._told_at = 0.0

    def hear(self, progress: WakeProgress) -> None:
        if self.restarting is not None and (progress.ready or progress.silent):
            self.reason = _LOADING
            return
        if progress.ready and self._is_silent and self._told:
            say(f"the scheduler of {self.model} answers again")
        self._is_silent, self.reason = progress.silent, progress.reason or _STARTING
        self._step, self._usual_seconds = progress.step, progress.usual_seconds
        self._has_failed = progress.failure is not None
        if progress.failure and not progress.silent:
            failure = describe(progress.failure, self._env, self.model)
            separator = "\n" if "\n" in self.reason else ". "
            self.reason = f"{self.reason.removesuffix('.')}{separator}The last scheduler {failure}"

    def seconds_left(self) -> float:
        """Also tells the user the reason when that is due, and raises when no time is left."""
        waited = time.monotonic() - self._began
        if waited >= self._timeout:
            failed_to = "answer" if self._is_silent else "start"
            raise ConnectError(
                f"The scheduler of {self.model!r} did not {failed_to} in {self._timeout:g} s: "
                f"{printable(self.reason)}"
            )
        start, words = self._describe(waited)
        self.view.show([start] if start else [], _LINE_SECONDS)
        if waited >= QUIET_SECONDS and (
            self.reason != self._told or waited - self._told_at >= REMINDER_SECONDS
        ):
            self.view.tell(f"waking {self.model}: {words}")
            self._told, self._told_at = self.reason, waited
        return self._timeout - waited

    def _describe(self, waited: float) -> tuple[Progress | None, str]:
        """The start, unless the wait is for something else, and the words for it."""
        if self.reason == _LOADING:
            return Progress(_LOADING, waited), describe_step(_LOADING, waited, 0)
        if found := _PLATFORM_REASON.match(self.reason):
            detail, is_on_course = self.reason, found[1] in _ON_COURSE and not self._has_failed
            # A controller of an earlier release names no step.
            step = step_of(Trouble("progress", found[1])) if self._step == "process" else self._step
        elif self.reason.startswith(_STARTING):
            detail = self.reason.removeprefix(_STARTING).lstrip(". ")
            step, is_on_course = self._step, not detail
        else:
            return None, self.reason
        start = Progress(STEP_WORDS[step], waited, self._usual_seconds, "" if is_on_course else detail)
        return start, describe_step(start.doing, waited, start.usual_seconds, detail)
