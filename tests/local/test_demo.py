"""What `make demo` runs."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
DEMO = [sys.executable, ROOT / "examples/backtest/demo.py"]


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
