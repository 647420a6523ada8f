"""One pool's tenants: what each may have now, and what each is told."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from daskstack.controller.sharing.accounts import Account, Accounts, turn_seconds
from daskstack.controller.sharing.allocator import Bid, allocate, cost, take
from daskstack.controller.sharing.grants import Grants
from daskstack.controller.sharing.tenants import Tenant
from daskstack.protocol.units import how_many_fit


@dataclass(eq=False)
class Seat:
    """A tenant, with what one review has decided for it."""

    tenant: Tenant
    # Its instances that have room or are promised it, and those with the ones that are still stopping.
    held: int
    occupied: int
    # What it is to have, and how much of that there is room for already.
    allocated: int
    ceiling: int
    # The pods that it may ask for beyond its ceiling.
    trial: int = 0
    is_due: bool = False

    @property
    def is_waiting(self) -> bool:
        return self.ceiling < self.tenant.claim.need


class SharedPool:
    def __init__(self) -> None:
        self.grants, self._accounts = Grants(), Accounts()
        # As of the latest review: the capacity as declared, and as in force.
        self.declared: dict[str, float] = {}
        self.capacity: dict[str, float] = {}
        # The one that is owed most comes first.
        self.seats: list[Seat] = []

    @property
    def queue(self) -> list[Seat]:
        """First come those for which room is being made, and last those that have workers."""
        waiting = (seat for seat in self.seats if seat.is_waiting)
        return sorted(waiting, key=lambda seat: (seat.allocated <= seat.ceiling, seat.held > 0))

    def review(self, tenants: Sequence[Tenant], now: float) -> None:
        self.grants.observe(tenants, now, is_contended=any(seat.is_waiting for seat in self.seats))
        self._accounts.settle({one.name for one in tenants}, now)
        self.declared = _least(*(one.shape.capacity for one in tenants))
        # A generation that is alone gains nothing from a queue, and is told the cluster's own words.
        is_shared = len({one.owner for one in tenants}) > 1
        self.capacity = _least(self.declared, self.grants.limit if is_shared else {})
        ceilings = {seat.tenant.name: seat.ceiling for seat in self.seats}
        seats = [self._seat(one, ceilings) for one in tenants]
        misfits = [seat for seat in seats if seat.tenant.name in self.grants.misfits]
        self.seats = self._allocate([seat for seat in seats if seat not in misfits], now)
        self._admit()
        if self.capacity != self.declared:
            self._allow_trial()
        self._yield_to_those_without_node()
        for seat in misfits:
            seat.allocated = seat.ceiling = int(min(seat.ceiling, self._declared_room_for(seat)))
        self.seats += misfits

    def _seat(self, tenant: Tenant, ceilings: Mapping[str, int]) -> Seat:
        """`ceilings` are those of the last review."""
        held = max(tenant.unit.replicas - self.grants.refused.get(tenant.name, 0), 0)
        if self.capacity != self.declared:
            # A pod on trial counts once it has a node.
            held = min(held, max(tenant.placed - tenant.stopping, ceilings.get(tenant.name, 0)))
        occupied = max(held + tenant.stopping, tenant.placed)
        wanted = max(tenant.claim.wanted, held)
        return Seat(tenant, held, occupied, wanted, wanted)

    def _requests(self, seat: Seat) -> dict[str, float]:
        """A worker that seems larger than the pool takes all of it: the pool may yet prove larger."""
        requests = seat.tenant.shape.requests
        return {name: min(requests[name], most) for name, most in self.capacity.items() if name in requests}

    def _allocate(self, seats: list[Seat], now: float) -> list[Seat]:
        accounts = [self._accounts[seat.tenant.name] for seat in seats]
        bids = [self._bid(seat, account, now) for seat, account in zip(seats, accounts, strict=True)]
        ceilings, fair_parts, ranking = allocate(self.capacity, bids)
        costs = [cost(bid.requests, self.capacity) for bid in bids]
        newly_due = [
            index
            for index, bid in enumerate(bids)
            if bid.awaited and bid.due_since is None
            if index == next(one for one in ranking if bids[one].need)
            or (bid.floor + bid.awaited) * costs[index] <= fair_parts[index] + 1e-9
        ]
        if newly_due:
            for index in newly_due:
                accounts[index].due_since = now
            return self._allocate(seats, now)
        is_contended = any(ceiling < bid.need for ceiling, bid in zip(ceilings, bids, strict=True))
        for seat, account, ceiling in zip(seats, accounts, ceilings, strict=True):
            seat.allocated, seat.is_due = ceiling, account.due_since is not None
            account.allocate(ceiling, is_contended=is_contended)
        names = [seat.tenant.name for seat in seats] if is_contended else []
        held_parts = (seat.held * one for seat, one in zip(seats, costs, strict=True))
        self._accounts.charge(
            dict(zip(names, fair_parts, strict=False)), dict(zip(names, held_parts, strict=False))
        )
        return [seats[index] for index in ranking]

    def _bid(self, seat: Seat, account: Account, now: float) -> Bid:
        tenant, claim, requests = seat.tenant, seat.tenant.claim, self._requests(seat)
        if not claim.awaited or claim.reserved > account.reserved:
            account.due_since = None
        account.reserved, turn = claim.reserved, turn_seconds(claim.start_seconds)
        account.follow_excess(seat.held, turn, now)
        return Bid(
            tenant.model,
            requests,
            need=claim.need,
            wanted=max(claim.wanted, seat.held),
            share=tenant.shape.share,
            floor=tenant.floor,
            overdue=min(account.overdue, max(seat.held - tenant.floor, 0)),
            awaited=int(min(claim.awaited, max(how_many_fit(requests, self.capacity) - tenant.floor, 0))),
            due_since=account.due_since,
            credit=account.credit,
            on_turn=account.allocated if account.has_turn else 0,
            turn_seconds=turn,
        )

    def _admit(self) -> None:
        """A tenant grows only into room that is empty, so that none waits as a pod, where time counts."""
        room = dict(self.capacity)
        for seat in self.seats:
            take(room, self._requests(seat), seat.occupied)
        for seat in sorted(self.seats, key=lambda one: not one.is_due):
            requests = self._requests(seat)
            admitted = int(min(seat.allocated, seat.held + how_many_fit(requests, room)))
            seat.ceiling = max(admitted, seat.tenant.floor)
            take(room, requests, max(seat.ceiling - seat.held, 0))

    def _allow_trial(self) -> None:
        """The first in line keeps pods waiting, since only those show when the cluster has more to give."""
        first = next((seat for seat in self.queue if seat.held <= seat.ceiling), None)
        # Its pods would take the room that is being made for another.
        others = (one for one in self.seats if one is not first)
        if first and all(one.tenant.placed >= min(one.allocated, one.tenant.claim.need) for one in others):
            most = min(first.tenant.claim.need, self._declared_room_for(first))
            first.trial = int(max(most - first.ceiling, 0))

    def _declared_room_for(self, seat: Seat) -> float:
        room = dict(self.declared)
        for other in self.seats:
            take(room, other.tenant.shape.requests, 0 if other is seat else other.occupied)
        return how_many_fit(seat.tenant.shape.requests, room)

    def _yield_to_those_without_node(self) -> None:
        """An idle worker's place is free in seconds, and a new node takes minutes."""
        for waiter in self.seats:
            pods = len(waiter.tenant.without_node) - self.grants.refused.get(waiter.tenant.name, 0)
            if pods <= 0:
                continue
            name = "gpus" if waiter.tenant.shape.gpus else "cpu"
            lacking = pods * waiter.tenant.shape.requests[name]
            # Those that are leaving already come first, or more would follow them.
            for seat in sorted(self.seats, key=lambda one: one.tenant.claim.wanted - one.occupied):
                tenant, each = seat.tenant, seat.tenant.shape.requests.get(name)
                if each and lacking > 0 and tenant.model != waiter.tenant.model:
                    kept = max(tenant.claim.need, seat.occupied - math.ceil(lacking / each))
                    lacking -= max(seat.occupied - kept, 0) * each
                    seat.ceiling = min(seat.ceiling, kept)


def _least(*capacities: Mapping[str, float]) -> dict[str, float]:
    names = dict.fromkeys(name for one in capacities for name in one)
    return {name: min(one[name] for one in capacities if name in one) for name in names}
