"""The Python in the docs runs as written. A snippet checks itself with `assert`."""

import sys

import numpy as np
import pytest
import xarray as xr

from tests.docs.pages import LIBRARIES, PAGES, README, WALKTHROUGH, blocks

# Those two pages have tests of their own.
SNIPPETS = [
    block for page in PAGES if page not in (WALKTHROUGH, LIBRARIES) for block in blocks(page, "python")
]
PROGRAMS = [block for block in SNIPPETS if "daskstack.components" in block.text]
ON_PROD = [block for block in SNIPPETS if '("prod"' in block.text and block not in PROGRAMS]
ON_DEV = [block for block in SNIPPETS if block not in PROGRAMS + ON_PROD]
USERS_TEST = """
import daskstack
import their_job
from daskstack.testing import stack_fixture

stack = stack_fixture("stacks/prod.yaml")

def test_the_job_on_the_page(stack):
    import job_on_the_page

def test_workers_import_what_the_tests_can(stack):
    with daskstack.connect("prod") as client:
        assert client.submit(their_job.infer).result() == "gpu"
        assert client.cluster.worker_info["gpu"]["max"] == 2
"""
USERS_JOB = """
import daskstack

@daskstack.on("gpu")
def infer():
    return daskstack.current_group()
"""


@pytest.fixture(scope="module")
def dev(module_workspace):
    module_workspace.up(blocks(README, "yaml")[0].text)
    # Saves each job a run of Pulumi. The walkthrough's job finds the outputs by itself.
    module_workspace.cli("outputs", "dev", "--output", file := module_workspace.root / "outputs.json")
    module_workspace.variables["DASKSTACK_OUTPUTS"] = str(file)
    return module_workspace


@pytest.mark.parametrize("job", ON_DEV, ids=str)
def test_a_job_runs_on_the_readmes_stack(job, dev):
    assert "Traceback" not in dev.run(sys.executable, "-c", job.text).stderr


def test_the_zarr_pipeline_gives_the_right_numbers_on_three_groups(dev, tmp_path):
    kelvin = np.random.default_rng(0).uniform(260, 290, (24, 6))
    data = xr.Dataset({"temperature": (("time", "station"), kelvin)}).chunk(time=6)
    data.to_zarr(tmp_path / "in", consolidated=False)
    command = (
        README.parent / "examples/zarr_pipeline.py",
        "dev",
        "example",
        tmp_path / "in",
        tmp_path / "out",
    )
    report = {row.split()[0]: row.split()[1] for row in dev.run(sys.executable, *command).stdout.splitlines()}
    assert report.keys() == {"group", "cpu", "gpu", "highmem"} and report["gpu"] == "4"
    expected = 1 / (1 + np.exp(0.8 * (kelvin.min(axis=0) - 273.15)))
    np.testing.assert_allclose(
        xr.open_zarr(tmp_path / "out", consolidated=False)["frost_risk"].load(), expected
    )


@pytest.mark.parametrize("job", ON_PROD, ids=str)
def test_a_job_for_prod_runs_in_a_users_tests_on_a_small_copy_of_its_pages_stack(job, workspace, tmp_path):
    workspace.write_stack(blocks(job.page, "yaml")[0].text, "prod")
    files = {"test_theirs.py": USERS_TEST, "their_job.py": USERS_JOB, "job_on_the_page.py": job.text}
    for name, text in files.items():
        (workspace.root / name).write_text(text)
    result = workspace.run(sys.executable, "-m", "pytest", "-qs", "test_theirs.py", TMPDIR=str(tmp_path))
    assert "2 passed" in result.stdout and "Traceback" not in result.stderr
    assert not list(tmp_path.glob("daskstack-*"))


@pytest.mark.parametrize("program", PROGRAMS, ids=str)
def test_a_pulumi_program_previews(program, workspace):
    workspace.write_program(program.text)
    assert ("create", "daskstack:index:WorkerGroup") in [change[:2] for change in workspace.changes()]
