"""`ScheduledJob`: a script that runs in a model's image at set times."""

from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pulumi

from daskstack.components.program import shared_by_program
from daskstack.components.validation import check_new, under, warn
from daskstack.host.project import find_root
from daskstack.plan import StackPlan
from daskstack.plan.findings import settle
from daskstack.plan.schedule_files import ScheduleFiles, read_files
from daskstack.plan.schedules import check_schedule, plan_schedule
from daskstack.spec import ScheduleSpec

if TYPE_CHECKING:
    from daskstack.components.stack import DaskStack


class ScheduledJob(pulumi.ComponentResource):
    """The schedule `name` of a stack. Its model may be one that was added to the stack later.

    Its script and its code are read now, from the folder of the Pulumi project.

    Attributes:
        cron_job: the CronJob, or on `local` the file that stands for one.
    """

    def __init__(
        self,
        name: str,
        spec: ScheduleSpec | Mapping[str, Any],
        opts: pulumi.ResourceOptions | None = None,
        *,
        stack: "DaskStack",
    ) -> None:
        path = ("schedules", name)
        self.name = name
        self.spec = spec if isinstance(spec, ScheduleSpec) else ScheduleSpec.model_validate(spec)
        check_new(path, stack.schedules, self.spec.model_conflicts(path, stack.models))
        model = stack.models[self.spec.model]
        groups = [group.plan for group in model.groups.values()]
        files = files_of(stack.plan, name, self.spec)
        self.plan = plan_schedule(stack.plan, name, self.spec, files, model.plan, groups)
        warnings = settle(check_schedule(stack.plan, self.plan, date.today()))
        # Not STACK/NAME, by which a preview's steps are taken for a model's.
        super().__init__(
            "daskstack:index:ScheduledJob", f"{stack.plan.name}@{name}", None, under(stack, opts)
        )
        warn(stack.plan.id, warnings, self)

        self.cron_job = stack.site.add_schedule(self.plan, model.parts, self)
        stack.schedules[name] = self
        self.register_outputs({})


def files_of(stack: StackPlan, name: str, spec: ScheduleSpec) -> ScheduleFiles:
    """Read once in each run of the program."""
    project, is_local = find_root() or Path.cwd(), stack.spec.target == "local"
    key = ("schedule", spec.script, repr(spec.code), is_local)
    return shared_by_program(key, lambda: read_files(project, {name: spec}, is_local=is_local)[name])
