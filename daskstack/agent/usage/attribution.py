"""In a scheduler: puts the time that workers report, and that of reserved workers, down to jobs."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distributed import Scheduler
from distributed.scheduler import WorkerState

from daskstack.agent.clock import Clock
from daskstack.agent.dask_internals import job_hooks
from daskstack.agent.instances.record import InstanceRecord
from daskstack.agent.instances.registry import Registry, group_of
from daskstack.agent.jobs.owners import Owners
from daskstack.agent.reservations.book import Reservations
from daskstack.agent.usage.book import Book
from daskstack.protocol.identity import UNKNOWN, Connected, Identity
from daskstack.protocol.messages import from_data
from daskstack.protocol.usage import USAGE_TOPIC, Peak, Size, Stay, Tally, Worked

logger = logging.getLogger("distributed.daskstack")

# While jobs run, the controller is told this often.
TELL_SECONDS = 2
# A job's tasks can outlast it, so its name is kept until this many others have come.
_NAMES_KEPT = 10_000


@dataclass
class _Meter:
    """What is remembered of one worker."""

    joined_at: float
    # When it last said that it has tasks running. None if it has said otherwise since.
    busy_at: float | None = None
    # The owner of its latest task without a number. The scheduler forgets a task that is abandoned.
    unnumbered: Identity = UNKNOWN
    # Who last reserved it, and up to when they have been charged for that.
    holder: Identity | None = None
    held_until: float = -math.inf
    is_held: bool = False


class Attribution:
    def __init__(
        self,
        scheduler: Scheduler,
        registry: Registry,
        owners: Owners,
        reservations: Reservations,
        clock: Clock,
        on_news: Callable[[], None],
    ) -> None:
        self._scheduler, self._registry, self._owners = scheduler, registry, owners
        self._reservations, self._clock, self._on_news = reservations, clock, on_news
        self.book, self._told_at = Book(), -math.inf
        self._connected: dict[str, Identity] = {}
        # The named ones among them, with the earliest of each one's clients.
        self.connected: list[Connected] = []
        self._by_number: dict[int, Identity] = {}
        self._meters: dict[WorkerState, _Meter] = {}
        self._held: set[WorkerState] = set()
        job_hooks.divert_events(scheduler, USAGE_TOPIC, self._hear)

    def client_joined(self, client: str) -> None:
        if job := self._owners.connected.get(client):
            who = self._connected[client] = self._by_number[job.number] = Identity.of_client(client)
            logger.info("%s has connected", who)
            if who != UNKNOWN and all(one.who != who for one in self.connected):
                self.connected = [*self.connected, Connected(who, self._clock())]
            if len(self._by_number) > _NAMES_KEPT:
                at_work = {one.number for one in self._owners.at_work()}
                for number in set(list(self._by_number)[: _NAMES_KEPT // 2]) - at_work:
                    del self._by_number[number]

    def client_left(self, client: str) -> None:
        """Called while it still has its reservations."""
        self._charge_reservations(self._clock())
        if who := self._connected.pop(client, None):
            logger.info("%s has left", who)
            if who not in self._connected.values():
                self.connected = [one for one in self.connected if one.who != who]
            self.tell_soon()

    def tell_soon(self) -> None:
        self._told_at = -math.inf

    def worker_joined(self, worker: WorkerState) -> None:
        self._meters[worker] = _Meter(self._clock())

    def worker_leaves(self, worker: WorkerState, record: InstanceRecord | None) -> None:
        """Called while it still has its tasks."""
        meter, now = self._meters.pop(worker, None), self._clock()
        self._held.discard(worker)
        if meter is None or (group := self._group(worker)) is None:
            return
        size, processes = group
        if meter.is_held and meter.holder:
            self.book.charge(meter.holder, size, (now - meter.held_until) / processes, meter.held_until, now)
        elif meter.busy_at is not None:
            # A task that holds the GIL keeps its worker from reporting, perhaps until it is killed.
            owners = {self._owner_of(task.key) or UNKNOWN for task in worker.processing}
            for who in owners:
                seconds = (now - meter.busy_at) / processes / len(owners)
                self.book.charge(who, size, seconds, meter.busy_at, now)
        if record:
            self.book.note_stay(Stay(record.name, size, meter.joined_at, now))

    def step(self, now: float) -> Tally | None:
        """What the controller is to be told. At once without jobs, when this process may end any moment."""
        self._charge_reservations(now)
        if self._connected and now - self._told_at < TELL_SECONDS and not self.book.has_backlog:
            return None
        self._told_at = now
        return self.book.take()

    def _hear(self, address: str, message: Any) -> None:
        worker = self._scheduler.workers.get(address)
        if worker is None or worker not in self._meters or (group := self._group(worker)) is None:
            return
        worked, meter, now = from_data(Worked, message), self._meters[worker], self._clock()
        (size, processes), began, peak = group, now - worked.span, worked.peak
        meter.busy_at = now if worked.is_busy else None
        spent = [(self._by_number.get(number, UNKNOWN), seconds) for number, seconds in worked.jobs]
        for key, seconds in worked.tasks:
            meter.unnumbered = self._owner_of(key) or meter.unnumbered
            spent.append((meter.unnumbered, seconds))
        for who, seconds in spent:
            is_paid = who == meter.holder and (meter.is_held or began < meter.held_until)
            share = 0 if is_paid else seconds / processes
            self.book.charge(who, size, share, began, now, worked.memory * processes)
        whole = Peak(peak.memory * processes, peak.cores * processes, peak.asked_memory * processes)
        self.book.note_peak(size, whole, now)
        if not self._connected:
            self._on_news()

    def _charge_reservations(self, now: float) -> None:
        """Nobody else can use a reserved worker, so its job pays whether or not it has a task there."""
        holders = {
            worker: self._connected.get(one.request.client, UNKNOWN)
            for one in self._reservations.begun()
            for worker in one.members
            if worker in self._meters
        }
        for worker in self._held | holders.keys():
            meter = self._meters[worker]
            if meter.is_held and meter.holder and now > meter.held_until and (group := self._group(worker)):
                size, processes = group
                self.book.charge(
                    meter.holder, size, (now - meter.held_until) / processes, meter.held_until, now
                )
            meter.is_held, meter.held_until = worker in holders, now
            meter.holder = holders.get(worker, meter.holder)
        self._held = set(holders)

    def _owner_of(self, key: Any) -> Identity | None:
        job = self._owners.in_turn_of(key) or next(iter(self._owners.of(key)), None)
        return self._by_number.get(job.number) if job else None

    def _group(self, worker: WorkerState) -> tuple[Size, int] | None:
        """Its size, and the workers in one instance. None for a worker that somebody started by hand."""
        shape = self._registry.shapes.get(group_of(worker) or "")
        return (Size.of(shape), shape.processes) if shape else None
