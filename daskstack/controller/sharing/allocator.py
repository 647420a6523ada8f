"""How many instances each group may have of one pool."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from daskstack.protocol.units import how_many_fit

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Bid:
    """One group of one generation. The counts are of instances."""

    model: str
    # What one instance takes.
    requests: Mapping[str, float]
    # What its work calls for, and that with its idle instances.
    need: int
    wanted: int = 0
    share: float = 1
    # Never taken back: its `min`, and its reservations that have begun.
    floor: int = 0
    # Those that were asked back long ago, and are still there.
    overdue: int = 0
    # The part of `need` that is a reservation, and since when that has had the right of way.
    awaited: int = 0
    due_since: float | None = None
    # What it is owed, in seconds of the whole pool.
    credit: float = 0
    # The instances that it has waited its turn for, and how long a turn lasts.
    on_turn: int = 0
    turn_seconds: float = 0


class Allocation(NamedTuple):
    """`ceilings` and `fair_parts` are in the order of the bids."""

    ceilings: list[int]
    # Each bid's part of the whole pool, if instances could be divided.
    fair_parts: list[float]
    # The bids' indexes, with the one that is owed most first.
    ranking: list[int]


def allocate(capacity: Mapping[str, float], bids: Sequence[Bid]) -> Allocation:
    """Each gets the whole instances of its share. What is left goes by turns, and then to idle workers."""
    costs = [cost(bid.requests, capacity) for bid in bids]
    parts = _fair_parts(bids, [bid.need * one for bid, one in zip(bids, costs, strict=True)], 1)
    shares = _in_instances(bids, costs, parts)

    def rank(index: int) -> float:
        # A head start of what a turn costs it, so that two groups with like credit do not swap at every step.
        bid = bids[index]
        beyond_share = min(max(bid.on_turn - shares[index], 0), 1)
        return bid.credit + beyond_share * bid.turn_seconds * costs[index]

    ranking, room = sorted(range(len(bids)), key=rank, reverse=True), _Room(capacity, bids)
    served = room.give_to_reservations()
    # A reservation is of no use in part.
    unserved = [0 if index in served else bid.awaited for index, bid in enumerate(bids)]
    needs = [bid.need - less for bid, less in zip(bids, unserved, strict=True)]
    # One whose reservation must wait for its debts to be paid only borrows, or it would never pay them.
    entitled = [index for index in ranking if not unserved[index] or bids[index].due_since is not None]
    # Smaller workers' shares would otherwise never leave room for a large one.
    for index in [index for index in entitled if needs[index]][:1]:
        room.give(index, 1)
    for index in entitled:
        room.give(index, min(math.floor(shares[index] + _ROUNDING), needs[index]))
    for index in entitled:
        room.give(index, min(math.ceil(shares[index] - _ROUNDING), needs[index]))
    for index in ranking:
        room.give(index, needs[index])
    for index in ranking:
        room.give(index, bids[index].wanted - unserved[index])
    ceilings = [max(given - bid.overdue, bid.floor) for bid, given in zip(bids, room.given, strict=True)]
    return Allocation(ceilings, parts, ranking)


def cost(requests: Mapping[str, float], capacity: Mapping[str, float]) -> float:
    """The part of the pool that an instance takes, by the resource of which it takes most."""
    return max([amount / capacity[name] for name, amount in requests.items() if name in capacity], default=0)


def take(room: dict[str, float], requests: Mapping[str, float], instances: int) -> None:
    for name in room:
        room[name] -= instances * requests.get(name, 0)


class _Room:
    def __init__(self, capacity: Mapping[str, float], bids: Sequence[Bid]) -> None:
        self._left, self._bids = dict(capacity), bids
        self.given = [bid.floor + bid.overdue for bid in bids]
        for bid, given in zip(bids, self.given, strict=True):
            if given:
                take(self._left, bid.requests, given)

    def give(self, index: int, up_to: int) -> None:
        if (more := up_to - self.given[index]) > 0:
            requests = self._bids[index].requests
            if more := int(min(more, how_many_fit(requests, self._left))):
                self.given[index] += more
                take(self._left, requests, more)

    def give_to_reservations(self) -> set[int]:
        """Whole, and in order: a small one that went ahead could keep a large one waiting for ever."""
        due = sorted(
            (bid.due_since, index) for index, bid in enumerate(self._bids) if bid.due_since is not None
        )
        served = set()
        for _, index in due:
            bid = self._bids[index]
            size = min(bid.floor + bid.awaited, bid.need)
            if size - self.given[index] > how_many_fit(bid.requests, self._left):
                break
            self.give(index, size)
            served.add(index)
        return served


def _in_instances(bids: Sequence[Bid], costs: Sequence[float], parts: Sequence[float]) -> list[float]:
    """Each bid's share. Those that keep more than their part leave the others less to divide."""
    kept = {
        index: (bid.floor + bid.overdue) * costs[index]
        for index, bid in enumerate(bids)
        if (bid.floor + bid.overdue) * costs[index] > parts[index] + _ROUNDING
    }
    if kept:
        needs = [0 if index in kept else bid.need * costs[index] for index, bid in enumerate(bids)]
        parts = _fair_parts(bids, needs, max(1 - sum(kept.values()), 0))
    return [part / one if one else bid.need for bid, one, part in zip(bids, costs, parts, strict=True)]


def _fair_parts(bids: Sequence[Bid], needs: Sequence[float], whole: float) -> list[float]:
    """Between models by `share`, and then equally within each, so that more groups gain a model nothing."""
    models: dict[str, list[int]] = defaultdict(list)
    for index, bid in enumerate(bids):
        models[bid.model].append(index)
    own_needs = [[needs[index] for index in own] for own in models.values()]
    by_model = _fill(list(map(sum, own_needs)), [bids[own[0]].share for own in models.values()], whole)
    parts = [0.0] * len(bids)
    for own, asked, part in zip(models.values(), own_needs, by_model, strict=True):
        for index, one in zip(own, _fill(asked, [1] * len(own), part) if own[1:] else [part], strict=True):
            parts[index] = one
    return parts


def _fill(needs: Sequence[float], weights: Sequence[float], whole: float) -> list[float]:
    """Weighted max-min fairness: what one does not need is divided among the rest."""
    parts, weight = [0.0] * len(needs), sum(weights)
    for index in sorted(range(len(needs)), key=lambda one: needs[one] / weights[one]):
        parts[index] = min(needs[index], whole * weights[index] / max(weight, weights[index]))
        whole, weight = whole - parts[index], weight - weights[index]
    return parts
