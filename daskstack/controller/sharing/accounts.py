"""What each tenant of a pool is owed, from what it has had while others waited."""

import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass

# A turn is long enough for its start, and the hand-over before it, to waste little.
STARTS_PER_TURN = 15
_HAND_OVER_SECONDS = 1
SHORTEST_TURN_SECONDS, LONGEST_TURN_SECONDS = 30, 1800
# In seconds of the whole pool, so that one long reservation is not paid back for days.
_MOST_CREDIT = 3600
# Debts fade while nobody waits, and those of a tenant that has left fade too.
_QUIET_HALF_LIFE_SECONDS, _ABSENT_HALF_LIFE_SECONDS = 60, 3600


def turn_seconds(start_seconds: float) -> float:
    seconds = STARTS_PER_TURN * (start_seconds + _HAND_OVER_SECONDS)
    return min(max(seconds, SHORTEST_TURN_SECONDS), LONGEST_TURN_SECONDS)


@dataclass
class Account:
    # Seconds of the whole pool that it is owed. A newcomer's 0 is that of the middle of the queue.
    credit: float = 0
    # Its latest allocation, and whether it had to wait its turn for that.
    allocated: int = 0
    has_turn: bool = False
    # Since when its next reservation has had the right of way, and how many it had reserved then.
    due_since: float | None = None
    reserved: int = 0
    # The instances that it has beyond its allocation, since when, and how many of those are overdue.
    excess: int = 0
    excess_since: float = 0
    overdue: int = 0

    def allocate(self, instances: int, *, is_contended: bool) -> None:
        self.has_turn = is_contended and (self.has_turn or instances > self.allocated)
        self.allocated = instances

    def follow_excess(self, held: int, patience: float, now: float) -> None:
        """Others take over the turns that wait for an instance which does not leave."""
        before, self.excess = self.excess, max(held - self.allocated, 0)
        if self.excess < before or not before:
            self.excess_since, self.overdue = now, 0
        elif now - self.excess_since > patience:
            self.excess_since, self.overdue = now, self.excess


class Accounts:
    def __init__(self) -> None:
        self._accounts: dict[str, Account] = {}
        self._settled_at = 0.0
        # By tenant, how fast its credit has grown since then. Empty while nobody waits.
        self._rates: dict[str, float] = {}

    def __getitem__(self, name: str) -> Account:
        return self._accounts.setdefault(name, Account())

    def settle(self, present: Collection[str], now: float) -> None:
        """Bring the credits up to `now`."""
        seconds, self._settled_at = max(now - self._settled_at, 0), now
        for name, rate in self._rates.items():
            self[name].credit += rate * seconds
        owed = [self[name].credit for name, rate in self._rates.items() if rate > 0]
        middle = statistics.median_high(owed or [max((self[name].credit for name in self._rates), default=0)])
        fading = 0.5 ** (seconds / (_ABSENT_HALF_LIFE_SECONDS if self._rates else _QUIET_HALF_LIFE_SECONDS))
        for name, account in list(self._accounts.items()):
            credit = account.credit - middle if name in self._rates else account.credit * fading
            account.credit = min(max(credit, -_MOST_CREDIT), _MOST_CREDIT)
            if name not in present:
                self._accounts[name] = Account(account.credit)
                if account.credit > -1:
                    del self._accounts[name]

    def charge(self, fair_parts: Mapping[str, float], held_parts: Mapping[str, float]) -> None:
        """From now on. Room that stands empty between two turns is everybody's loss."""
        in_use = sum(held_parts.values()) / (sum(fair_parts.values()) or 1)
        self._rates = {name: part * in_use - held_parts[name] for name, part in fair_parts.items()}
