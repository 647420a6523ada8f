"""Tells a model's jobs what happens to their work: in sentences, and for starts also in figures."""

import logging
from collections.abc import Iterable
from dataclasses import replace

from distributed import Scheduler

from daskstack.agent.dask_internals import job_hooks, scheduler_ops
from daskstack.protocol.client_scheduler import NEWS_TOPIC
from daskstack.protocol.messages import encode
from daskstack.protocol.progress import PROGRESS_TOPIC, Progress, ProgressReport

logger = logging.getLogger("distributed.daskstack")

# For each of the agent's steps.
_MOST_INCIDENTS = 5
# The number of waiting tasks may change at every step, so that alone is sent no more often than this.
_RECOUNT_SECONDS = 5


class News:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._incidents = 0
        self._shown: list[Progress] = []
        self._shown_at = 0.0
        self._shown_to: set[str] = set()

    def tell_incident(self, text: str) -> None:
        """About one instance. A zone's outage has thousands, so past the first few they are only counted."""
        self._incidents += 1
        if self._incidents <= _MOST_INCIDENTS:
            self.tell(text)

    def end_step(self) -> None:
        if (untold := self._incidents - _MOST_INCIDENTS) > 0:
            self.tell(f"and {untold} more like these")
        self._incidents = 0

    def tell(self, text: str) -> None:
        logger.info("%s", text)
        self._scheduler.log_event(NEWS_TOPIC, text)

    def show(self, starts: list[Progress], now: float) -> None:
        """Call it at each step. Clients count the seconds themselves, so only a change is sent."""
        if not starts and not self._shown:
            return
        scheduler = self._scheduler
        if self._has_changed(starts, now - self._shown_at):
            self._shown, self._shown_at, self._shown_to = starts, now, set()
        clients = {
            one for one in scheduler.client_comms if job_hooks.is_subscribed(scheduler, one, PROGRESS_TOPIC)
        }
        for client in clients - self._shown_to:
            scheduler_ops.send_event(scheduler, client, PROGRESS_TOPIC, encode(ProgressReport(starts)))
        self._shown_to = clients

    def _has_changed(self, starts: list[Progress], elapsed: float) -> bool:
        def gist(starts: list[Progress]) -> list[Progress]:
            return [replace(one, seconds=0, tasks=0) for one in starts]

        if gist(starts) != gist(self._shown):
            return True
        return elapsed >= _RECOUNT_SECONDS and any(
            new.tasks != old.tasks or abs(new.seconds - old.seconds - elapsed) > 1
            for new, old in zip(starts, self._shown, strict=True)
        )

    def repeat(self, text: str, clients: Iterable[str]) -> None:
        """For clients that have connected since it was told."""
        for client in clients:
            scheduler_ops.send_event(self._scheduler, client, NEWS_TOPIC, text)
