import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from daskstack import PayloadError
from daskstack.protocol.package_versions import differences
from daskstack.protocol.payload import decode, encode

leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
    | st.dates()
    | st.datetimes()
)
keys = st.text() | st.integers() | st.just("$daskstack")


@given(st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=12))
def test_plain_values_come_back_equal(value):
    assert decode(encode(value)) == value


@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.array_dtypes() | arrays.unicode_string_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_arrays_come_back_equal_and_writable(array):
    for sent in (array, array.T):
        received = decode(encode(sent))
        assert (received.dtype, received.shape, received.tobytes()) == (
            sent.dtype,
            sent.shape,
            sent.tobytes(),
        )
        assert received.flags.writeable


def test_large_arrays_are_used_where_they_lie_unless_that_is_read_only():
    sent = {"odd": b"abc", "first": np.arange(300_000.0), "second": np.arange(200_001)}
    payload = encode(sent)
    for source, is_shared in ((payload, True), (bytes(payload), False)):
        received = decode(source)
        for name in ("first", "second"):
            np.testing.assert_array_equal(received[name], sent[name])
            assert received[name].flags.writeable and received[name].flags.aligned
            assert np.shares_memory(received[name], np.frombuffer(source, "u1")) == is_shared


def test_frames_and_series_keep_their_index_and_types():
    days = pd.date_range("2001-01-01", periods=3, tz="UTC", name="day")
    frame = pd.DataFrame({"y": [1.5, None, 3], "kind": pd.Categorical(list("aba"))}, days)
    received = decode(encode({"frame": frame, "series": frame["y"], "at": days[0], "mean": np.float32(2)}))
    pd.testing.assert_frame_equal(received["frame"], frame, check_freq=False)
    pd.testing.assert_series_equal(received["series"], frame["y"], check_freq=False)
    assert received["at"] == datetime.datetime(2001, 1, 1, tzinfo=datetime.timezone.utc)
    assert type(received["mean"]) is np.float32


@pytest.mark.parametrize(
    "value", [{1, 2}, pickle.dumps, np.array([object()]), {(1, 2): 3}, pd.Series([object()])]
)
def test_what_would_need_a_pickle_is_refused(value):
    with pytest.raises(PayloadError):
        encode([value])


@pytest.mark.parametrize(
    ("package", "ours", "theirs", "verdict"),
    [
        ("python", "3.11.7", "3.12.1", [True]),
        ("python", "3.11.7", "3.11.17", []),
        ("distributed", "2026.8.0", "2025.1.0", [True]),
        ("distributed", "2025.1.0", "2025.1.0", []),
        ("distributed", "2026.8.0", "2026.1.1", [False]),
        ("numpy", "2.4.6", "1.26.4", [False]),
        ("pip", "23", "25", []),
    ],
)
def test_which_differences_break(package, ours, theirs, verdict):
    found = differences({package: ours, "only-here": "1"}, {"there": {package: theirs, "only-there": "1"}})
    assert [difference.breaks for difference in found] == verdict
