"""From what a task requires to the groups that may run it. Pure."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from dask.utils import format_bytes

from daskstack.errors import suggest
from daskstack.protocol.units import Shape

Resources = tuple[tuple[str, float], ...]


class Requirements(NamedTuple):
    """What a task requires. `on`, and Dask's `resources` and `workers`, all come down to this."""

    groups: tuple[str, ...] = ()
    resources: Resources = ()
    # Where the task may go when its groups are full, or have not delivered within `wait` seconds.
    fallback: tuple[str, ...] = ()
    wait: float | None = None
    # Real workers that were named beside the groups.
    workers: frozenset[str] = frozenset()
    # Why the requirements contradict each other.
    conflict: str | None = None
    reservation: str | None = None


class Route(NamedTuple):
    """The groups that may run a task, in the order in which they grow for it."""

    groups: tuple[str, ...] = ()
    resources: Resources = ()
    fallback: tuple[str, ...] = ()
    wait: float | None = None
    workers: frozenset[str] = frozenset()
    # Why no group may.
    refusal: str | None = None
    # Set while only the workers of this reservation may.
    reservation: str | None = None


def choose(required: Requirements, shapes: Mapping[str, Shape]) -> Route:
    def refuse(reason: str) -> Route:
        return Route(refusal=f"{reason}\n{describe(shapes.values())}")

    if required.conflict:
        return refuse(required.conflict)
    for name in (*required.groups, *required.fallback):
        if name not in shapes:
            return refuse(f"This model has no group {name!r}. {suggest(name, shapes)}")
    candidates = [shapes[name] for name in required.groups] or sorted(shapes.values(), key=_preference)
    if not required.groups and not required.resources:
        candidates = [shape for shape in candidates if shape.default]
    fitting = [shape for shape in candidates if fits(required.resources, shape)]
    if not fitting:
        return refuse(_why_nothing_fits(required, candidates, shapes.values()))
    if not required.groups:
        # A GPU group, unless it is the default, takes only what no other group could hold.
        fitting = [shape for shape in fitting if shape.default or not shape.gpus] or fitting
    groups = tuple(shape.name for shape in fitting if shape.max)
    fallback = tuple(
        name
        for name in required.fallback
        if name not in groups and shapes[name].max and fits(required.resources, shapes[name])
    )
    if not groups and not fallback:
        return refuse(f"The task needs the group {fitting[0].name!r}, whose max is 0. Raise it and run `up`.")
    if not groups:
        return Route(fallback, required.resources)
    return Route(
        groups if required.groups else groups[:1],
        required.resources,
        fallback,
        required.wait,
        required.workers,
    )


def paced(route: Route) -> Route:
    """To backpressure a reservation is a group, or the backlog that waits beside it would throttle it."""
    return route._replace(groups=(route.reservation,)) if route.reservation else route


def fits(resources: Resources, shape: Shape) -> bool:
    return all(name in shape.resources and amount <= shape.resources[name] for name, amount in resources)


def share(resources: Resources, shape: Shape) -> float:
    """How much of one worker a task takes while it runs."""
    at_once = shape.threads
    for name, amount in resources:
        if amount > 0 and name in shape.resources:
            at_once = min(at_once, int(shape.resources[name] / amount + 1e-9))
    return 1 / (max(at_once, 1) * shape.processes)


def groups_matching(pattern: str, names: Collection[str]) -> list[str]:
    """The groups that an entry of Dask's `workers=` means: `gpu`, `gpu*` or `gpu-worker*`."""
    if pattern in names:
        return [pattern]
    return [
        name for name in names if any(fnmatchcase(name + end, pattern) for end in ("", "-worker", "-worker-"))
    ]


def describe(shapes: Collection[Shape]) -> str:
    def line(shape: Shape) -> str:
        offers = ", ".join(_amount(name, amount) for name, amount in shape.resources.items())
        role = " (default)" if shape.default else ""
        return f"  {shape.name}{role}: {shape.cores:g} cores, {offers}; up to {shape.max} workers"

    return "\n".join(["The groups are:", *map(line, sorted(shapes, key=_preference))])


def _preference(shape: Shape) -> tuple[object, ...]:
    return not shape.default, shape.size, shape.name


def _why_nothing_fits(
    required: Requirements, candidates: Collection[Shape], shapes: Collection[Shape]
) -> str:
    declared = sorted({name for shape in shapes for name in shape.resources})
    for name, _ in required.resources:
        if name not in declared:
            return f"No group of this model declares the resource {name!r}. {suggest(name, declared)}"
    if not candidates:
        return "This model has no default group."
    asked = " and ".join(_amount(name, amount) for name, amount in required.resources)
    among = f" of {', '.join(required.groups)}" if required.groups else ""
    return f"The task asks for {asked}, and no worker{among} has that much. Ask for less, or add a group."


def _amount(name: str, amount: float) -> str:
    is_size = name == "MEMORY" and amount < 2**70
    return f"MEMORY={amount:.4g} ({format_bytes(int(amount))})" if is_size else f"{name}={amount:g}"
