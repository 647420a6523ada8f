"""What the controller does beside Kubernetes' CronJobs: listing them, and keeping their runs and files."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from daskstack.controller.kubernetes.cron_jobs import UNUSED_SECONDS, CronJobs
from daskstack.controller.local.file_store import FileStore
from daskstack.plan import StackPlan
from daskstack.plan.kubernetes.cron_jobs import cron_job
from daskstack.plan.kubernetes.manifests import Manifests
from daskstack.plan.kubernetes.pod_spec import Mounts
from daskstack.plan.schedules import plan_schedules
from daskstack.spec import StackSpec

STACK = {
    "target": "kubernetes",
    "groups": {"cpu": {}},
    "models": {"ranker": {"image": "ranker:1"}},
    "schedules": {"nightly": {"model": "ranker", "cron": "@daily", "script": "backtest.py"}},
}


def deployed(*files, **status):
    stack = StackPlan("prod", "prod", StackSpec.model_validate(STACK))
    made = cron_job(Manifests(stack), next(plan_schedules(stack)), Mounts("daskstack-1", "tls"), files)
    made["metadata"] |= {"uid": "cron-uid", "creationTimestamp": "1970-01-01T00:01:00Z"}
    return made | {"status": status}


class Cluster(FileStore):
    """Stands for the API, the store and the jobs' desk."""

    def __init__(self, folder):
        super().__init__(folder)
        self.cron_jobs, self.changes, self.pinned, self.of_runs = [], [], {}, set()

    async def call(self, method, path, query):
        return json.dumps({"items": self.cron_jobs, "metadata": {"resourceVersion": "1"}})

    async def change(self, *request):
        self.changes.append(request)

    async def owner(self):
        return {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "own", "uid": "own-uid"}}

    def origins(self):
        return self.of_runs

    async def controller(self, *cron_jobs):
        self.cron_jobs = cron_jobs
        platform = SimpleNamespace(units=lambda _: [], revisions=SimpleNamespace(pin=self.pinned.__setitem__))
        desk = CronJobs(self, "prod", platform, self, self)
        await desk.start({})
        return desk


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def test_a_schedule_is_listed_as_kubernetes_has_it(cluster):
    asyncio.run(cluster.controller(deployed("script")))
    assert [(one.name, one.suspend, one.counted_from) for one in cluster.schedules()] == [
        ("nightly", False, 60)
    ]
    assert cluster.pinned == {"cronjobs/prod-nightly-cron": {"configmaps/daskstack-1"}}

    patched = deployed("script", lastScheduleTime="1970-01-02T00:00:00Z")
    patched["spec"]["suspend"] = True
    asyncio.run(cluster.controller(patched))
    assert [(one.suspend, one.counted_from) for one in cluster.schedules()] == [(True, 86400)]


def test_old_files_go_once_no_run_needs_them_also_after_a_restart(cluster):
    async def scenario():
        await (await cluster.controller(deployed("script", "modules-1"))).tend(0)
        desk, cluster.of_runs = await cluster.controller(deployed("script", "modules-2")), {"modules-1"}
        for now in (0, 1000):
            await desk.tend(now)
        cluster.of_runs = set()
        for now in (2000, 2000 + UNUSED_SECONDS - 1):
            await desk.tend(now)
        assert cluster.changes == []
        for now in (2000 + UNUSED_SECONDS, 3000, 4000):
            await desk.tend(now)

    asyncio.run(scenario())
    assert cluster.changes == [("DELETE", "configmaps/modules-1")]


def test_a_run_gets_an_owner_that_outlives_its_schedule(cluster):
    async def scenario():
        desk = await cluster.controller(deployed("script", active=[{"name": "prod-nightly-cron-1"}]))
        for now in (0, 1):
            await desk.tend(now)

    asyncio.run(scenario())
    ((method, path, patch),) = cluster.changes
    owners = [(one["uid"], one.get("controller")) for one in patch["metadata"]["ownerReferences"]]
    assert (method, path) == ("PATCH", "jobs/prod-nightly-cron-1")
    assert owners == [("cron-uid", True), ("own-uid", None)]
