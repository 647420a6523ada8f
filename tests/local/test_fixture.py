"""`daskstack.testing`, as a user's own test suite would use it."""

import sys
from pathlib import Path

STACKS = Path(__file__).parents[2] / "stacks"
USERS_TEST = """
import daskstack
import their_job
from daskstack.testing import stack_fixture

stack = stack_fixture({file!r})

def test_job(stack):
    with daskstack.connect("prod", "gluonts") as client:
        assert client.submit(their_job.infer).result() == "gpu"
        assert client.cluster.worker_info["gpu"]["max"] == 2
"""
USERS_JOB = """
import daskstack

@daskstack.on("gpu")
def infer():
    return daskstack.current_group()
"""


def test_a_production_file_gives_a_small_local_stack_with_the_same_groups(workspace, tmp_path):
    (workspace.root / "their_job.py").write_text(USERS_JOB)
    (workspace.root / "test_theirs.py").write_text(USERS_TEST.format(file=str(STACKS / "prod.yaml")))
    result = workspace.run(sys.executable, "-m", "pytest", "-q", "test_theirs.py", TMPDIR=str(tmp_path))
    assert "1 passed" in result.stdout
    assert not list(tmp_path.glob("daskstack-*"))
