"""Models that each hold a pool that another waits for, with results or reservations that cannot move."""

from collections import defaultdict
from collections.abc import Iterable

from daskstack.controller.sharing.pool import Seat


def to_give_up(seats: Iterable[Seat]) -> set[str]:
    """The blocked tenants of one of the deadlocked schedulers. When its job ends, the others can go on."""
    holders: dict[str, set[tuple[str, str]]] = defaultdict(set)
    blocked: dict[tuple[str, str], list[Seat]] = defaultdict(list)
    for seat in seats:
        tenant = seat.tenant
        if seat.occupied > tenant.shape.min:
            holders[tenant.shape.pool].add(tenant.owner)
        if tenant.claim.is_blocked and seat.is_waiting:
            blocked[tenant.owner].append(seat)
    waits_for = {
        owner: set().union(*(holders[seat.tenant.shape.pool] for seat in own))
        for owner, own in blocked.items()
    }
    # One that waits for any scheduler that can go on may get its room, and so can go on too.
    while hopeful := [
        owner for owner, others in waits_for.items() if not others or others - waits_for.keys()
    ]:
        for owner in hopeful:
            del waits_for[owner]
    awaited = set().union(*waits_for.values())
    return {seat.tenant.name for seat in blocked[max(awaited)]} if awaited else set()
