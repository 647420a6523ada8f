"""Merging logs by time."""

import time

from hypothesis import given
from hypothesis import strategies as st

from daskstack.operations.log_order import Line, dated, in_order

NOON = time.mktime((2026, 3, 1, 12, 0, 0, 0, 0, -1))
CHAINED = [
    "Task failed",
    "Traceback (most recent call last):",
    '  File "a.py", line 1',
    "KeyError: 1",
    "",
    "During handling of the above exception, another exception occurred:",
    "",
    "Traceback (most recent call last):",
    '  File "a.py", line 3',
    "ValueError: no",
]


def texts(lines):
    return [line.text for line in lines]


@given(st.lists(st.lists(st.floats(0, 100), max_size=8).map(sorted), max_size=4))
def test_plain_lines_come_by_time_and_each_log_keeps_its_order(times):
    logs = [[Line(at, str(n), f"{n}.{i}") for i, at in enumerate(log)] for n, log in enumerate(times)]
    merged = list(in_order(logs))
    assert [line.time for line in merged] == sorted(at for log in times for at in log)
    assert [[line for line in merged if line.source == str(n)] for n in range(len(logs))] == logs


def test_nothing_comes_between_the_lines_of_a_traceback():
    failing = [Line(1 + index / 100, "b", text) for index, text in enumerate([*CHAINED, "next"])]
    others = [[Line(1.025, name, name), Line(1.075, name, name)] for name in "ac"]
    assert texts(in_order([others[0], failing, others[1]])) == [*CHAINED, "a", "c", "a", "c", "next"]


def test_indented_lines_that_come_much_later_are_not_moved_back():
    epochs = [Line(0, "a", "training"), Line(60, "a", "  epoch 1")]
    assert texts(in_order([epochs, [Line(30, "b", "other")]])) == ["training", "other", "  epoch 1"]


def test_a_files_lines_without_a_time_are_kept_if_they_may_be_recent():
    file = ["banner", "2026-03-01 12:00:00,500 - one", "printed", "2026-03-01 12:01:00,000 - two", "last"]

    def since(seconds):
        return [(line.time - NOON, line.text[-7:]) for line in dated(file, "a", NOON + 90, NOON + seconds)]

    assert since(0) == [(0.5, "banner"), (0.5, "0 - one"), (0.5, "printed"), (60, "0 - two"), (60, "last")]
    assert since(30) == [(0.5, "printed"), (60, "0 - two"), (60, "last")]
    assert since(70) == [(60, "last")]
    assert since(100) == []


def test_a_line_that_only_looks_like_a_date_has_no_time():
    assert list(dated(["2026-99-01 12:00:00,000 x"], "a", 5)) == [Line(5, "a", "2026-99-01 12:00:00,000 x")]
