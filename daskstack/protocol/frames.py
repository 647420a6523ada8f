"""pandas frames as Arrow tables, with the mends that undo what Arrow changes on the way.

Arrow turns labels into text, lists in cells into arrays, and dicts into structs with each other's keys.
A reader of an earlier release ignores the mends.
"""

import contextlib
import datetime
import decimal
from collections.abc import Callable
from typing import Any

from daskstack.errors import PayloadError

# Arrow gives a column of one of these types back as it was, but for its dtype and its missing values.
_KEPT_TYPES = (str, bytes, bool, datetime.date, datetime.time, decimal.Decimal)
# A frame this long is not copied, unless pandas would warn that it is in too many blocks.
_LONG_ROWS, _MOST_BLOCKS = 100_000, 64

# Describes a list of values, and raises PayloadError unless each would arrive with its own type.
Describe = Callable[[list[Any]], Any]


def to_table(frame: Any, describe: Describe) -> tuple[Any, dict[str, Any]]:
    """The table, and its mends. The axes count as columns, after the frame's own."""
    try:
        import pyarrow
    except ImportError:
        raise PayloadError("Sending a data frame needs pyarrow, which is not installed here.") from None
    try:
        table = pyarrow.Table.from_pandas(_with_text_labels(frame))
        arrived = table.slice(0, 0).to_pandas()
    except (pyarrow.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise PayloadError(f"This data frame does not fit Arrow's types: {error}") from None
    mends: dict[str, Any] = {"names": describe([list(frame.index.names), list(frame.columns.names)])}
    places = [
        *(f"column {label!r}" for label in frame.columns),
        *["index"] * frame.index.nlevels,
        *["row of labels"] * frame.columns.nlevels,
    ]
    columns, first_labels = _columns(frame), len(places) - frame.columns.nlevels
    for number, (sent, got) in enumerate(zip(columns, _columns(arrived), strict=False)):
        try:
            if mend := _mend(sent, got, describe, is_labels=number >= first_labels):
                mends[str(number)] = mend
        except PayloadError as error:
            raise PayloadError(f"The {places[number]} of this data frame would change: {error}") from None
    if frequency := getattr(frame.index, "freqstr", None):
        mends["frequency"] = frequency
    return (_with_nans(table, frame) if _is_long(table) else table), mends


def from_table(table: Any, mends: dict[str, Any], data: memoryview) -> Any:
    """The described values in `mends` have been built. The table lies in `data`, which the frame may keep."""
    import pandas

    frame = _in_place(table, data) if _is_long(table) and not data.readonly else table.to_pandas().copy()
    if not mends:
        return frame
    width, depth = frame.shape[1], frame.index.nlevels
    columns = _columns(frame)
    mended = {int(key): _apply(mend, columns[int(key)]) for key, mend in mends.items() if key.isdecimal()}
    for number in mended.keys() & range(width):
        frame.isetitem(number, pandas.Series(mended[number], frame.index, mended[number].dtype, copy=False))
    for axis, numbers, names in (
        ("index", range(width, width + depth), mends["names"][0]),
        ("columns", range(width + depth, len(columns)), mends["names"][1]),
    ):
        if mended.keys() & numbers:
            levels = [mended.get(number, columns[number]) for number in numbers]
            levels = [pandas.Index(one, one.dtype, tupleize_cols=False) for one in levels]
            setattr(frame, axis, pandas.MultiIndex.from_arrays(levels) if levels[1:] else levels[0])
        getattr(frame, axis).names = names
    if "frequency" in mends and not isinstance(frame.index, pandas.PeriodIndex):
        with contextlib.suppress(ValueError):  # another version of pandas may have another name for it
            frame.index.freq = mends["frequency"]
    return frame


def _is_long(table: Any) -> bool:
    return bool(table.num_rows >= _LONG_ROWS and 0 < table.num_columns <= _MOST_BLOCKS)


def _with_nans(table: Any, frame: Any) -> Any:
    """Arrow makes nulls of them, and a reader would copy the column to turn those back."""
    import pyarrow

    for number, (_, column) in enumerate(frame.items()):
        if table.column(number).null_count and column.dtype.name in ("float32", "float64"):
            table = table.set_column(number, table.field(number), pyarrow.array(column.to_numpy()))
    return table


def _in_place(table: Any, data: memoryview) -> Any:
    """Arrow can leave numbers where they lie, but only as read-only arrays."""
    import numpy
    import pandas

    def writable(column: Any) -> Any:
        if not isinstance(column.dtype, numpy.dtype):
            return column.copy()
        values = column.to_numpy()
        offset = values.ctypes.data - numpy.frombuffer(data, "u1").ctypes.data
        if not (0 <= offset < data.nbytes and values.flags.aligned and values.flags.c_contiguous):
            return column.copy()
        return pandas.Series(
            numpy.frombuffer(data, values.dtype, len(values), offset), column.index, copy=False
        )

    split = table.to_pandas(split_blocks=True)
    # Without the index, which pandas would try to align.
    plain = split.copy(deep=False)
    plain.index = pandas.RangeIndex(len(split))
    columns = {number: writable(column) for number, (_, column) in enumerate(plain.items())}
    frame = pandas.DataFrame(columns, plain.index, copy=False)
    frame.index, frame.columns, frame.attrs = split.index, split.columns, split.attrs
    return frame


def _columns(frame: Any) -> list[Any]:
    levels = [axis.get_level_values(number) for axis in frame.axes for number in range(axis.nlevels)]
    return [*(column for _, column in frame.items()), *levels]


def _with_text_labels(frame: Any) -> Any:
    """Arrow would do the same, with a warning that they are lost."""
    if "mixed" in frame.columns.inferred_type and frame.columns.nlevels == 1:
        frame = frame.set_axis([str(label) for label in frame.columns], axis="columns")
    names = [None if name is None else str(name) for name in frame.index.names]
    return frame if names == list(frame.index.names) else frame.rename_axis(index=names)


def _mend(sent: Any, got: Any, describe: Describe, *, is_labels: bool) -> dict[str, Any] | None:
    """`got` is what arrives of the column, without its rows."""
    if sent.dtype != object:
        if not (sent.equals(got) if is_labels and len(sent) else _is_same_type(sent.dtype, got.dtype)):
            raise PayloadError(f"Arrow makes {got.dtype!r} of {sent.dtype!r}. Convert it with `astype`.")
        return None
    values = sent.to_numpy()
    is_missing = sent.isna()
    types, missing = set(map(type, values[~is_missing])), {type(one): one for one in values[is_missing]}
    is_kept = len(types) == 1 and types <= {*_KEPT_TYPES} and len(missing) <= 1
    if datetime.time in types and is_kept:
        is_kept = not any(one.tzinfo for one in values[~is_missing])
    if is_kept and not is_labels:
        return {"missing": describe(list(missing.values()))}
    return {"cells": describe(list(values))}


def _is_same_type(sent: Any, got: Any) -> bool:
    """By name, since where text is stored is the reader's choice."""
    if sent.name == got.name == "category":
        return list(sent.categories) == list(got.categories)
    return bool(sent.name == got.name)


def _apply(mend: dict[str, Any], arrived: Any) -> Any:
    import numpy

    if "cells" in mend:
        return numpy.fromiter(mend["cells"], object, len(mend["cells"]))
    values = arrived.to_numpy(object, copy=True)
    for missing in mend["missing"]:
        values[numpy.asarray(arrived.isna())] = missing
    return values
