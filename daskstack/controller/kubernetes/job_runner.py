"""Jobs on a cluster, as Kubernetes Jobs. Kubernetes retries them and times them out."""

import base64
import json
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence

from daskstack.controller.jobs import files, outcomes
from daskstack.controller.jobs.lines import Batch
from daskstack.controller.jobs.runner import RefusedError, Runner
from daskstack.controller.kubernetes import job_attempts, job_status, pod_status
from daskstack.controller.kubernetes.api import Api, ApiError, Mirror, Object
from daskstack.controller.kubernetes.copies import owned_metadata
from daskstack.controller.kubernetes.job_logs import JobLogs
from daskstack.controller.kubernetes.job_status import JobView
from daskstack.controller.kubernetes.map_store import KEY, MapStore
from daskstack.controller.kubernetes.platform import KubernetesPlatform
from daskstack.controller.kubernetes.revisions import inputs_of
from daskstack.loops import first_to_end
from daskstack.protocol.constants import JOB_ROLE, ROLE_LABEL, STACK_LABEL
from daskstack.protocol.job_manifest import FILES_VOLUME, JOB_NAME_LABEL, job_manifest, pod_with_gpus
from daskstack.protocol.job_records import Attempt, JobRecord, JobSpec
from daskstack.protocol.job_requests import LocalSetting
from daskstack.protocol.units import scheduler_unit, worker_units

# A Job's own default leaves its pods running.
_WITH_PODS = {"propagationPolicy": "Background"}
_REFUSALS, _EXISTS = (400, 403, 413, 422), 409


class KubernetesRunner(Runner):
    def __init__(self, api: Api, stack: str, platform: KubernetesPlatform, store: MapStore) -> None:
        super().__init__()
        self._api, self._platform, self._store, self._logs = api, platform, store, JobLogs(api, store)
        self._views: dict[str, JobView] = defaultdict(JobView)
        self._job_of_pod: dict[str, str] = {}
        # The jobs whose records are not final yet. Their views stay when their objects have gone.
        self._watched: set[str] = set()
        self._is_complete = False
        ours = {"labelSelector": f"{STACK_LABEL}={stack},{ROLE_LABEL}={JOB_ROLE}"}
        self._jobs = Mirror(api, "jobs", ours, self._take_job)
        self._mirrors = [
            self._jobs,
            Mirror(api, "pods", ours, self._take_pod),
            Mirror(api, "events", {"fieldSelector": "involvedObject.kind=Job"}, self._take_event),
        ]

    async def start(self) -> None:
        for mirror in self._mirrors:
            await mirror.start()
        self._is_complete = True

    async def watch(self) -> None:
        await first_to_end(*(mirror.follow() for mirror in self._mirrors))

    def jobs(self) -> list[str]:
        made = {
            name: view.job["metadata"]["creationTimestamp"] for name, view in self._views.items() if view.job
        }
        return sorted(made, key=made.__getitem__)

    def describe(self, job: str) -> JobRecord | None:
        if found := self._job(job):
            self._watched.add(job)
        return job_status.describe(found) if found else None

    async def launch(self, job: str, spec: JobSpec, items: Sequence[str], local: LocalSetting | None) -> None:
        units = [one for one in self._platform.units(spec.model) if not one.declaration.generation]
        if (scheduler := scheduler_unit(units)) is None:
            raise RefusedError(f"The model {spec.model!r} has no scheduler. Run `daskstack up`.")
        template, gpu_pod = await self._template(scheduler.name), None
        if spec.gpus:
            groups = [await self._template(unit.name) for unit, _ in worker_units(units)]
            if (gpu_pod := pod_with_gpus(groups, spec.gpus) or pod_with_gpus([template], spec.gpus)) is None:
                raise RefusedError(outcomes.no_gpus(spec, (shape.gpus for _, shape in worker_units(units))))
        maps = [(self._store.map_name(files.SHELF, item), KEY) for item in items]
        manifest = job_manifest(template, job, spec, maps, gpu_pod)
        # Not owned by its model, since only `destroy` may end it.
        manifest["metadata"] |= owned_metadata(job, manifest["metadata"]["labels"], await self._store.owner())
        try:
            made = await self._api.call("POST", "jobs", body=manifest)
        except ApiError as error:
            if error.status in _REFUSALS:
                raise RefusedError(f"Kubernetes refused the job: {error.explanation}") from None
            if error.status != _EXISTS:
                raise
            # An earlier try has made it, and its answer was lost.
            made = await self._api.call("GET", f"jobs/{job}")
            if json.loads(made)["metadata"].get("labels") != manifest["metadata"]["labels"]:
                return
        # The watch may bring it only after the caller has looked.
        if self._job(job) is None:
            self._jobs.take(json.loads(made), exists=True)

    def observe(self, record: JobRecord, now: float) -> JobRecord:
        self._watched.add(record.id)
        seen = job_status.observe(record, self._views[record.id], self._platform.event_of, now)
        for attempt in seen.attempts:
            if attempt.started is not None and attempt.ended is None:
                self._logs.tap(attempt.instance)
        return seen

    async def stop(self, job: str) -> None:
        await self._api.change("DELETE", f"jobs/{job}", query=_WITH_PODS)
        # The garbage collector would too, but may have a queue.
        for pod in self._pods(job):
            if not pod_status.has_ended(pod):
                await self._api.change("DELETE", f"pods/{pod['metadata']['name']}")

    async def release(self, job: str) -> None:
        """A Job that is left unfinished could still start a pod, and would hold up its CronJob."""
        found, pods = self._job(job), self._pods(job)
        if found and not (job_status.verdict(found) and all(map(pod_status.has_ended, pods))):
            await self.stop(job)
        self._watched.discard(job)
        self._forget_what_has_gone(job)

    async def discard(self, record: JobRecord) -> None:
        if self._job(record.id):
            await self.stop(record.id)
        for attempt in record.attempts:
            if attempt.started is not None:
                await self._logs.discard(attempt.instance)

    def log(self, job: str, attempt: Attempt, after: int, *, follow: bool) -> AsyncGenerator[Batch, None]:
        return self._logs.read(attempt.instance, after, follow=follow, has_pod=self._has_pod(job, attempt))

    async def end_of_log(self, job: str, attempt: Attempt) -> Batch:
        if attempt.started is None:
            return Batch([])
        read = self._logs.end if attempt.ended is None else self._logs.keep
        return await read(attempt.instance, has_pod=self._has_pod(job, attempt))

    def origins(self, job: str) -> list[str]:
        """Each is a ConfigMap and its key."""
        volumes = found["spec"]["template"]["spec"].get("volumes", ()) if (found := self._job(job)) else ()
        ours = (one.get("projected", {}).get("sources", ()) for one in volumes if one["name"] == FILES_VOLUME)
        maps = (source.get("configMap", {}) for source in next(ours, ()))
        origins = [f"{one['name']}/{item['key']}" for one in maps for item in one.get("items", ())]
        # What is in the store is found by its digest.
        return [] if origins and origins[0].startswith(self._store.map_name(files.SHELF, "")) else origins

    async def read_origin(self, origin: str) -> bytes | None:
        name, _, key = origin.partition("/")
        try:
            found = json.loads(await self._api.call("GET", f"configmaps/{name}"))
        except ApiError as error:
            if error.status != 404:
                raise
            return None
        if key in found.get("binaryData", {}):
            return base64.b64decode(found["binaryData"][key])
        return str(found["data"][key]).encode() if key in found.get("data", {}) else None

    async def _template(self, unit: str) -> Object:
        template: Object = json.loads(await self._api.call("GET", f"deployments/{unit}"))["spec"]["template"]
        return template

    def _job(self, job: str) -> Object | None:
        return self._views[job].job if job in self._views else None

    def _pods(self, job: str) -> list[Object]:
        view = self._views.get(job, JobView())
        return [pod for name, pod in view.pods.items() if name not in view.gone]

    def _has_pod(self, job: str, attempt: Attempt) -> bool:
        """Not one on a lost node, whose log would be waited for in vain."""
        pods = (one for one in self._pods(job) if one["metadata"]["name"] == attempt.instance)
        return any(not job_attempts.is_lost(pod, time.time()) for pod in pods)

    def _take_job(self, job: Object, exists: bool) -> None:
        name = job["metadata"]["name"]
        view = self._views[name]
        view.changed = time.time() if self._is_complete else 0
        if "spec" in job:
            job["metadata"].pop("managedFields", None)
            view.decided = job_status.verdict(job)
        view.job = job if exists and "deletionTimestamp" not in job["metadata"] else None
        # Its retries must find the code and the secrets of its pod, whatever an `up` replaces meanwhile.
        is_open = view.job is not None and not view.decided
        self._platform.revisions.pin(name, self._inputs(job) if is_open else frozenset())
        self._changed(name)

    def _inputs(self, job: Object) -> frozenset[str]:
        own = (
            one
            for one in self._platform.units(job_status.describe(job).spec.model)
            if not one.declaration.generation
        )
        scheduler = scheduler_unit(own)
        return inputs_of(job["spec"]["template"]["spec"], scheduler.name if scheduler else "")

    def _take_pod(self, pod: Object, exists: bool) -> None:
        name = pod["metadata"]["name"]
        job = self._job_of_pod.get(name) or pod["metadata"].get("labels", {}).get(JOB_NAME_LABEL)
        if job is None:
            return
        view = self._views[job]
        if "status" in pod:
            if name not in view.pods:
                view.refusal = ""
            pod["metadata"].pop("managedFields", None)
            view.pods[name] = pod | {"spec": {"nodeName": pod["spec"].get("nodeName", "")}}
        if exists:
            self._job_of_pod[name] = job
        else:
            self._job_of_pod.pop(name, None)
            view.gone.add(name)
        self._changed(job)

    def _take_event(self, event: Object, exists: bool) -> None:
        about = event.get("involvedObject", {})
        job = self._job(about.get("name", ""))
        if (
            exists
            and job
            and job["metadata"]["uid"] == about.get("uid")
            and event.get("reason") == "FailedCreate"
        ):
            view = self._views[about["name"]]
            made = (one["metadata"]["creationTimestamp"] for one in view.pods.values())
            # A pod that came later has put an end to it.
            if (event.get("lastTimestamp") or "") > max(made, default=" ") or not view.pods:
                view.refusal = event.get("message", "").removeprefix("Error creating: ")
                self._changed(about["name"])

    def _changed(self, job: str) -> None:
        if self._is_complete:
            self.on_change(job)
            if job not in self._watched:
                self._forget_what_has_gone(job)

    def _forget_what_has_gone(self, job: str) -> None:
        if (view := self._views.get(job)) and view.job is None and view.gone >= view.pods.keys():
            del self._views[job]
