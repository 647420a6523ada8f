"""A stack's CronJobs. Kubernetes starts their runs; the controller lists them, and outlasts their changes."""

import asyncio
import base64
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NoReturn

from daskstack.controller.jobs.desk import JobDesk
from daskstack.controller.jobs.runner import RefusedError
from daskstack.controller.journal import Journal
from daskstack.controller.kubernetes.api import Api, ApiError, Mirror, Object
from daskstack.controller.kubernetes.copies import owned_metadata
from daskstack.controller.kubernetes.map_store import MapStore
from daskstack.controller.kubernetes.platform import KubernetesPlatform
from daskstack.controller.kubernetes.revisions import inputs_of
from daskstack.controller.model import Model
from daskstack.controller.schedules.desk import ScheduleDesk
from daskstack.loops import first_to_end
from daskstack.protocol.constants import STACK_LABEL
from daskstack.protocol.job_manifest import FILES_VOLUME
from daskstack.protocol.job_records import Schedule
from daskstack.protocol.schedules import FILE_KEY, SCHEDULE_ANNOTATION, UTC, read_schedule
from daskstack.protocol.units import scheduler_unit

logger = logging.getLogger(__name__)

_TEND_SECONDS = 1
# Long enough to have seen a Job that was made from a template just before that changed.
UNUSED_SECONDS = 30


@dataclass(frozen=True)
class CronJob:
    uid: str
    # None if its annotation was edited.
    schedule: Schedule | None
    # The ConfigMaps of the script, and then of each part of the archive.
    files: list[str]
    # The names of its unfinished Jobs.
    active: list[str]


@dataclass(frozen=True)
class Mounted:
    """Stands for a ConfigMap that a CronJob has mounted. Pulumi leaves its removal to the controller."""


class CronJobs(ScheduleDesk):
    def __init__(
        self, api: Api, stack: str, platform: KubernetesPlatform, store: MapStore, jobs: JobDesk
    ) -> None:
        super().__init__(jobs)
        self._api, self._platform, self._store = api, platform, store
        self._mirror = Mirror(api, "cronjobs", {"labelSelector": f"{STACK_LABEL}={stack}"}, self.take)
        self._cron_jobs: dict[str, CronJob] = {}
        self._mounted = Journal(store, "schedule-files", Mounted, per_page=1000)
        self._unused_since: dict[str, float] = {}
        self._adopted: set[str] = set()

    async def start(self, models: Mapping[str, Model]) -> None:
        await self._mounted.load()
        await self._mirror.start()

    async def run(self) -> None:
        await first_to_end(self._mirror.follow(), self._keep_tending())

    def schedules(self) -> dict[str, Schedule]:
        return {name: one.schedule for name, one in sorted(self._cron_jobs.items()) if one.schedule}

    async def files(self, name: str) -> dict[str, bytes]:
        cron_job, parts = self._cron_jobs[name], []
        assert cron_job.schedule is not None
        try:
            for config_map in cron_job.files:
                found = json.loads(await self._api.call("GET", f"configmaps/{config_map}"))
                parts.append(base64.b64decode(found.get("binaryData", {}).get(FILE_KEY, "")))
        except ApiError as error:
            if error.status != 404:
                raise
            title = cron_job.schedule.name
            raise RefusedError(f"The files of {title!r} are gone. Run `daskstack up --refresh`.") from None
        job = cron_job.schedule.job
        return {job.script_digest: b"".join(parts[:1]), job.archive_digest: b"".join(parts[1:])}

    def take(self, cron_job: Object, exists: bool) -> None:
        name = cron_job["metadata"]["name"]
        inputs: frozenset[str] = frozenset()
        if exists:
            seen = self._cron_jobs[name] = read_cron_job(cron_job)
            self._mounted.update(dict.fromkeys(seen.files, Mounted()))
            units = self._platform.units(seen.schedule.job.model) if seen.schedule else []
            scheduler = scheduler_unit(one for one in units if not one.declaration.generation)
            inputs = inputs_of(_pod_of(cron_job), scheduler.name if scheduler else "")
        else:
            self._cron_jobs.pop(name, None)
        # An `up` that stops halfway may leave it on daskstack's earlier code, which no model uses any more.
        self._platform.revisions.pin(f"cronjobs/{name}", inputs)

    async def _keep_tending(self) -> NoReturn:
        while True:
            try:
                await self.tend(time.monotonic())
            except OSError as error:
                logger.warning("Cannot look after the schedules' runs and files, will retry: %s", error)
                await asyncio.sleep(UNUSED_SECONDS)
            await asyncio.sleep(_TEND_SECONDS)

    async def tend(self, now: float) -> None:
        await self._adopt_runs()
        unused = self._mounted.keys() - {name for one in self._cron_jobs.values() for name in one.files}
        if unused:
            unused -= self._jobs.origins()
        self._unused_since = {name: self._unused_since.get(name, now) for name in unused}
        for name, since in self._unused_since.items():
            if now - since >= UNUSED_SECONDS:
                await self._api.change("DELETE", f"configmaps/{name}")
                del self._mounted[name]
        await self._mounted.save()

    async def _adopt_runs(self) -> None:
        """With a second owner a run outlives its CronJob, and still goes with `destroy`."""
        active = {job: (name, one.uid) for name, one in self._cron_jobs.items() for job in one.active}
        self._adopted &= active.keys()
        for job in active.keys() - self._adopted:
            name, uid = active[job]
            first = {"apiVersion": "batch/v1", "kind": "CronJob", "name": name, "uid": uid}
            owners = owned_metadata(job, {}, await self._store.owner())["ownerReferences"]
            owners.insert(0, first | {"controller": True, "blockOwnerDeletion": True})
            await self._api.change("PATCH", f"jobs/{job}", {"metadata": {"ownerReferences": owners}})
            self._adopted.add(job)


def read_cron_job(cron_job: Object) -> CronJob:
    metadata, spec, status = cron_job["metadata"], cron_job["spec"], cron_job.get("status", {})
    volumes = _pod_of(cron_job).get("volumes", ())
    sources = next((one["projected"]["sources"] for one in volumes if one["name"] == FILES_VOLUME), ())
    latest = status.get("lastScheduleTime") or metadata["creationTimestamp"]
    schedule: Schedule | None
    try:
        # With what Kubernetes goes by, which somebody may have changed with kubectl.
        schedule = replace(
            read_schedule(metadata.get("annotations", {}).get(SCHEDULE_ANNOTATION, "")),
            cron=spec["schedule"],
            timezone=spec.get("timeZone", UTC),
            suspend=spec.get("suspend", False),
            counted_from=datetime.fromisoformat(latest.replace("Z", "+00:00")).timestamp(),
        )
    except ValueError:
        logger.warning("Ignoring %s: its %s was edited", metadata["name"], SCHEDULE_ANNOTATION)
        schedule = None
    files = [one["configMap"]["name"] for one in sources]
    return CronJob(metadata["uid"], schedule, files, [one["name"] for one in status.get("active", ())])


def _pod_of(cron_job: Object) -> Object:
    pod: Object = cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    return pod
