"""Reads each group's tasks, instances and pool into the number of workers that its work calls for."""

from collections.abc import Mapping
from dataclasses import replace

from daskstack.agent.instances.record import IMPAIRED, InstanceRecord, State
from daskstack.agent.instances.registry import Registry
from daskstack.agent.reservations.book import Reservations
from daskstack.agent.reservations.members import is_set_aside
from daskstack.agent.routing.router import Router
from daskstack.agent.scaling.demand import TaskLoad, Workforce, workers_needed
from daskstack.agent.scaling.forecast import Capacity
from daskstack.agent.scaling.group_state import GroupState
from daskstack.agent.scaling.starts import SLOW_SECONDS, StartTimes
from daskstack.agent.scaling.task_load import LoadReader, ReadyWork


class NeedReader:
    def __init__(
        self,
        registry: Registry,
        router: Router,
        load: LoadReader,
        reservations: Reservations,
        start_times: StartTimes,
        groups: Mapping[str, GroupState],
    ) -> None:
        self._registry, self._router, self._load = registry, router, load
        self._reservations, self._start_times, self._groups = reservations, start_times, groups

    def read(self, work: ReadyWork, now: float) -> dict[str, int]:
        """Also brings each group's outlook up to date."""
        self._follow_starts(now)
        book, upcoming, needs = self._reservations, {}, {}
        forces = {name: self._beside_reservations(name, work) for name in self._groups}
        loads = {name: _unreserved(name, work) for name in self._groups}
        is_slow = any(force.outlook.seconds >= SLOW_SECONDS for force in forces.values())
        # Where one group has all the work and grows quickly, its ready tasks tell enough.
        if is_slow or self._router.has_routed_tasks:
            capacities = {name: self._capacity(name, one, loads[name]) for name, one in forces.items()}
            capacities |= {one.name: Capacity(one.instances) for one in book.begun()}
            upcoming = self._load.upcoming(capacities)
        for name, force in forces.items():
            shape = self._registry.shapes[name]
            needs[name] = workers_needed(shape, loads[name], upcoming.get(name, ()), force)
            impaired = [one for one in self._registry.records(name, *IMPAIRED) if not is_set_aside(one)]
            if needs[name] and impaired:
                needs[name] = _need_beside(impaired, needs[name], work.unplaced[name])
            unfit = sum(one.unfit for one in book.waiting(name) if one.is_next)
            needs[name] = book.needed(name) + max(needs[name], unfit)
        return needs

    def _follow_starts(self, now: float) -> None:
        registry = self._registry
        for name, state in self._groups.items():
            starting = [one.pod for one in registry.records(name, State.STARTING) if not one.is_doomed]
            joined = {record.name for record in registry.joined(name)}
            state.starts.follow(registry.shapes[name], filter(None, starting), joined, now)
        is_node_awaited = any(state.starts.awaits_node for state in self._groups.values())
        for name, state in self._groups.items():
            state.outlook = state.starts.outlook(registry.shapes[name], now, is_node_awaited=is_node_awaited)

    def _beside_reservations(self, name: str, work: ReadyWork) -> Workforce:
        """What is left for other work. The next reservation takes the workers that come first."""
        force, book = self._workforce(name), self._reservations
        if not (reserved := book.needed(name)):
            return force
        to_come = reserved - sum(one.instances for one in book if one.group == name)
        serving = force.serving - work.set_aside[name] - to_come
        arrivals = tuple(sorted(force.outlook.arrivals))[max(-serving, 0) :]
        outlook = replace(
            force.outlook,
            arrivals=arrivals,
            nearly_there=max(force.outlook.nearly_there + min(serving, 0), 0),
        )
        members = (worker for one in book if one.group == name for worker in one.members)
        stored = force.stored_bytes - sum(worker.nbytes for worker in members)
        return Workforce(max(serving, 0), outlook, max(force.ceiling - reserved, 0), force.room, stored)

    def _workforce(self, name: str) -> Workforce:
        registry, state = self._registry, self._groups[name]
        shape, ceiling = registry.shapes[name], state.bounds.ceiling
        serving, starting = len(registry.serving(name)), len(state.outlook.arrivals)
        # Where the latest starts found room that nobody knew of, there may be as much again.
        hoped_room = serving - starting if self._start_times.has_had_room(shape) else 0
        room = 0 if state.starts.awaits_node else max(registry.room(shape), hoped_room)
        room = max(min(room, ceiling - serving - starting), 0)
        return Workforce(serving, state.outlook, ceiling, room, registry.stored_bytes(name))

    def _capacity(self, name: str, force: Workforce, ready: TaskLoad) -> Capacity:
        if self._router.is_stalled(name) and self._registry.shapes[name].fallback is None:
            return Capacity(force.serving)
        # A pool's room may have gone. Its first pods will show that before a later stage must be asked for.
        arrivals = force.outlook.arrivals if ready.tasks and not force.serving else force.arrivals
        if force.serving or arrivals:
            return Capacity(force.serving, arrivals)
        # A stage that has yet to ask for workers may get all that it can have.
        return Capacity(0, (force.outlook.seconds,) * force.ceiling)


def _unreserved(name: str, work: ReadyWork) -> TaskLoad:
    load = work.loads[name]
    return replace(
        load, tasks=load.tasks - work.reserved_tasks[name], shares=load.shares - work.set_aside[name]
    )


def _need_beside(impaired: list[InstanceRecord], for_work: int, unplaced: int) -> int:
    """Impaired instances count towards a group's size, but do none of its work besides their own."""
    # One that is only being restarted is back sooner than any new one.
    lasting = [
        one for one in impaired if one.state is State.BLOCKED or one.is_running_tasks or one.needs_successor
    ]
    idle = sum(not record.is_running_tasks for record in lasting)
    return max(for_work + idle, len(lasting) + 1 if unplaced else 0)
