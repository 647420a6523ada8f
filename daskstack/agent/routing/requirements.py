"""Reads what a task asks for: from marks on its functions, and from Dask's own restrictions."""

import ipaddress
from collections.abc import Collection

from distributed import Scheduler
from distributed.scheduler import TaskState

from daskstack.agent.routing.routes import Ask, groups_matching
from daskstack.marks import SEEN_ANNOTATION, Mark, marks_in

NOTHING = Ask()


def read_ask(scheduler: Scheduler, task: TaskState, groups: Collection[str], default: str | None) -> Ask:
    """Also leaves the task's own restrictions such that Dask enforces the resources, and nothing else."""
    marks = list(dict.fromkeys(marks_in(task.run_spec))) if Mark.in_use else []
    if len(marks) > 1:
        return _two_places(*map(str, marks[:2]))
    if marks:
        _restrict(scheduler, task, marks[0])
    elif not task.resource_restrictions and not task.host_restrictions:
        return NOTHING
    resources = tuple(sorted((task.resource_restrictions or {}).items()))
    ask = _read_workers(scheduler, task, groups, default) if task.host_restrictions else NOTHING
    if resources:
        # With both, Dask steals the task to a worker that lacks the resources, and that worker dies.
        task.loose_restrictions = False
    if not marks or not marks[0].groups:
        return ask._replace(resources=resources)
    mark = marks[0]
    shared = tuple(name for name in mark.groups if name in ask.groups) if ask.groups else mark.groups
    if not shared and not ask.fallback:
        return _two_places(str(mark), f"workers={list(ask.groups)}")
    return Ask(shared or mark.groups, resources, mark.fallback, mark.wait)


def _two_places(one: str, other: str) -> Ask:
    return Ask(conflict=f"One task cannot run both {one} and {other}. Make each step a task of its own.")


def _restrict(scheduler: Scheduler, task: TaskState, mark: Mark) -> None:
    task.annotations = (task.annotations or {}) | {SEEN_ANNOTATION: str(mark)}
    if mark.resources:
        task.resource_restrictions = dict(mark.resources) | (task.resource_restrictions or {})
    task.loose_restrictions |= mark.loose
    for name in mark.workers:
        try:
            task.worker_restrictions = {*(task.worker_restrictions or ()), scheduler.coerce_address(name)}
        except ValueError:
            task.host_restrictions = {*(task.host_restrictions or ()), name}


def _read_workers(scheduler: Scheduler, task: TaskState, groups: Collection[str], default: str | None) -> Ask:
    """Dask takes any name in `workers=` that it does not know for a host. Most are groups or patterns."""
    named: list[str] = []
    hosts = set()
    for name in sorted(task.host_restrictions or ()):
        if matches := groups_matching(name, groups):
            named += matches
        elif name in scheduler.host_info or _is_address(name):
            hosts.add(name)
        elif not task.loose_restrictions:
            named.append(name)  # to be refused, with the nearest real name
    task.host_restrictions = hosts or None
    if not named:
        return NOTHING
    also = {*(task.worker_restrictions or ())}
    also |= {address for host in hosts for address in scheduler.host_info.get(host, {}).get("addresses", ())}
    others = (default,) if default and task.loose_restrictions else ()
    task.worker_restrictions = task.host_restrictions = None
    task.loose_restrictions = False
    return Ask(tuple(dict.fromkeys(named)), fallback=others, workers=frozenset(also))


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
