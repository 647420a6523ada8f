"""What is stored of one model's usage on one day in UTC, and how that shrinks with age. Pure."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from daskstack.protocol.identity import Identity
from daskstack.protocol.usage import DAY, HOUR, Peak, Size

NO_PEAK = Peak()


@dataclass(frozen=True, slots=True)
class Share:
    job: str
    seconds: float
    memory: int = 0


@dataclass(frozen=True, slots=True)
class Cell:
    """The time of one group's instances, in one hour or on one day."""

    start: int
    size: Size
    seconds: float = 0
    # The part of `seconds` that has a price, and what it cost.
    priced_seconds: float = 0
    usd: float = 0
    peak: Peak = NO_PEAK
    ran_out: bool = False
    # By job and reporting scheduler. What they leave of `seconds` was idle.
    shares: dict[str, Share] = field(default_factory=dict)

    @property
    def claimed_seconds(self) -> float:
        """It can exceed `seconds` a little, since schedulers and the platform each have their own times."""
        return sum(share.seconds for share in self.shares.values())


@dataclass(frozen=True)
class Day:
    """One record, so that its totals and its note of what they include are always stored together."""

    model: str
    start: int
    # The length of its cells.
    grain: int = HOUR
    cells: dict[str, Cell] = field(default_factory=dict)
    jobs: dict[str, Identity] = field(default_factory=dict)
    # Up to when each instance is counted: those last seen running, and those known to have ended.
    running: dict[str, float] = field(default_factory=dict)
    ended: dict[str, float] = field(default_factory=dict)
    # Up to when any other instance is counted.
    sealed: float = 0
    # By group, the seconds of all days. Only the model's latest day has them right.
    counters: dict[str, float] = field(default_factory=dict)
    # Whether its jobs are merged by user.
    is_folded: bool = False

    @property
    def takes_charges(self) -> bool:
        """Merged shares no longer say what each scheduler has reported."""
        return self.grain == HOUR and not self.is_folded

    @property
    def share_count(self) -> int:
        return sum(len(cell.shares) for cell in self.cells.values())


def cell_key(start: int, size: Size) -> str:
    return f"{start % DAY // HOUR} {size.group} {size.cores:g} {size.memory} {size.gpus}"


def sealed(day: Day, before: float) -> Day:
    """Forgets the instances that were last counted before that time."""
    running, ended = ({k: at for k, at in one.items() if at >= before} for one in (day.running, day.ended))
    if len(running) + len(ended) == len(day.running) + len(day.ended):
        return day
    return replace(day, running=running, ended=ended, sealed=max(day.sealed, before))


def by_day(day: Day) -> Day:
    """Only hours with one price are merged, so every job's dollars stay as they were."""
    cells: dict[str, Cell] = {}
    for cell in day.cells.values():
        prices = (cell.usd * HOUR / cell.seconds, cell.priced_seconds / cell.seconds) if cell.seconds else ()
        key = " ".join([cell_key(day.start, cell.size), *(f"{one:.7g}" for one in prices)])
        into = cells.get(key) or Cell(day.start, cell.size)
        scale = cell.seconds / claimed if (claimed := cell.claimed_seconds) > cell.seconds else 1
        scaled = (replace(one, seconds=one.seconds * scale) for one in cell.shares.values())
        cells[key] = replace(
            into,
            seconds=into.seconds + cell.seconds,
            priced_seconds=into.priced_seconds + cell.priced_seconds,
            usd=into.usd + cell.usd,
            peak=into.peak | cell.peak,
            ran_out=into.ran_out or cell.ran_out,
            shares=_merged([*into.shares.values(), *scaled], lambda job: job),
        )
    return replace(day, grain=DAY, cells=cells, running={}, ended={}, sealed=day.start + DAY)


def by_user(day: Day) -> Day:
    others = {job: Identity.other_jobs(who.user) for job, who in day.jobs.items()}
    cells = {
        key: replace(cell, shares=_merged(cell.shares.values(), lambda job: others[job].job))
        for key, cell in day.cells.items()
    }
    return replace(day, cells=cells, jobs={who.job: who for who in others.values()}, is_folded=True)


def _merged(shares: Iterable[Share], job_for: Callable[[str], str]) -> dict[str, Share]:
    merged: dict[str, Share] = {}
    for share in shares:
        into = merged.get(job := job_for(share.job)) or Share(job, 0)
        merged[job] = Share(job, into.seconds + share.seconds, max(into.memory, share.memory))
    return merged
