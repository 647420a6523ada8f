"""Usage for `benchmarks.records`: each group of each model has had a worker on all the days that are kept."""

from collections.abc import Sequence

from daskstack.controller.journal import Journal
from daskstack.controller.store import Store
from daskstack.controller.usage.days import Day
from daskstack.controller.usage.desk import DAYS_A_PAGE, SHELF
from daskstack.controller.usage.lives import SCHEDULERS, Life, Span
from daskstack.controller.usage.meter import Meter
from daskstack.protocol.identity import Identity
from daskstack.protocol.job_records import JobRecord
from daskstack.protocol.usage import DAY, HOUR, Charge, Size, Tally
from daskstack.protocol.usage_report import KEPT_DAYS

GROUPS = [Size("cpu", 1, 4 * 2**30), Size("highmem", 4, 100 * 2**30), Size("gpu", 4, 16 * 2**30, 1)]


async def store_usage(store: Store, jobs: Sequence[JobRecord], now: float) -> None:
    """Each job has used every group of its model."""
    days, began = Journal(store, SHELF, Day, DAYS_A_PAGE), now - KEPT_DAYS * DAY
    meter = Meter(days, began)
    lives = [
        Life(f"{model}-{size.group}", model, size, Span(began), 0.37)
        for model in {job.spec.model for job in jobs}
        for size in (*GROUPS, Size(SCHEDULERS))
    ]
    for day in range(1, KEPT_DAYS + 1):
        meter.count(lives, began + day * DAY)
        meter.tidy(began + day * DAY)
    for job in jobs:
        who, hour = Identity(job.id, job.spec.user, job.spec.name), int(job.created // HOUR) * HOUR
        charges = [Charge(hour, size, who, 300.123, size.memory // 5) for size in GROUPS]
        meter.take(job.spec.model, Tally("source", charges), now, lambda size: None)
    await days.save()
