"""The values of the Dask Helm chart."""

from daskstack.importing import pod_fields
from daskstack.importing.arguments import carry_command, carry_options
from daskstack.importing.draft import Draft, ModelDraft, limit_to_replicas
from daskstack.importing.source import Value, is_false
from daskstack.spec.workloads import DEFAULT_CONTROLLER_IMAGE

_SECTIONS = {"worker", "scheduler", "additional_worker_groups", "jupyter", "webUI"}
_REPLICAS = 3
_REPOSITORY, _, _TAG = DEFAULT_CONTROLLER_IMAGE.rpartition(":")
# At the chart's defaults these ask for nothing that a stack lacks.
_SCHEDULER_DEFAULTS = {"enabled": "true", "replicas": "1", "serviceType": "ClusterIP", "servicePort": "8786"}


def find_values(root: Value) -> Value | None:
    """The chart's values, which a parent chart keeps under `dask`."""
    for values in (root, root["dask"]):
        keys = values.data.keys() if isinstance(values.data, dict) else set()
        if keys & _SECTIONS and not keys & {"kind", "models", "groups"}:
            return values
    return None


def read_values(values: Value, name: str) -> ModelDraft:
    model = ModelDraft(name)
    worker = values["worker"]
    _carry_worker(model.add_group(worker["name"].text() or "worker", worker["name"]), worker)
    for extra in values["additional_worker_groups"].items():
        # The chart fills a group's gaps from `worker`, map by map.
        _carry_worker(model.add_group(extra["name"].text(), extra["name"]), extra.over(worker))
    _carry_scheduler(model.scheduler, values["scheduler"])
    for key in ("name", "servicePort"):
        values["webUI"][key].take()
    return model


def _carry_worker(group: Draft, worker: Value) -> None:
    _carry_image(group, worker["image"])
    pod_fields.carry_resources(group, worker["resources"])
    group.copy_number("threads", worker["threads_per_worker"])
    limit_to_replicas(group, worker["replicas"], _REPLICAS)
    if command := worker["image"]["dask_worker"]:
        carry_command(group, "worker", [command])
    carry_options(group, "worker", worker["extraArgs"].items())
    for key in ("cpu", "memory"):
        default = worker["default_resources"][key]
        default.take()
        if key not in group.keys:
            group.copy_number(key, default)
    _carry_pod(group, worker)
    worker["portDashboard"].take()
    _accept_defaults(worker["strategy"], {"type": "RollingUpdate"})


def _carry_scheduler(draft: Draft, scheduler: Value) -> None:
    if is_false(scheduler["enabled"].data):
        scheduler.note("every model has a scheduler of its own, so one is added.")
        return
    if scheduler["image"]:
        _carry_image(draft, scheduler["image"], needed=False)
    pod_fields.carry_resources(draft, scheduler["resources"])
    carry_options(draft, "scheduler", scheduler["extraArgs"].items())
    _carry_pod(draft, scheduler)
    scheduler["name"].take()
    _accept_defaults(scheduler, _SCHEDULER_DEFAULTS)


def _carry_image(draft: Draft, image: Value, *, needed: bool = True) -> None:
    repository, tag = image["repository"], image["tag"]
    if needed or repository or tag:
        name = repository.text() or _REPOSITORY
        if not tag:
            tag.note(f"the chart's own default is not in this file, so {_TAG} stands in. Check the image.")
        pod_fields.carry_image(draft, f"{name}:{tag.text() or _TAG}", tag or repository)
    draft.copy_text("image_pull_policy", image["pullPolicy"])
    pod_fields.carry_pull_secrets(draft, image["pullSecrets"])


def _carry_pod(draft: Draft, pod: Value) -> None:
    pod_fields.carry_placement(draft, pod)
    pod_fields.carry_env(draft, pod["env"])
    pod_fields.carry_volumes(draft, pod["mounts"]["volumes"], pod["mounts"]["volumeMounts"])
    draft.copy_map("annotations", pod["annotations"])


def _accept_defaults(section: Value, defaults: dict[str, str]) -> None:
    for key, default in defaults.items():
        if section[key].data == default:
            section[key].take()
