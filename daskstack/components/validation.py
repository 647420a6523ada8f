"""What the components do before they make anything."""

from collections.abc import Iterable, Mapping

import pulumi

from daskstack.components.program import shared_by_program
from daskstack.errors import Problem, SpecError
from daskstack.spec.base import Conflict
from daskstack.spec.values import check_name


def under(owner: pulumi.Resource, opts: pulumi.ResourceOptions | None) -> pulumi.ResourceOptions:
    return pulumi.ResourceOptions.merge(pulumi.ResourceOptions(parent=owner), opts)


def check_new(path: tuple[str, ...], taken: Mapping[str, object], conflicts: Iterable[Conflict]) -> None:
    problems = [Problem(conflict.path, conflict.message) for conflict in conflicts]
    try:
        check_name(path[-1])
    except ValueError as error:
        problems.append(Problem(path, str(error)))
    if path[-1] in taken:
        problems.append(Problem(path, "this name is taken. Choose another."))
    if problems:
        raise SpecError(problems)


def warn(scope: str, warnings: Iterable[Problem], resource: pulumi.Resource) -> None:
    """Each once for the stack `scope`, though its models and groups find the same again."""
    told: set[Problem] = shared_by_program(("warnings", scope), set)
    for warning in warnings:
        if warning not in told:
            told.add(warning)
            pulumi.log.warn(str(warning), resource)
