"""Starts a worker, a scheduler or a job with the node's driver in reach, and says so if it sees no GPU."""

import ctypes
import os
import sys

from daskstack.protocol.constants import GPU_FAULT_VARIABLE

_DRIVER = "/usr/local/nvidia"
_NVML = "libnvidia-ml.so.1"


def main(*command: str) -> None:
    # A pod's `env` could only replace the image's value.
    for variable, folder in (("LD_LIBRARY_PATH", "lib64"), ("PATH", "bin")):
        entries = [entry for entry in os.environ.get(variable, "").split(":") if entry]
        os.environ[variable] = ":".join(dict.fromkeys([*entries, f"{_DRIVER}/{folder}"]))
    if fault := find_fault():
        role = "scheduler" if command[:2] == ("dask", "scheduler") else "worker"
        role = "job" if command[2:3] == ("job",) else role
        message = f"This {role} was given a GPU and cannot see one: {fault}"
        # dask-cuda starts a process for each GPU that it finds, and would end with a traceback.
        if command[:2] == ("dask", "cuda") and "CUDA_VISIBLE_DEVICES" not in os.environ:
            sys.exit(message)
        print(message, file=sys.stderr, flush=True)
        os.environ[GPU_FAULT_VARIABLE] = fault
    try:
        os.execvp(command[0], command)
    except FileNotFoundError:
        sys.exit(f"{command[0]} is not on this image's PATH. Install it in the image.")


def find_fault() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides them all. Remove it from the image or the group's env."
    nvml = _load(_NVML) or _load(f"{_DRIVER}/lib64/{_NVML}")
    if nvml is None:
        return f"NVIDIA's driver ({_NVML}) is missing. Check that the node has its GPU driver installed."
    if status := nvml.nvmlInit_v2():
        return f"NVIDIA's driver did not start (NVML error {status}). Check the node's GPU driver."
    count = ctypes.c_uint()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    nvml.nvmlShutdown()
    return None if count.value else "NVIDIA's driver lists no device. Check the node's device plugin."


def _load(library: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(library)
    except OSError:
        return None
