"""In a scheduler: passes what tasks print to the jobs that own them, and keeps none of it."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler

from daskstack.agent.clock import Clock
from daskstack.agent.dask_internals import job_hooks, scheduler_ops
from daskstack.agent.instances.registry import group_of
from daskstack.agent.jobs.allowance import BURST_LINES, Allowance
from daskstack.agent.jobs.owners import Owners
from daskstack.errors import count
from daskstack.protocol.jobs import OUTPUT_TOPIC, STDERR, WARNING, Line, Output, Printed
from daskstack.protocol.messages import from_data, to_data

_NOTICE_SECONDS = 5
_MOST_WARNINGS_REMEMBERED = 1000


@dataclass
class _Terminal:
    allowance: Allowance
    notices: Allowance
    # The lines that it has yet to be told were dropped, by group.
    dropped: Counter[str] = field(default_factory=Counter)
    noticed_at: float = -math.inf
    # The hashes of the warnings that it has had.
    warnings: set[int] = field(default_factory=set)
    # The number of the batch that its connection is to send next, and the lines in that.
    batch: int = -1
    unsent: int = 0


class OutputRelay:
    def __init__(self, scheduler: Scheduler, owners: Owners, clock: Clock) -> None:
        self._scheduler, self._owners, self._clock = scheduler, owners, clock
        self._terminals: dict[str, _Terminal] = {}
        job_hooks.divert_events(scheduler, OUTPUT_TOPIC, self._hear)

    def step(self) -> None:
        for client, terminal in self._terminals.items():
            self._notice_when_due(client, terminal)

    def client_left(self, client: str) -> None:
        self._terminals.pop(client, None)

    def task_ended(self, key: Any) -> None:
        """A job may exit as soon as it hears of its last task, so it is told of dropped lines first."""
        for job in self._owners.of(key) if self._terminals else ():
            terminal = self._terminals.get(job.client)
            if terminal and terminal.dropped and not self._owners.has_work(job) and terminal.notices.take(1):
                self._notice(job.client, terminal)

    def _hear(self, address: str, message: Any) -> None:
        printed, worker = from_data(Printed, message), self._scheduler.workers.get(address)
        group = (group_of(worker) if worker else None) or "worker"
        for job in self._owners.of(printed.key):
            if job.is_connected and job_hooks.is_subscribed(self._scheduler, job.client, OUTPUT_TOPIC):
                self._pass_on(job.client, group, printed)

    def _pass_on(self, client: str, group: str, printed: Printed) -> None:
        if client not in self._terminals:
            self._terminals[client] = _Terminal(Allowance(self._clock), Allowance(self._clock))
        terminal = self._terminals[client]
        lines = [line for line in printed.lines if line[0] != WARNING or hash(line) not in terminal.warnings]
        shown = lines[: terminal.allowance.take(min(len(lines), self._room(client, terminal)))]
        if len(terminal.warnings) >= _MOST_WARNINGS_REMEMBERED:
            terminal.warnings.clear()
        terminal.warnings.update(hash(line) for line in shown if line[0] == WARNING)
        self._send(client, terminal, group, shown)
        if dropped := printed.dropped + len(lines) - len(shown):
            terminal.dropped[group] += dropped
            self._notice_when_due(client, terminal)

    def _room(self, client: str, terminal: _Terminal) -> int:
        """A client that has stopped reading, as after Ctrl-Z, would have its lines pile up here."""
        if (batch := job_hooks.batches_sent(self._scheduler, client)) != terminal.batch:
            terminal.batch, terminal.unsent = batch, 0
        return max(BURST_LINES - terminal.unsent, 0)

    def _notice_when_due(self, client: str, terminal: _Terminal) -> None:
        is_due = terminal.dropped and self._clock() - terminal.noticed_at >= _NOTICE_SECONDS
        # The first is never held back, since a job may not wait for all of its tasks.
        if is_due and (terminal.noticed_at == -math.inf or self._room(client, terminal)):
            self._notice(client, terminal)

    def _notice(self, client: str, terminal: _Terminal) -> None:
        for group, lines in terminal.dropped.items():
            text = f"... {count(lines, 'line')} dropped. `daskstack logs` has all that tasks print."
            self._send(client, terminal, group, [(STDERR, text)])
        terminal.dropped.clear()
        terminal.noticed_at = self._clock()

    def _send(self, client: str, terminal: _Terminal, group: str, lines: list[Line]) -> None:
        if lines:
            terminal.unsent += len(lines)
            scheduler_ops.send_event(self._scheduler, client, OUTPUT_TOPIC, to_data(Output(group, lines)))
