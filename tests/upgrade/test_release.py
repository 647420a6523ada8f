"""The last release and today's code work with each other."""

import pkgutil

import pytest

from tests.upgrade import release

# Pickles name these by module, between clients, schedulers and workers of different releases.
PICKLED = {
    "daskstack.agent.calls": ("invoke", "_FailedError"),
    "daskstack.agent.unfuse": ("_concrete",),
    "daskstack.errors": ("RoutingError", "WorkerStartError", "OutOfMemoryError"),
    "daskstack.marks": ("Mark", "Marked", "Guarded", "check_placement"),
    "daskstack.runtime.calls": ("model",),
    "daskstack.runtime.client": ("connect",),
    "daskstack.runtime.client_hooks": ("optimize_array", "optimize_bag"),
    "daskstack.runtime.report": ("report", "GroupUsage"),
    "daskstack.runtime.routing": ("on", "current_group"),
}


@pytest.mark.parametrize("module", PICKLED)
def test_what_travels_in_pickles_is_defined_where_it_was(module):
    assert {pkgutil.resolve_name(f"{module}:{name}").__module__ for name in PICKLED[module]} == {module}


def test_each_releases_jobs_run_on_the_others_stack_and_the_upgrade_replaces_nothing(workspace, tmp_path):
    release.upgrade_and_use(
        workspace, {"groups": release.GROUPS, "models": {"model": {}}}, tmp_path / "release"
    )
