"""Warns of a group's settings that are valid, yet have no effect on its workers."""

from collections.abc import Callable, Iterator

from daskstack.plan.findings import Finding
from daskstack.plan.units import GroupPlan, StackPlan
from daskstack.spec import ModelSpec, PodSettings
from daskstack.spec.yaml_reader import KeyPath

_NO_NANNY = "only a nanny reads {}, and workers run without one unless they have worker: cuda. {}."
_NANNY_SETTINGS = {
    "distributed.nanny.environ": "Set these variables under env",
    "distributed.nanny.pre-spawn-environ": "Set these variables under env",
    "distributed.nanny.preload": "Use distributed.worker.preload",
    "distributed.worker.memory.terminate": "Remove it: a worker is killed at its group's memory",
}
_NANNY_FLAG = "--preload-nanny"


def check_group(stack: StackPlan, model: ModelSpec, plan: GroupPlan) -> Iterator[Finding]:
    def written_at(is_here: Callable[[PodSettings], bool]) -> KeyPath:
        """The nearest level, so that a setting which 60 models inherit gives one message."""
        name = plan.shape.name
        levels: list[tuple[KeyPath, PodSettings | None]] = [
            (("models", plan.model, "groups", name), model.groups.get(name)),
            (("groups", name), stack.spec.groups.get(name)),
            (("models", plan.model), model),
        ]
        return next((path for path, level in levels if level and is_here(level)), ())

    def of_template(message: str) -> Finding:
        path = written_at(lambda level: "pod_template" in level.model_fields_set)
        return Finding((*path, "pod_template"), message, refuses=False)

    entrypoint, template = plan.settings.entrypoint, plan.template
    if stack.spec.target == "local":
        template = None
    if template and template.command and entrypoint not in (None, template.command):
        yield of_template(
            f"the pod starts its worker through `{' '.join(template.command)}`, and entrypoint replaces "
            "that. Remove it from the pod, or give the group those words as its entrypoint."
        )
    if plan.cuda:
        return
    for key, advice in _NANNY_SETTINGS.items():
        # False or nothing turns the setting off, which is what happens anyway.
        if plan.settings.dask_config.get(key):
            path = written_at(lambda level: key in level.dask_config)  # noqa: B023
            yield Finding((*path, "dask_config"), _NO_NANNY.format(key, advice), refuses=False)
    message = _NO_NANNY.format(_NANNY_FLAG, "Use --preload")
    if _has_nanny_flag(plan.settings.worker_args):
        path = written_at(lambda level: "worker_args" in level.model_fields_set)
        yield Finding((*path, "worker_args"), message, refuses=False)
    if template and _has_nanny_flag(template.options):
        yield of_template(message)


def _has_nanny_flag(arguments: list[str]) -> bool:
    return any(argument.partition("=")[0] == _NANNY_FLAG for argument in arguments)
