"""The last release and today's code work with each other, on real pods."""

from tests.upgrade import release


def test_each_releases_jobs_run_on_the_others_stack_and_no_workload_is_replaced(
    workspace, cluster, namespace, tmp_path
):
    groups = {name: group | {"pool": name} for name, group in release.GROUPS.items()}
    stack = cluster.stack(namespace, groups=groups, models={"model": {}})
    release.upgrade_and_use(workspace, stack, tmp_path / "release")
