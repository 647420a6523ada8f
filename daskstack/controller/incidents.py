"""Counts what somebody should be alerted to: failed jobs, failed starts and out-of-memory kills."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from daskstack.controller.desk import Desk
from daskstack.controller.journal import Journal
from daskstack.controller.metrics import Metric
from daskstack.controller.model import Model
from daskstack.controller.store import Store
from daskstack.loops import first_to_end
from daskstack.protocol.job_records import JobRecord
from daskstack.protocol.reports import SchedulerReport
from daskstack.protocol.units import OUT_OF_MEMORY, Unit, UnitKind

FAILED_JOB, FAILED_START, OOM_KILL = "failed_job", "failed_start", "oom_kill"
# By kind, what is counted, and the label that goes with `model`.
_KINDS = {
    FAILED_JOB: ("Jobs that failed after their last attempt.", "schedule"),
    FAILED_START: ("Times that a scheduler could not start, or a group could get no worker.", "group"),
    OOM_KILL: ("Schedulers and workers that were killed for memory.", "group"),
}
_LOOK_SECONDS = 2
_PER_PAGE = 500

# Its kind, its model, and its group or schedule. A scheduler has no group.
Incident = tuple[str, str, str]
# By what tells each from any other.
Signs = dict[object, Incident]


@dataclass(frozen=True)
class Tally:
    count: int = 0
    latest: float = 0


def signs_of(units: Iterable[Unit], report: SchedulerReport | None) -> Signs:
    """Those that one generation shows now."""
    signs: Signs = {}
    for unit in units:
        model, group = unit.declaration.model, unit.group or ""
        for one in unit.instances:
            if one.last_exit == OUT_OF_MEMORY:
                signs[OOM_KILL, one.name, one.restarts] = OOM_KILL, model, group
        trouble = unit.trouble()
        if unit.kind is UnitKind.SCHEDULER and trouble and trouble.outlook == "fatal":
            signs[FAILED_START, unit.name, frozenset(one.name for one in unit.live)] = (
                FAILED_START,
                model,
                group,
            )
        if report and group in report.groups and (number := report.groups[group].failed_starts):
            signs[FAILED_START, report.instance, group, number] = FAILED_START, model, group
    return signs


class Incidents(Desk):
    """Its tallies are stored, since Prometheus cannot tell a new controller's first count from an old one."""

    def __init__(self, store: Store, jobs: Callable[[], Iterable[JobRecord]]) -> None:
        self._tallies, self._jobs = Journal(store, "incidents", Tally, _PER_PAGE), jobs
        self._models: Mapping[str, Model] = {}
        # By model, the signs that are counted. They are kept while it is awake, since one may come and go.
        self._counted: dict[str, set[object]] = {}
        self._counted_jobs: set[str] = set()

    async def start(self, models: Mapping[str, Model]) -> None:
        await self._tallies.load()
        self._models = models
        self._counted = {name: set(self._signs(model)) for name, model in models.items()}
        self._counted_jobs = {
            job.id
            for job in self._failed_jobs()
            if (job.ended or 0) <= self._tally((FAILED_JOB, job.spec.model, job.spec.schedule)).latest
        }

    async def run(self) -> None:
        await first_to_end(self._keep_looking(), self._tallies.keep_saving(_LOOK_SECONDS))

    def model_changed(self, name: str) -> None:
        if (model := self._models.get(name)) is None:
            self._counted.pop(name, None)
            for key in [key for key in self._tallies if key.split("/")[1] == name]:
                del self._tallies[key]
            return
        signs, counted = self._signs(model), self._counted.setdefault(name, set())
        for sign in signs.keys() - counted:
            self._count(signs[sign])
        is_awake = any(one.is_awake for one in model.generations.values())
        self._counted[name] = {*counted, *signs} if is_awake else set(signs)

    def metrics(self) -> Iterator[Metric]:
        self._look()
        tallies = {tuple(key.split("/")): tally for key, tally in self._tallies.items()}
        for name, model in self._models.items():
            groups = {unit.group or "" for one in model.generations.values() for unit in one.units}
            # From 0, so that `increase` sees the first.
            for kind in _KINDS:
                for part in {""} if kind == FAILED_JOB else groups:
                    tallies.setdefault((kind, name, part), Tally())
        for kind, (meaning, label) in _KINDS.items():
            ours = {key[1:]: tally for key, tally in sorted(tallies.items()) if key[0] == kind}
            counts = {labels: tally.count for labels, tally in ours.items()}
            yield Metric(f"daskstack_{kind}s_total", "counter", meaning, ("model", label), counts)
            times = {labels: tally.latest for labels, tally in ours.items() if tally.count}
            name = f"daskstack_last_{kind}_timestamp_seconds"
            yield Metric(name, "gauge", "When the latest was counted.", ("model", label), times)
        states = Counter((job.spec.model, job.state) for job in self._jobs() if job.kind == "run")
        for state in ("pending", "running"):
            jobs = {(name,): states[name, state] for name in self._models}
            yield Metric(f"daskstack_{state}_jobs", "gauge", f"Jobs that are {state}.", ("model",), jobs)

    async def close(self) -> None:
        await self._tallies.save()

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            self._look()

    def _look(self) -> None:
        """Neither a scheduler's report nor a job's end is a change of the model."""
        for name, model in self._models.items():
            if any(one.report for one in model.generations.values()):
                self.model_changed(name)
        failed = {job.id: job for job in self._failed_jobs()}
        for job in (failed[new] for new in failed.keys() - self._counted_jobs):
            self._count((FAILED_JOB, job.spec.model, job.spec.schedule), job.ended or 0)
        self._counted_jobs = set(failed)

    def _failed_jobs(self) -> Iterator[JobRecord]:
        return (job for job in self._jobs() if job.state == "failed" and job.spec.model in self._models)

    def _signs(self, model: Model) -> Signs:
        found = (signs_of(one.units, one.report) for one in model.generations.values())
        return {sign: incident for signs in found for sign, incident in signs.items()}

    def _tally(self, incident: Incident) -> Tally:
        return self._tallies.get("/".join(incident), Tally())

    def _count(self, incident: Incident, not_before: float = 0) -> None:
        """`not_before` is a time by another clock, which may be ahead."""
        latest = max(time.time(), not_before)
        self._tallies["/".join(incident)] = Tally(self._tally(incident).count + 1, latest)
