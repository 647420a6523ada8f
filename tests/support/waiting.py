"""Waiting on conditions."""

import time


def until(condition, what, seconds=90):
    """The first truthy result of `condition`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def until_equal(read, expected, seconds=90):
    deadline = time.monotonic() + seconds
    while (actual := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert actual == expected
