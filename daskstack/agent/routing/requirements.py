"""Reads what a task requires: from marks on its functions, and from Dask's own restrictions."""

import ipaddress
from collections.abc import Collection

from distributed import Scheduler
from distributed.scheduler import TaskState

from daskstack.agent.dask_internals import restrictions
from daskstack.agent.routing.routes import Requirements, groups_matching
from daskstack.marks import Mark
from daskstack.runtime.dask_internals.task_marks import marks_in

NOTHING = Requirements()


def read_requirements(
    scheduler: Scheduler, task: TaskState, groups: Collection[str], default: str | None
) -> Requirements:
    """Also leaves the task's own restrictions such that Dask enforces the resources, and nothing else."""
    marks = list(dict.fromkeys(marks_in(task.run_spec))) if Mark.in_use else []
    if len(marks) > 1:
        return _two_places(*map(str, marks[:2]))
    if marks:
        restrictions.add_mark(scheduler, task, marks[0])
    elif not task.resource_restrictions and not task.host_restrictions:
        return NOTHING
    resources = tuple(sorted((task.resource_restrictions or {}).items()))
    named = _read_workers(scheduler, task, groups, default) if task.host_restrictions else NOTHING
    if resources:
        # Dask would steal a loosely restricted task to a worker that lacks the resources, which then dies.
        restrictions.make_strict(task)
    if not marks or not marks[0].groups:
        return named._replace(resources=resources)
    mark = marks[0]
    shared = tuple(name for name in mark.groups if name in named.groups) if named.groups else mark.groups
    if not shared and not named.fallback:
        return _two_places(str(mark), f"workers={list(named.groups)}")
    return Requirements(shared or mark.groups, resources, mark.fallback, mark.wait)


def _two_places(one: str, other: str) -> Requirements:
    return Requirements(
        conflict=f"One task cannot run both {one} and {other}. Make each step a task of its own."
    )


def _read_workers(
    scheduler: Scheduler, task: TaskState, groups: Collection[str], default: str | None
) -> Requirements:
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
    restrictions.keep_hosts(task, hosts)
    if not named:
        return NOTHING
    also = {*(task.worker_restrictions or ())}
    also |= {address for host in hosts for address in scheduler.host_info.get(host, {}).get("addresses", ())}
    others = (default,) if default and task.loose_restrictions else ()
    restrictions.unpin(task)
    return Requirements(tuple(dict.fromkeys(named)), fallback=others, workers=frozenset(also))


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
