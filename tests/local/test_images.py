"""Models on other Pythons and other Dasks: the check, calls by name, and `run`."""

import concurrent.futures
import datetime
import json
import os
import signal
import subprocess
import sys
import urllib.request

import numpy as np
import pandas as pd
import pytest
from distributed.versions import VersionMismatchWarning

import daskstack
from daskstack.protocol.package_versions import installed_versions
from tests.support import tasks
from tests.support.dask_config import NO_SAMPLING
from tests.support.waiting import until, until_equal

THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
OTHER_PYTHON = "3.12" if THIS_PYTHON == "3.10" else "3.10"
OLDEST_DASK = "2025.1.0"
JOBS = """
import os, sys, time
from pathlib import Path

def describe(frame, weights, *, scale):
    import distributed
    frame["scaled"] = frame["value"] * weights * scale
    where = [sys.version_info[:2], distributed.__version__, os.environ["DASKSTACK_GROUP"]]
    return {"frame": frame, "where": where}

def echo(value):
    return value

def fail():
    raise ZeroDivisionError("no series left")

def features(rows):
    import pandas
    return pandas.DataFrame({"value": range(rows), "name": "text"})

def unsendable():
    return {1, 2}

def hang(path):
    Path(path).touch()
    while Path(path).exists():
        time.sleep(0.05)
"""
SCRIPT = """
import sys, daskstack, distributed
with daskstack.connect() as ours, distributed.Client() as plain:
    group = ours.submit(daskstack.on("gpu")(daskstack.current_group)).result()
    print(sys.version_info[:2], sys.argv[1:], group, plain.submit(abs, -2).result())
sys.exit(7)
"""


@pytest.fixture(scope="module")
def stack(module_workspace):
    (module_workspace.root / "jobs.py").write_text(JOBS)
    # One group finds another numpy first, as it would in an image of its own.
    (module_workspace.root / "other" / "numpy-1.0.0.dist-info").mkdir(parents=True)
    other_numpy = {"env": {"PYTHONPATH": str(module_workspace.root / "other")}}
    # The image has a daskstack of its own, which must never be the one that is loaded.
    (module_workspace.root / "stale" / "daskstack").mkdir(parents=True)
    (module_workspace.root / "stale/daskstack/__init__.py").write_text("raise ImportError('another version')")
    stale = {"PYTHONPATH": str(module_workspace.root / "stale")}
    packages = [f"dask=={OLDEST_DASK}", "numpy", "pandas", "pyarrow"]
    models = {
        "old": {"local": {"python": OTHER_PYTHON, "packages": packages}, "env": stale},
        "same": {"groups": {"cpu": {}, "gpu": other_numpy}},
        "ancient": {"local": {"packages": ["dask==2024.12.1"]}},
    }
    groups = {"cpu": {"max": 2}, "gpu": {"gpus": 1, "max": 1}}
    module_workspace.up({"dask_config": NO_SAMPLING, "groups": groups, "models": models})
    return module_workspace


@pytest.fixture
def old(stack):
    with daskstack.model("dev", "old", outputs=stack.outputs) as model:
        yield model


def test_another_python_is_refused_before_anything_is_sent(stack):
    with pytest.raises(daskstack.EnvironmentMismatchError) as caught:
        stack.connect("old")
    rows = [line.split() for line in str(caught.value).splitlines()]
    python, dask = (next(row for row in rows if row[:1] == [name]) for name in ("python", "dask"))
    assert (
        python[2].startswith(OTHER_PYTHON) and dask[2] == OLDEST_DASK and python[-1] == dask[-1] == "breaks"
    )
    for way_out in (
        f"uv venv --python {OTHER_PYTHON} && uv pip install dask=={OLDEST_DASK}",
        "daskstack run dev old",
        "daskstack.model('dev', 'old')",
    ):
        assert way_out in str(caught.value)
    assert tasks.status(stack)["old"]["clients"] == 0


@pytest.fixture
def told(recwarn):
    """The warnings meant for a user. Collecting other tests' garbage raises kinds that Python hides."""
    return lambda: [one for one in recwarn if issubclass(one.category, (UserWarning, VersionMismatchWarning))]


def test_the_check_can_be_lowered_to_one_warning_or_turned_off(stack, monkeypatch, told):
    # Only in name, since a real other Python could crash the worker.
    monkeypatch.setitem(installed_versions(), "python", "3.9.0")
    for check, warnings in (("off", 0), ("warn", 1), ("warn", 1)):
        with stack.connect("same", check=check) as client:
            assert client.submit(tasks.group).result() == "cpu" and len(told()) == warnings
    (warning,) = told()
    assert warning.category is daskstack.EnvironmentMismatchWarning and "3.9.0" in str(warning.message)
    with pytest.raises(daskstack.EnvironmentMismatchError):
        stack.connect("same")


def test_another_patch_level_passes_in_silence(stack, monkeypatch, told):
    monkeypatch.setitem(installed_versions(), "python", f"{THIS_PYTHON}.99")
    with stack.connect("same") as client:
        assert client.submit(tasks.group).result() == "cpu" and not told()


def test_another_numpy_in_one_group_is_reported_once(stack, told):
    with stack.connect("same") as client:
        assert client.submit(tasks.group).result() == "cpu" and not told()
        client.submit(tasks.group, resources={"GPU": 1}).result()
        until(told, "the report")
    stack.connect("same").close()
    (warning,) = told()
    assert warning.category is daskstack.EnvironmentMismatchWarning
    assert str(warning.message).split()[-6:] == ["numpy", np.__version__, "1.0.0", "the", "group", "gpu"]


def test_a_call_by_name_crosses_pythons_and_dasks(old):
    frame = pd.DataFrame(
        {"value": [1.0, 2.0]}, index=pd.to_datetime(["2001-01-01", "2001-02-01"]).as_unit("ns")
    )
    result = old.submit("jobs:describe", frame, np.array([3, 4]), scale=10, group="gpu").result()
    pd.testing.assert_frame_equal(result["frame"], frame.assign(scaled=[30.0, 80.0]), check_column_type=False)
    assert result["where"] == [list(map(int, OTHER_PYTHON.split("."))), OLDEST_DASK, "gpu"]
    values = [None, b"\0\xff", {"a": [1.5]}, datetime.date(2001, 2, 3)]
    assert [future.result() for future in old.map("jobs:echo", values)] == values
    large = np.arange(1_000_000)
    np.testing.assert_array_equal(old.submit("jobs:echo", large).result(), large)


def test_refs_go_both_ways_between_pythons_and_outlive_a_killed_worker(stack, old):
    rows = 200_000
    with daskstack.model("dev", "same", outputs=stack.outputs) as same:
        frame, weights = old.defer("jobs:features", rows), old.submit("numpy:ones", rows)
        described = same.defer("jobs:describe", frame, weights, scale=2)
        result = old.submit("jobs:echo", [described]).result()[0]
        assert result["frame"]["scaled"].sum() == rows * (rows - 1)
        assert result["where"][0] == list(sys.version_info[:2])
        pid = old.defer("os:getpid")
        os.kill(killed := pid.result(), signal.SIGKILL)
        until(lambda: same.submit("jobs:echo", pid).result() != killed, "the Ref to be computed again")
        assert same.submit("builtins:len", frame).result() == rows
        assert old.submit("builtins:sum", old.defer("jobs:unsendable")).result() == 3


def test_remote_errors_bring_their_cause_as_text(old):
    with pytest.raises(
        daskstack.RemoteError, match=r'(?s)^ZeroDivisionError: no series left.*jobs.py", line \d+, in fail'
    ):
        old.submit("jobs:fail").result()
    with pytest.raises(daskstack.RemoteError, match="No module named 'jbos'"):
        old.submit("jbos:fail").result()
    with pytest.raises(daskstack.RemoteError, match="A set cannot be sent by name"):
        old.submit("jobs:unsendable").result()
    for argument in (1, np.zeros(1_000_000)):
        with pytest.raises(daskstack.RoutingError, match="Did you mean 'gpu'"):
            old.submit("jobs:echo", argument, group="gpuu").result()
    with pytest.raises(daskstack.PayloadError, match="A object cannot be sent"):
        old.submit("jobs:echo", object())


def test_a_cancelled_call_never_runs(stack, old, tmp_path):
    first, second = (
        old.submit("jobs:hang", str(tmp_path / name), group="gpu") for name in ("first", "second")
    )
    until((tmp_path / "first").exists, "the first call to start")
    until_equal(lambda: tasks.status(stack)["old"]["groups"]["gpu"]["waiting_tasks"], 1)
    assert second.cancel()
    until_equal(lambda: tasks.status(stack)["old"]["groups"]["gpu"]["waiting_tasks"], 0)
    (tmp_path / "first").unlink()
    assert not concurrent.futures.wait([first, second]).not_done
    assert old.submit("jobs:echo", 1, group="gpu").result() == 1 and not (tmp_path / "second").exists()


def test_run_uses_the_models_python_and_returns_the_scripts_status(stack):
    (stack.root / "script.py").write_text(SCRIPT)
    result = stack.cli("run", "dev", "old", "script.py", "--flag", "$(HOME) x", check=False)
    assert result.returncode == 7, result.stdout + result.stderr
    assert f"({OTHER_PYTHON.replace('.', ', ')}) ['--flag', '$(HOME) x'] gpu 2" in result.stdout


def test_ctrl_c_ends_a_job_and_destroy_would_find_a_detached_one(stack):
    def jobs():
        return [process for process in stack.processes() if "job" in process.cmdline()]

    (stack.root / "wait.py").write_text("import time\nprint('started')\ntime.sleep(600)")
    command = [sys.executable, "-m", "daskstack.cli", "run", "dev", "same", "wait.py"]
    with subprocess.Popen(command, cwd=stack.root, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "started\n" and jobs()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert not jobs()
    stack.cli("run", "--detach", "dev", "same", "wait.py")
    until(lambda: "| started" in stack.cli("logs", "dev", "same").stdout, "its output to show in the logs")
    assert len(list((stack.root / ".daskstack/local/dev/run").glob("job-*"))) == len(jobs()) == 1


def test_check_covers_the_fleet_and_names_a_dask_that_is_too_old(stack):
    result = stack.cli("check", "dev", "--json", check=False)
    models = json.loads(result.stdout)["models"]
    assert result.returncode == 1
    assert "This image has Dask 2024.12.1, and daskstack needs 2025.1" in models["ancient"]["error"]
    assert (models["old"]["dask"], models["old"]["differences"][0]["breaks"]) == (OLDEST_DASK, True)
    assert not any(difference["breaks"] for difference in models["same"]["differences"])
    assert "needs 2025.1" in stack.cli("logs", "dev", "ancient").stdout


def test_dashboard_says_what_to_install(stack):
    result = stack.cli("dashboard", "dev", "old", "--no-browser", check=False)
    assert result.returncode == 1 and "needs bokeh. Add 'bokeh>=3.1' to" in result.stderr


def test_metrics_count_each_groups_workers(stack):
    with stack.connect("same") as client:
        client.cluster.scale(1, group="gpu")
        client.cluster.wait_for_workers(1, group="gpu")
        port = json.loads(stack.cli("status", "dev", "--json").stdout)["metrics_port"]
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            lines = response.read().decode().splitlines()
    figures = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    assert figures['daskstack_running_workers{model="same",group="gpu"}'] == "1"
    assert float(figures['daskstack_worker_seconds_total{model="same",group="gpu"}']) > 0


def test_up_check_wakes_only_the_changed_model(stack):
    file = stack.root / "stacks/dev.yaml"
    stack.write_stack(file.read_text().replace("  same:\n", "  same:\n    env: {NEW: value}\n"))
    said = stack.up(None, "--check").stdout
    assert "same: starts, with Python" in said and "old: starts" not in said
