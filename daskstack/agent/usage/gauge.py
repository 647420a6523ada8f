"""The memory and CPU that this process and its children use."""

import contextlib
import math
import os
import resource
import sys
import time

import psutil

# Finding the children takes a look at every process, and a shorter span shows only the bursts of CPU.
_SAMPLE_SECONDS = 1
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


class Gauge:
    """The kernel keeps each process's highest memory, so a spike between two readings is not missed."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._marks = _high_marks()
        self.highest_memory = self._marks[0]
        self._children_memory = 0
        self._sampled_at, self._cpu_seconds = -math.inf, 0.0

    def begin(self) -> None:
        """Work starts after a rest, which must not thin out its use of CPU."""
        if time.monotonic() - self._sampled_at >= _SAMPLE_SECONDS:
            self._sample()

    def read(self) -> tuple[int, float]:
        """The peak of memory since the last reading, and the cores in use. Those are 0 if it is too soon."""
        cores = self._sample() if time.monotonic() - self._sampled_at >= _SAMPLE_SECONDS else 0
        (own_before, child_before), (own, child) = self._marks, _high_marks()
        self._marks = own, child
        resident = self._process.memory_info().rss
        memory = (own if own > own_before else resident) + self._children_memory
        if child > child_before:
            # A child's mark starts at its parent's, so only one above that is surely its own memory.
            memory = max(memory, child + resident * (child > own))
        self.highest_memory = max(self.highest_memory, memory)
        return memory, cores

    def _sample(self) -> float:
        cpu_seconds, self._children_memory = sum(os.times()[:4]), 0
        for child in self._process.children(recursive=True) if _may_have_children() else ():
            with contextlib.suppress(psutil.Error):
                self._children_memory += child.memory_info().rss
                cpu_seconds += sum(child.cpu_times()[:4])
        now = time.monotonic()
        cores = (cpu_seconds - self._cpu_seconds) / (now - self._sampled_at)
        self._sampled_at, self._cpu_seconds = now, cpu_seconds
        return max(round(cores, 2), 0)


def _high_marks() -> tuple[int, int]:
    """Of this process, and of the largest child that has ended."""
    own, child = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return own.ru_maxrss * _MAXRSS_BYTES, child.ru_maxrss * _MAXRSS_BYTES


def _may_have_children() -> bool:
    try:
        if hasattr(os, "waitid"):  # macOS has it since Python 3.13
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
