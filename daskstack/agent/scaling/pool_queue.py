"""Where a group stands in the queue for its pool, and what its jobs are told of that. Pure."""

from dataclasses import dataclass, field

from daskstack.protocol.shares import Allowance, Delay, describe_pool, listed

# A job may yet release what it holds, so a deadlock gets this long to end by itself.
DEADLOCK_SECONDS = 300


@dataclass(frozen=True)
class Queue:
    pool: str = ""
    allowance: Allowance = field(default_factory=lambda: Allowance(0))
    # The instances that the group needs and the pool has no room for, and since how long.
    workers: int = 0
    seconds: float = 0
    deadlocked_seconds: float = 0
    # Why it has more instances than it is allowed, and in words if only its jobs can change that.
    delay: Delay | None = None
    kept: str = ""

    @property
    def trial(self) -> int:
        return min(self.allowance.trial, self.workers)

    @property
    def is_behind_others(self) -> bool:
        return bool(self.workers and self.allowance.holders)

    @property
    def failure(self) -> str | None:
        if self.deadlocked_seconds < DEADLOCK_SECONDS:
            return None
        holders = listed(self.allowance.holders, self.allowance.more_holders)
        return (
            f"Deadlock: {describe_pool(self.pool, self.allowance.capacity)} is held by {holders}, whose work "
            "waits for the workers that this model holds. End this job to let the others go on, and run it "
            "again. To prevent this, raise a pool's capacity, or release results and reservations sooner."
        )

    def reason(self, *, is_timed: bool) -> str | None:
        allowance, pool = self.allowance, describe_pool(self.pool, self.allowance.capacity)
        if self.kept and allowance.waiters:
            who = f"{listed(allowance.waiters)} {'are' if allowance.waiters[1:] else 'is'}"
            advice = ". Release the results, or give the model a cheaper group" * (self.delay == "results")
            return f"{who} waiting for {pool}, and this model is {self.kept}{advice}"
        if not self.workers:
            return None
        is_yielding = self.delay == "task" and bool(allowance.waiters)
        if allowance.ceiling and not allowance.holders and not is_yielding:
            return f"{pool} has no room for more"
        place = f", number {allowance.place} of {allowance.queue_length} in line" * bool(allowance.place)
        sentences = [f"queued for {pool}{place}" + f", {int(self.seconds)} s" * is_timed]
        if allowance.holders:
            sentences.append(f"It is held by {listed(allowance.holders, allowance.more_holders)}")
        if is_yielding:
            sentences.append(
                f"This model makes room for {listed(allowance.waiters)} as its running tasks end"
            )
        if allowance.is_deadlocked:
            sentences.append("They wait for the workers that this model holds")
        return ". ".join(sentences)
