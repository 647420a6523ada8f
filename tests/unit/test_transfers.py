"""Payloads in chunks, and the windows of calls."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskstack.protocol import payload, transfers
from daskstack.runtime.by_name.windows import Windows

GRID = np.arange(600_000.0).reshape(2, 300, 1000)
VALUES = {
    "plain": GRID,
    "transposed": GRID.T,
    "strided": GRID[:, :, ::2],
    "one-row": GRID.reshape(1, -1)[:, ::2],
    "dates": GRID.astype("datetime64[s]").T,
    "many": [b"abc", np.float32(1), np.zeros(0)] * 2000,
    "frame": pd.DataFrame({"y": GRID.ravel(), "s": "text"}),
}


@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
def test_the_chunks_are_the_payload_and_none_is_large(value):
    pieces = payload.pieces(value)
    chunks = list(transfers.chunks(pieces))
    assert b"".join(chunks) == bytes(payload.encode(value))
    assert sum(map(len, chunks)) == transfers.size_of(pieces)
    assert max(map(len, chunks)) <= transfers.CHUNK_BYTES and len(chunks) < 20


def test_arrays_and_numeric_columns_are_sent_from_where_they_lie():
    frame = VALUES["frame"]
    for value, memory in ((GRID.T, GRID), (frame, frame["y"].to_numpy())):
        shared = [one for one in payload.pieces(value) if np.shares_memory(np.asarray(one), memory)]
        assert transfers.size_of(shared) == memory.nbytes


def test_a_long_frame_arrives_unchanged_and_writable_and_its_numbers_are_not_copied():
    numbers = GRID.ravel()
    columns = {"y": numbers, 0: numbers.astype("i4"), "gaps": np.where(numbers % 2, numbers, np.nan)}
    columns |= {
        "at": numbers.astype("datetime64[ns]"),
        "flag": numbers > 9,
        "kind": pd.Categorical(numbers % 2),
    }
    sent = pd.DataFrame(columns).set_axis(numbers[::-1])
    sent["text"] = pd.Series("text", sent.index, object)
    encoded = payload.encode(sent)
    for data, is_shared in ((bytes(encoded), False), (encoded, True)):
        frame = payload.decode(data)
        pd.testing.assert_frame_equal(frame, sent)
        for label in ("y", "gaps"):
            assert np.shares_memory(frame[label].to_numpy(), np.frombuffer(data, "u1")) == is_shared
        for number in range(frame.shape[1]):
            frame.iloc[0, number] = frame.iloc[-1, number]
        assert frame.iloc[0].tolist() == sent.iloc[-1].tolist()


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["add", "add", "take", "remove"]), st.integers(1, 3)), max_size=40))
def test_a_window_sends_in_order_never_too_many_and_all_in_the_end(steps):
    windows, size_of, waiting, sent = Windows(), {}, [], []

    def take(most):
        for call in (taken := windows.take(most)):
            assert call == next(one for one in waiting if size_of[one] == size_of[call])
            waiting.remove(call)
            sent.append(call)
            assert sum(size_of[one] == size_of[call] for one in sent) <= size_of[call]
        assert len(taken) <= most and windows.waiting["f"] == len(waiting)

    for call, (step, n) in enumerate(steps):
        if step == "add":
            windows.add(call, "f", n, n)
            size_of[call] = n
            waiting.append(call)
        elif step == "take":
            take(n)
        elif calls := (sent if n % 2 else waiting):
            windows.remove(calls.pop(0))
    while waiting:
        take(2)
        windows.remove(sent.pop())
