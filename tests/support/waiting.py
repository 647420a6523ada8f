"""Waiting on conditions."""

import time

import psutil


def _attempts(seconds):
    """Slower as the wait grows, since each look takes time from the processes that are waited for."""
    began = time.monotonic()
    yield
    while (waited := time.monotonic() - began) < seconds:
        time.sleep(min(0.05 + waited / 20, 0.25))
        yield


def until(condition, what, seconds=90):
    """The first truthy result of `condition`. The limit only keeps a broken test from hanging."""
    for _ in _attempts(seconds):
        if result := condition():
            return result
    raise AssertionError(f"gave up waiting for {what}")


def until_equal(read, expected, seconds=90):
    for _ in _attempts(seconds):
        if (actual := read()) == expected:
            break
    assert actual == expected


def has_ended(process):
    """A zombie counts, since a container may have nothing that reaps orphans."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
