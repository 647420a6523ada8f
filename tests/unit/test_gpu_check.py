"""What a GPU worker says when it cannot see its GPU. The driver is a stand-in."""

import os
import subprocess
import sys

import pytest

from daskstack.programs import gpu_preflight

LAUNCH = [sys.executable, "-m", "daskstack.programs.main", "with-gpu-driver"]


class Driver:
    def __init__(self, status, devices):
        self.nvmlInit_v2, self.nvmlShutdown = lambda: status, lambda: 0
        self._devices = devices

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = self._devices


@pytest.mark.parametrize(
    ("driver", "told"),
    [
        (None, "is missing"),
        (Driver(18, 0), "NVML error 18"),
        (Driver(0, 0), "lists no device"),
        (Driver(0, 2), None),
    ],
)
def test_each_fault_has_its_words(monkeypatch, driver, told):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpu_preflight, "_load", lambda _: driver)
    assert told in gpu_preflight.find_fault() if told else gpu_preflight.find_fault() is None


def test_a_worker_says_so_and_still_starts():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*LAUNCH, "printenv", "DASKSTACK_GPU_FAULT"], env=environment, capture_output=True, text=True
    )
    assert "was given a GPU and cannot see one: CUDA_VISIBLE_DEVICES hides" in result.stderr
    assert result.stdout.startswith("CUDA_VISIBLE_DEVICES hides")


def test_a_cuda_worker_ends_with_the_cause(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(gpu_preflight, "_load", lambda _: None)
    with pytest.raises(SystemExit, match="cannot see one: NVIDIA's driver"):
        gpu_preflight.main("dask", "cuda", "worker")


def test_a_scheduler_is_called_one(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": ""})
    monkeypatch.setattr(os, "execvp", lambda *_: None)
    gpu_preflight.main("dask", "scheduler")
    assert capsys.readouterr().err.startswith("This scheduler was given a GPU and cannot see one")
