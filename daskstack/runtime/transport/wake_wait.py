"""A wait for a scheduler: its reason, when to tell that, and its end."""

import time

from daskstack.errors import ConnectError, printable
from daskstack.protocol.client_controller import WakeProgress
from daskstack.runtime.news import say
from daskstack.runtime.scheduler_endings import describe

QUIET_SECONDS = 3
REMINDER_SECONDS = 30


class WakeWait:
    """One wait for a scheduler, over however many connections it takes."""

    def __init__(self, env: str, model: str, timeout: float) -> None:
        self._env, self.model, self.reason = env, model, "starting"
        self._is_silent = False
        # The `Attach.process` of a scheduler that is starting over with new code. Its successor is awaited.
        self.restarting: str | None = None
        self._timeout, self._began = timeout, time.monotonic()
        self._told: str | None = None
        self._told_at = 0.0

    def hear(self, progress: WakeProgress) -> None:
        if self.restarting is not None and (progress.ready or progress.silent):
            self.reason = "loading your code"
            return
        if progress.ready and self._is_silent and self._told:
            say(f"the scheduler of {self.model} answers again")
        self._is_silent, self.reason = progress.silent, progress.reason or "starting"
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
        if waited >= QUIET_SECONDS and (
            self.reason != self._told or waited - self._told_at >= REMINDER_SECONDS
        ):
            say(f"waking {self.model}: {self.reason}")
            self._told, self._told_at = self.reason, waited
        return self._timeout - waited
