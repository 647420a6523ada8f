"""From saving a file to its result on the test cluster, with one warm worker."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.edited_project import RUNS, Project, variables_for
from benchmarks.harness import cluster_and_namespace, compare, deployed


def main() -> int:
    cluster, namespace = cluster_and_namespace()
    groups = {"cpu": {"pool": "cpu", "min": 1, "max": 1}}
    file = cluster.stack(namespace, groups=groups, models={"bench": {}})
    with tempfile.TemporaryDirectory() as folder, deployed(file) as stack:
        project, variables = Project(Path(folder)), variables_for(stack)
        project.rerun(variables)
        pods, edited, unchanged = cluster.get(namespace, "pods").keys(), [], []
        for _ in range(RUNS):
            project.edit()
            edited.append(project.rerun(variables))
            unchanged.append(project.rerun(variables))
        has_kept_pods = cluster.get(namespace, "pods").keys() == pods
    compare("A rerun after an edit", edited, "unchanged", unchanged)
    added = statistics.median(edited) - statistics.median(unchanged)
    print(
        f"An edit adds {added:.2f} s, goal at most 3. The pods were {'kept' if has_kept_pods else 'REPLACED'}"
    )
    return int(not has_kept_pods)
