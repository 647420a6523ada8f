"""Which reservation a worker is set aside for. It is noted on the worker, so `scheduler_info` shows it."""

from distributed.scheduler import WorkerState

from daskstack.agent.instances.record import InstanceRecord
from daskstack.protocol.reservations import RESERVATION


def reservation_of(worker: WorkerState) -> str | None:
    return worker.extra.get(RESERVATION)


def is_set_aside(record: InstanceRecord) -> bool:
    return any(map(reservation_of, record.workers))


def assign(worker: WorkerState, reservation: str | None) -> None:
    if reservation:
        worker.extra[RESERVATION] = reservation
    else:
        worker.extra.pop(RESERVATION, None)
