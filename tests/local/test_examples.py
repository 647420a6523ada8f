"""The examples, as written."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import xarray as xr

ROOT = Path(__file__).parents[2]
DEMO = [sys.executable, ROOT / "examples/backtest/demo.py"]


@pytest.fixture(scope="module")
def new_project(module_workspace):
    """As `daskstack init` wrote it."""
    module_workspace.up()
    return module_workspace


def test_the_job_that_init_writes_runs(new_project):
    assert new_project.run(sys.executable, "job.py").stdout == "total 20540, added up on highmem\n"


def test_the_zarr_pipeline_gives_the_right_numbers_on_three_groups(new_project, tmp_path):
    kelvin = np.random.default_rng(0).uniform(260, 290, (24, 6))
    data = xr.Dataset({"temperature": (("time", "station"), kelvin)}).chunk(time=6)
    data.to_zarr(tmp_path / "in", consolidated=False)
    command = (ROOT / "examples/zarr_pipeline.py", "dev", "example", tmp_path / "in", tmp_path / "out")
    report = {
        row.split()[0]: row.split()[1]
        for row in new_project.run(sys.executable, *command).stdout.splitlines()
    }
    assert report.keys() == {"group", "cpu", "gpu", "highmem"} and report["gpu"] == "4"
    expected = 1 / (1 + np.exp(0.8 * (kelvin.min(axis=0) - 273.15)))
    np.testing.assert_allclose(
        xr.open_zarr(tmp_path / "out", consolidated=False)["frost_risk"].load(), expected
    )


def leftovers(folder):
    processes = [
        one for one in psutil.process_iter(["cmdline"]) if str(folder) in " ".join(one.info["cmdline"] or ())
    ]
    return processes + list(folder.glob("daskstack-demo-*"))


def test_the_demo_backtests_on_three_groups_and_cleans_up(tmp_path):
    result = subprocess.run(
        DEMO, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "load  ran on cpu\nfit   ran on gpu\nscore ran on highmem" in result.stdout
    errors = [
        (float(ours), float(naive))
        for ours, naive in re.findall(r"^19\d\d +([\d.]+) +([\d.]+)$", result.stdout, re.M)
    ]
    assert len(errors) == 5 and all(0 < ours < naive for ours, naive in errors)
    assert (tmp_path / "build/backtest.png").read_bytes().startswith(b"\x89PNG")
    assert leftovers(tmp_path) == []


def test_the_demo_cleans_up_after_ctrl_c(tmp_path):
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "start_new_session": True,
    }
    with subprocess.Popen(DEMO, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}, **options) as demo:
        assert any("Controller dev-controller created" in line for line in demo.stdout)
        os.killpg(demo.pid, signal.SIGINT)
        said = demo.stdout.read()
    assert demo.returncode == 130 and "Traceback" not in said, said
    assert leftovers(tmp_path) == []
