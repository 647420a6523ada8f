"""All pools' decisions, as the rest of the controller and the schedulers need them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from daskstack.controller.sharing.allocator import take
from daskstack.controller.sharing.deadlocks import to_give_up
from daskstack.controller.sharing.pool import Seat, SharedPool
from daskstack.controller.sharing.tenants import Tenant
from daskstack.protocol.shares import Allowance, Holder, PoolStatus
from daskstack.protocol.units import Unit, how_many_fit, worker_units

# Of the holders and the waiters, a scheduler is told this many.
_MOST_NAMED = 4


class Shares:
    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        # Call it when a tenant has changed.
        self.on_change = on_change
        self._pools: dict[str, SharedPool] = defaultdict(SharedPool)
        # By unit.
        self._terms: dict[str, tuple[float, Allowance | None]] = {}
        self.status: dict[str, PoolStatus] = {}

    def review(self, tenants: Iterable[Tenant], now: float) -> set[str]:
        """Returns the units for which anything has changed."""
        by_pool: dict[str, list[Tenant]] = {name: [] for name in self._pools}
        for tenant in tenants:
            if tenant.is_active:
                by_pool.setdefault(tenant.shape.pool, []).append(tenant)
        before, self._terms, self.status = self._terms, {}, {}
        for name, own in by_pool.items():
            self._pools[name].review(own, now)
        deadlocked = to_give_up(seat for pool in self._pools.values() for seat in pool.seats)
        for name, pool in self._pools.items():
            queue = _Queue(pool, deadlocked, now)
            for seat in pool.seats:
                most = seat.ceiling + seat.trial if pool.capacity else math.inf
                self._terms[seat.tenant.name] = most, queue.allowance(seat)
            if pool.capacity and pool.seats:
                self.status[name] = queue.status
        return {name for name in {*before, *self._terms} if before.get(name) != self._terms.get(name)}

    def most_replicas(self, units: Iterable[Unit]) -> dict[str, float]:
        """By unit. In a pool with a declared capacity, none grows before a review has let it."""
        return {
            unit.name: self._terms.get(unit.name, (0 if shape.capacity else math.inf,))[0]
            for unit, shape in worker_units(units)
        }

    def allowances(self, units: Iterable[Unit]) -> dict[str, Allowance]:
        """By group."""
        terms = ((shape.name, self._terms.get(unit.name)) for unit, shape in worker_units(units))
        return {group: one[1] for group, one in terms if one and one[1]}


class _Queue:
    """Who holds a pool, and who waits for it."""

    def __init__(self, pool: SharedPool, deadlocked: Collection[str], now: float) -> None:
        self._pool, self._deadlocked, self._is_certain = pool, deadlocked, pool.grants.is_certain(now)
        waiting = pool.queue
        self._places = {seat.tenant.name: place for place, seat in enumerate(waiting, 1)}
        holding = sorted(
            (seat for seat in pool.seats if seat.occupied > 0),
            key=lambda seat: (seat.held <= seat.ceiling, -seat.occupied, seat.tenant.name),
        )
        self._holders = {seat.tenant.name: _holder(seat) for seat in holding}
        without_node = (seat for seat in pool.seats if seat.tenant.without_node)
        self._waiters = list(dict.fromkeys(seat.tenant.model for seat in (*waiting, *without_node)))
        self.status = PoolStatus(pool.capacity, list(self._holders.values()), self._waiters)

    def allowance(self, seat: Seat) -> Allowance | None:
        tenant, claim = seat.tenant, seat.tenant.claim
        most = self._most(tenant) if claim.awaited else math.inf
        if seat.ceiling >= max(claim.wanted, seat.held) and most >= claim.reserved + claim.awaited:
            return None
        holders = (holder for name, holder in self._holders.items() if name != tenant.name)
        waiters = (model for model in self._waiters if model != tenant.model)
        is_unserved = bool(claim.awaited) and seat.allocated < claim.reserved + claim.awaited
        return Allowance(
            seat.ceiling,
            trial=seat.trial,
            capacity=self._scarce(tenant),
            place=self._places.get(tenant.name, 0),
            queue_length=len(self._places) if seat.is_waiting else 0,
            holders=list(itertools.islice(holders, _MOST_NAMED)),
            more_holders=max(len(self._holders) - (tenant.name in self._holders) - _MOST_NAMED, 0),
            waiters=list(itertools.islice(waiters, _MOST_NAMED)),
            is_behind_reservation=is_unserved and self._has_other_reservation(seat),
            is_deadlocked=tenant.name in self._deadlocked,
            most=None if math.isinf(most) else int(most),
        )

    def _scarce(self, tenant: Tenant) -> dict[str, float]:
        """Of the pool's capacity, the resource that the tenant's workers use up first."""
        requests, capacity = tenant.shape.requests, self._pool.capacity
        shared = [name for name in requests if name in capacity]
        return {
            name: capacity[name] for name in sorted(shared, key=lambda one: capacity[one] / requests[one])[:1]
        }

    def _most(self, tenant: Tenant) -> float:
        limits: tuple[Mapping[str, float], ...] = (self._pool.declared, self._pool.grants.limit)
        counts = []
        for limit in limits[: 1 + self._is_certain]:
            room = dict(limit)
            for other in (seat.tenant for seat in self._pool.seats if seat.tenant is not tenant):
                take(room, other.shape.requests, other.shape.min)
            counts.append(how_many_fit(tenant.shape.requests, room))
        return min(counts)

    def _has_other_reservation(self, seat: Seat) -> bool:
        others = (one for one in self._pool.seats if one is not seat)
        return any(one.tenant.claim.reserved or one.is_due for one in others)


def _holder(seat: Seat) -> Holder:
    claim = seat.tenant.claim
    delay = claim.delay if seat.held > seat.ceiling else None
    return Holder(seat.tenant.model, seat.occupied, claim.reserved, delay)
