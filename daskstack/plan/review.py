"""Every check of a whole stack that needs more than its file: hardware, fit and cost."""

from pathlib import Path

from daskstack.errors import Problem
from daskstack.plan.findings import settle
from daskstack.plan.gke.checks import check_stack
from daskstack.plan.gke.cost import check_budget
from daskstack.plan.units import StackPlan
from daskstack.spec import StackSpec, load_spec


def load_reviewed(path: Path, env: str, *, budget: bool = True) -> tuple[StackPlan, list[Problem]]:
    """The plan of a stack file, and its warnings. Refusals get their file and line."""
    name = env.rpartition("/")[2]
    warnings: list[Problem] = []

    def check(spec: StackSpec) -> None:
        warnings.extend(review(StackPlan(name, name, spec), budget=budget))

    return StackPlan(name, name, load_spec(path, check=check)), warnings


def review(stack: StackPlan, *, budget: bool = True) -> list[Problem]:
    """Raise a SpecError for whatever would fail or hang. Return the warnings."""
    return settle(
        [*check_stack(stack), *(check_budget(stack.spec.gke, stack.pools.values()) if budget else ())]
    )
