"""The jobs of the soak. Each connects anew, and checks its own result."""

import json
import signal
import sys
from collections.abc import Callable
from typing import Any

import dask

import daskstack
from daskstack.errors import RemoteError, RoutingError
from tests.support import tasks
from tests.support.waiting import until

MODEL, SLEEPER = "steady", "sleeper"
_VANISH = f"""
import os, signal, time, daskstack
client = daskstack.connect("dev", "{MODEL}", timeout=120)
client.cluster.scale(1)
call = daskstack.model("dev", "{MODEL}").submit("time:sleep", 0.2)
with daskstack.report():
    data = client.scatter(os.urandom(100_000))
    futures = client.map(time.sleep, [0.01] * 20, pure=False)
    futures[0].result()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def mapping(stack: Any) -> None:
    with stack.connect(MODEL) as client:
        assert client.submit(sum, client.map(abs, range(20), pure=False)).result() == 190


def scattering(stack: Any) -> None:
    with stack.connect(MODEL) as client:
        assert client.submit(len, client.scatter(bytes(100_000), hash=False)).result() == 100_000


def reporting(stack: Any) -> None:
    with stack.connect(MODEL) as client, daskstack.report() as report:
        client.gather(client.map(abs, range(5), pure=False))
    assert "cpu" in str(report)


def failing(stack: Any) -> None:
    with stack.connect(MODEL) as client:
        assert isinstance(client.submit(divmod, 1, 0, pure=False).exception(), ZeroDivisionError)
        assert isinstance(client.submit(abs, 1, resources={"GPU": 9}, pure=False).exception(), RoutingError)


def calling_by_name(stack: Any) -> None:
    with daskstack.model("dev", MODEL, outputs=stack.outputs) as model:
        assert [future.result() for future in model.map("math:sqrt", [4, 9])] == [2, 3]
        assert isinstance(model.submit("math:sqrt", -1).exception(), RemoteError)


def polling(stack: Any) -> None:
    assert set(tasks.status(stack)) == {MODEL, SLEEPER}


def routing(stack: Any) -> None:
    """Starts the GPU group, with enough loaders for backpressure."""
    with stack.connect(MODEL) as client:
        loads = [dask.delayed(bytes)(1000) for _ in range(12)]
        routed = [dask.delayed(daskstack.on("gpu")(tasks.group))(load) for load in loads]
        assert set(client.gather(client.compute(routed))) == {"gpu"}


def scaling(stack: Any) -> None:
    """Its second worker holds a result when it is drained."""
    with stack.connect(MODEL) as client:
        client.cluster.scale(2)
        client.cluster.wait_for_workers(2, timeout=120)
        held = client.scatter(list(range(8)), hash=False)
        client.cluster.scale(1)
        until(lambda: len(client.nthreads()) == 1, "the second worker to go")
        assert client.gather(held) == list(range(8))


def waking(stack: Any) -> None:
    with stack.connect(SLEEPER) as client:
        assert client.submit(abs, -1).result() == 1


def vanishing(stack: Any) -> None:
    """Is killed while it has tasks, data, a call, a report and an ask for workers."""
    outputs = stack.root / "outputs.json"
    outputs.write_text(json.dumps(stack.outputs))
    ended = stack.run(sys.executable, "-c", _VANISH, check=False, DASKSTACK_OUTPUTS=str(outputs))
    assert ended.returncode == -signal.SIGKILL, ended.stderr


_LIGHT = (mapping, scattering, reporting, failing, calling_by_name, polling)
# These start a process, which costs as much as some twenty of the others.
_HEAVY = (routing, scaling, waking, vanishing)
ROUND: list[Callable[[Any], None]] = [job for heavy in _HEAVY for job in (heavy, *_LIGHT, *_LIGHT)]
