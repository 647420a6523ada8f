"""A schedule as a CronJob, and the ConfigMaps with its files."""

import base64
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from daskstack.plan.kubernetes.manifests import NO_WAIT, Manifests
from daskstack.plan.kubernetes.pod_spec import Manifest, Mounts
from daskstack.plan.schedules import SchedulePlan
from daskstack.plan.units import GroupPlan
from daskstack.protocol import constants
from daskstack.protocol.job_manifest import job_manifest
from daskstack.protocol.job_records import LARGEST_SCRIPT, MOST_WHOLE_LOGS
from daskstack.protocol.schedules import FILE_KEY, SCHEDULE_ANNOTATION, look_back, write_schedule


def cron_job(manifests: Manifests, plan: SchedulePlan, mounts: Mounts, files: Sequence[Any]) -> Manifest:
    """`mounts` are the scheduler's. `files` name the ConfigMaps of the script and the archive's parts."""
    schedule, gpu_pod = plan.schedule, None
    if isinstance(plan.host, GroupPlan):
        # Only its place is taken, so it needs no real mounts.
        gpu_pod = manifests.group(plan.host, Mounts("", "", defaultdict(dict)))["spec"]["template"]
    scheduler = manifests.scheduler(plan.scheduler, mounts)["spec"]["template"]
    job = job_manifest(scheduler, plan.name, schedule.job, [(name, FILE_KEY) for name in files], gpu_pod)
    del job["metadata"]["name"]
    labels = {key: job["metadata"]["labels"][key] for key in (constants.MODEL_LABEL, constants.ROLE_LABEL)}
    annotations = NO_WAIT | {SCHEDULE_ANNOTATION: write_schedule(schedule)}
    return {
        "metadata": manifests.metadata(plan.name, plan.scheduler.settings.labels | labels, annotations),
        "spec": {
            "schedule": schedule.cron,
            "timeZone": schedule.timezone,
            "concurrencyPolicy": schedule.concurrency,
            "suspend": schedule.suspend,
            "startingDeadlineSeconds": math.ceil(look_back(schedule)),
            # Kubernetes keeps 3 and 1, and would delete runs that a controller which was away has not seen.
            "successfulJobsHistoryLimit": MOST_WHOLE_LOGS,
            "failedJobsHistoryLimit": MOST_WHOLE_LOGS,
            "jobTemplate": job,
        },
    }


def file_parts(content: bytes) -> list[dict[str, str]]:
    """The `binaryData` of as many ConfigMaps as it takes."""
    parts = [content[start : start + LARGEST_SCRIPT] for start in range(0, len(content), LARGEST_SCRIPT)]
    return [{FILE_KEY: base64.b64encode(part).decode()} for part in parts or [b""]]
