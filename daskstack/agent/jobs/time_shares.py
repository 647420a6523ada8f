"""How one worker's time is shared between jobs: what each has had, and whose task starts next."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

# A job whose task has ended keeps the thread for this part of the others' longest task, within these bounds.
_HOLD_PART, _SHORTEST_HOLD_SECONDS, _LONGEST_HOLD_SECONDS = 0.1, 0.005, 0.1


@dataclass(frozen=True, eq=False)
class Want:
    """A job's next task, one that runs, or a thread that is held for one that may come."""

    job: int
    # Dask's. The lowest goes first, and it begins with the user's `priority=`, negated.
    priority: tuple[float, ...]
    resources: Mapping[str, float] = field(default_factory=dict)
    is_subtask: bool = False


@dataclass
class _Account:
    # The seconds of the whole worker that it has had. Only differences between jobs mean anything.
    used: float
    # When it came or last started a task, as a serial number.
    since: int
    has_had_turn: bool = False
    longest_task: float = 0


class TimeShares:
    """A job earns nothing while it does not wait, and owes nothing for time that no other job waited for."""

    def __init__(self, now: float) -> None:
        self._accounts: dict[int, _Account] = {}
        self._serials, self._now = itertools.count(), now
        # How fast `used` grows, for each job that has tasks here.
        self._rates: dict[int, float] = {}

    @property
    def jobs(self) -> Collection[int]:
        """Those that have tasks here, or have had more than their share."""
        return self._accounts.keys()

    def update(self, now: float, parts: Mapping[int, float], waiting: Collection[Want]) -> None:
        """From now on jobs take these parts of the worker, and these tasks are their next."""
        accounts, present = self._accounts, {*parts, *(want.job for want in waiting)}
        for job, rate in self._rates.items():
            accounts[job].used += rate * (now - self._now)
        self._now = now
        staying = [accounts[job] for job in present & self._rates.keys()]
        # Jobs that wait for another turn set the level. If new ones did, a stream of them would starve those.
        again = [accounts[want.job] for want in waiting if want.job in self._rates]
        settled = [account for account in again if account.has_had_turn] or staying or accounts.values()
        level = min((account.used for account in settled), default=0)
        # Running jobs first, so that the ties at a level are in the order of arrival.
        for job in dict.fromkeys((*parts, *(want.job for want in sorted(waiting, key=_priority)))):
            if job not in accounts:
                accounts[job] = _Account(level, next(self._serials), has_had_turn=job in parts)
            elif job not in self._rates:
                accounts[job].used = max(accounts[job].used, level)
        for job, account in list(accounts.items()):
            if job not in present and (account.used <= level or not present):
                del accounts[job]
            else:
                # No turn gives a greater lead. More comes from tasks that were in nobody's way.
                account.used = min(account.used, level + 2 * account.longest_task)
        best = min((want.priority[0] for want in waiting), default=None)
        rivals = {want.job for want in waiting if want.priority[0] == best}
        pace = min((parts.get(job, 0) for job in rivals), default=max(parts.values(), default=0))
        self._rates = {job: max(parts.get(job, 0), pace) for job in present}

    def note_run(self, job: int, seconds: float) -> None:
        """One of the job's tasks has run for so long."""
        if account := self._accounts.get(job):
            account.longest_task = max(account.longest_task, seconds)

    def note_start(self, job: int) -> None:
        self._accounts[job].has_had_turn, self._accounts[job].since = True, next(self._serials)

    def hold_seconds(self, job: int, waiting: Collection[Want]) -> float:
        """How long to keep a thread for a job's next task, which may be on its way from the scheduler.

        Otherwise a job of short tasks would lose the thread to a long one after every few of its own.
        """
        if any(want.job == job for want in waiting):
            return 0
        others = (self._accounts[want.job].longest_task for want in waiting if want.job in self._accounts)
        seconds = min(_HOLD_PART * max(others, default=0), _LONGEST_HOLD_SECONDS)
        return seconds if seconds >= _SHORTEST_HOLD_SECONDS else 0

    def choose(
        self,
        waiting: Collection[Want],
        holds: Collection[Want],
        running: Mapping[int, float],
        threads: int,
        resources: Mapping[str, float],
    ) -> tuple[Want | None, list[Want]]:
        """The task to start with the free threads and resources, if any, and the holds that go before it."""
        free, next_up = Counter(resources), {want.job for want in waiting}
        kept: list[Want] = []
        even = 1 / len(self._rates)

        def claim(want: Want) -> tuple[Any, ...]:
            account = self._accounts[want.job]
            return want.priority[0], account.used, account.since, want.priority

        def order(want: Want) -> tuple[Any, ...]:
            # Each job gets its part of the threads first, so that none waits for all of another's long tasks.
            return want.priority[0], running.get(want.job, 0) >= even, claim(want)

        def fits(want: Want) -> bool:
            return all(free[name] >= amount for name, amount in want.resources.items())

        # Resources are saved up for a task that needs many. But a parent may hold them for its subtask.
        saving_for = min((claim(want) for want in waiting if not fits(want)), default=None)
        for want in sorted((*waiting, *(hold for hold in holds if hold.job not in next_up)), key=order):
            if len(kept) >= threads:
                break
            gives_way = want.resources and not want.is_subtask and saving_for and saving_for < claim(want)
            if fits(want) and not gives_way:
                if want.job in next_up:
                    return want, kept
                kept.append(want)
                free.subtract(want.resources)
        return None, kept


def _priority(want: Want) -> tuple[float, ...]:
    return want.priority
