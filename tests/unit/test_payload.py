import datetime
import decimal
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
    | st.datetimes().map(lambda moment: moment.replace(fold=0))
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
    pd.testing.assert_frame_equal(received["frame"], frame)
    pd.testing.assert_series_equal(received["series"], frame["y"])
    assert received["at"] == datetime.datetime(2001, 1, 1, tzinfo=datetime.timezone.utc)
    assert type(received["mean"]) is np.float32


def objects(*cells):
    return pd.Series(np.fromiter(cells, object), dtype=object)


def with_types(values):
    """Comparable, and unequal where a type differs."""
    if isinstance(values, dict):
        return dict, with_types(list(values.items()))
    if isinstance(values, list | tuple | np.ndarray):
        return type(values), [with_types(one) for one in values]
    return type(values), repr(values)


def assert_unchanged(sent):
    received = decode(encode(sent))
    # First, since pandas takes a list for an array and None for NaN.
    for part in (lambda one: one.to_numpy(object), lambda one: [[*axis, *axis.names] for axis in one.axes]):
        assert with_types(part(received)) == with_types(part(sent))
    if isinstance(sent, pd.Series):
        pd.testing.assert_series_equal(received, sent)
    else:
        pd.testing.assert_frame_equal(received, sent)


NOON = datetime.time(12)
FRAMES = {
    "mixed labels": pd.DataFrame({0: [1], "y": [2]}),
    "other labels": pd.DataFrame({1.5: [1], None: [2], True: [3], "y": [4]}),
    "numbered labels": pd.DataFrame(np.eye(2)),
    "dated labels": pd.DataFrame(np.eye(2), columns=pd.to_datetime(["2001", "2002"])),
    "labels in levels": pd.DataFrame({("a", 1): [1], ("b", 2): [2]}),
    "mixed labels in levels": pd.DataFrame({("a", 1): [1], ("b", "c"): [2]}),
    "numbered names": pd.DataFrame({"y": [1]}, pd.Index([5], name=0)).rename_axis(columns=7),
    "index named as a column": pd.DataFrame({"y": [1]}, pd.Index([5], name="y")),
    "index of objects": pd.DataFrame({"y": [1, 2]}, pd.Index([1, None], object)),
    "index of tuples": pd.DataFrame({"y": [1]}, pd.Index([(1, 2)], tupleize_cols=False)),
    "index in levels": pd.DataFrame({"y": [1, 2]}, [pd.Index(["a", "a"], object), [1, 2]]),
    "repeated index": pd.DataFrame({"y": objects([1], [2])}).set_axis([3, 3]),
    "periods": pd.DataFrame({"y": [1, 2]}, pd.period_range("2001", periods=2, freq="M")),
    "no rows": pd.DataFrame({"y": objects(), "z": pd.Series(dtype="int8")}),
    "no columns": pd.DataFrame(index=["a", "b"]),
    "nothing": pd.DataFrame(),
    "dicts": pd.DataFrame({"y": objects({"a": 1}, {"b": 2}, None)}),
    "lists": objects([1, 2], [], [1.5, None]),
    "tuples": objects((1, 2), (3,)).rename(("a", 1)),
    "arrays": objects(np.arange(2), np.arange(3.0)),
    "large numbers": objects(2**53 + 1, None),
    "mixed numbers": objects(1, 2.5),
    "text": objects("a", "b"),
    "text and bytes": objects("a", b"b"),
    "text with None": objects("a", None),
    "text with NaN": objects("a", np.nan),
    "text with both": objects("a", None, np.nan, pd.NA, pd.NaT),
    "truths": objects(True, False),
    "dates and moments": objects(datetime.date(2001, 1, 1), datetime.datetime(2001, 1, 1, 12)),
    "decimals": objects(decimal.Decimal("1.5"), None),
    "times": objects(NOON, None),
    "own types": pd.DataFrame(
        {
            "a": pd.array([1, None], "Int8"),
            "b": pd.array(["a", None], "string"),
            "c": pd.Categorical([3, 1], [3, 2, 1], ordered=True),
            "d": pd.interval_range(0, 2),
            "e": pd.to_timedelta([1, 2], "s"),
        }
    ),
}


@pytest.mark.filterwarnings("ignore:The DataFrame has column names of mixed type")
@pytest.mark.parametrize("name", FRAMES)
def test_a_frame_arrives_unchanged(name):
    assert_unchanged(FRAMES[name])


cells = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=3)


@given(st.dictionaries(keys, st.tuples(cells, cells), min_size=1, max_size=3))
def test_any_frame_arrives_unchanged_or_is_refused(columns):
    try:
        assert_unchanged(pd.DataFrame({label: objects(*pair) for label, pair in columns.items()}))
    except PayloadError as error:
        assert "does not fit Arrow's types" in str(error)


@pytest.mark.parametrize("cell", [{1}, pd.Timestamp("2001"), NOON.replace(tzinfo=datetime.timezone.utc)])
def test_a_cell_that_would_change_is_refused_by_its_column(cell):
    with pytest.raises(PayloadError, match=f"column 'y' .* holds a {type(cell).__name__}"):
        encode(pd.DataFrame({"y": objects(cell)}))


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        pickle.dumps,
        np.array([object()]),
        {(1, 2): 3},
        pd.Series([object()]),
        pd.Series(pd.cut([1, 2], 2)),
    ],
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
