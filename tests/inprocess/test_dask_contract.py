"""The installed Dask has each private part that daskstack uses, and a Dask without one is refused."""

import os
import subprocess
import sys
from pathlib import Path

import dask
import pytest
from distributed import Client, Nanny

import daskstack
from daskstack.agent.dask_internals import contract as agent_contract
from daskstack.runtime.dask_internals import contract
from tests.inprocess.model import CPU, Model
from tests.support.tasks import scale_and_wait

PARTS = agent_contract.PARTS | {"client": (*contract.CLIENT, *contract.ON_BLOCKS, *contract.DATA_FRAMES)}


@pytest.fixture(scope="module")
def model():
    with Model({"cpu": CPU}) as model:
        yield model


@pytest.fixture(scope="module")
def running(model):
    scale_and_wait(client := model.connect(), 1)
    (pod,) = model.pods("cpu")
    nanny = model.do(lambda: [Nanny(model.scheduler.address, security=model.scheduler.security)])[0]
    yield {"scheduler": model.scheduler, "worker": model.worker(pod), "nanny": nanny, "client": client}
    model.do(nanny.close)


@pytest.mark.parametrize(("role", "part"), [(role, part) for role in PARTS for part in PARTS[role]])
def test_dask_has(running, role, part):
    assert contract.missing([part], running[role]) == []
    assert contract.missing([f"{part}_renamed"], running[role]) == [f"{part}_renamed"]


def test_a_dask_that_is_too_old_is_refused_by_its_version(running):
    assert "needs 2025.1 or later" in agent_contract.refusal("scheduler", running["scheduler"], "2024.12.1")
    assert agent_contract.refusal("scheduler", running["scheduler"], "2025.1.0+3.gabc") is None


def test_a_client_on_a_dask_without_a_part_is_refused(model, monkeypatch):
    monkeypatch.delattr(Client, "_reconnect")
    with pytest.raises(daskstack.EnvironmentMismatchError, match="lacks distributed:Client._reconnect"):
        model.connect()


def test_a_scheduler_on_a_dask_without_a_part_exits_and_says_which():
    program = (
        "import distributed; from distributed.cli.dask_scheduler import main\n"
        "del distributed.scheduler.Scheduler.stimulus_queue_slots_maybe_opened\n"
        "main()"
    )
    package = Path(daskstack.__file__).parent
    options = ["--host=127.0.0.1", "--port=0", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    result = subprocess.run(
        [sys.executable, "-c", program, *options, f"--preload={package}/agent/preload.py"],
        env=os.environ | {"DASKSTACK_CODE": str(package.parent), "DASKSTACK_INSTANCE": "contract"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert (
        f"not support Dask {dask.__version__}, which lacks .stimulus_queue_slots_maybe_opened"
        in result.stderr
    )


def test_a_dask_without_a_part_that_is_imported_is_refused_at_the_first_use():
    program = "import distributed, dask; del dask._task_spec.DataNode; from daskstack import connect"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert "ImportError" not in result.stderr
    assert f"not support Dask {dask.__version__}, which lacks dask._task_spec:DataNode" in result.stderr
