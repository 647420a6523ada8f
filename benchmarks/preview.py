"""A preview that finds no changes, beside a bare Pulumi program that makes the same objects."""

from typing import Any

from benchmarks.harness import compare, timed
from benchmarks.projects import fleet_project
from daskstack.deploy.bulk.runs import AT_ONCE, NO_CHECKPOINTS

RUNS_BY_MODELS = {60: 7, 600: 1}


def main() -> None:
    for models, runs in RUNS_BY_MODELS.items():
        with fleet_project(models, bare=True) as bare, fleet_project(models) as ours:
            for project in (bare, ours):
                project.pulumi("up", *AT_ONCE, **NO_CHECKPOINTS)
            mine, theirs = zip(*((_preview(ours), _preview(bare)) for _ in range(runs)), strict=True)
            compare(f"{models} models, preview without changes", mine, "bare program", theirs, at_most=1.25)


def _preview(project: Any) -> float:
    return timed(lambda: project.pulumi("preview", "--expect-no-changes"))
