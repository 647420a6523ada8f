"""The arguments and results of calls by name, in a form that any Python can read: never a pickle.

A payload is the length of a JSON document, that document, and the attachments that it refers to.
Each attachment starts at a multiple of 64 bytes, so that an array can be used where it lies.
"""

import ast
import datetime
import json
import sys
from typing import Any

from distributed.protocol.utils import host_array_from_buffers

from daskstack.errors import PayloadError
from daskstack.protocol import frames

_TAG = "$daskstack"
_LENGTH_BYTES = 8
_ALIGNMENT = 64
_LARGE_BYTES = 2**20
_CELL_TYPES = (type(None), bool, int, float, str, bytes, datetime.date, datetime.datetime)
_ALLOWED = "JSON values, bytes, dates, NumPy arrays, and pandas or Arrow tables"


def encode(value: object) -> memoryview:
    # Dask's buffers use huge pages, which are quicker to fill, and they arrive writable.
    return host_array_from_buffers(map(flat, pieces(value)))


def pieces(value: object) -> list[Any]:
    """The payload in pieces that share the value's memory where they can. Each has `nbytes`."""
    attachments: list[Any] = []
    try:
        description = _describe(value, attachments)
        lengths = [sum(piece.nbytes for piece in one) for one in attachments]
        document = json.dumps([description, lengths]).encode()
    except RecursionError:
        raise PayloadError("The value contains itself, or is nested too deeply.") from None
    found = [memoryview(len(document).to_bytes(_LENGTH_BYTES, "big") + document)]
    for before, attachment in zip([found[0].nbytes, *lengths], attachments, strict=False):
        found += [memoryview(bytes(-before % _ALIGNMENT)), *attachment]
    return [piece for piece in found if piece.nbytes]


def flat(piece: Any) -> memoryview:
    """A piece's bytes. Only an array that is not in C's order is copied."""
    if isinstance(piece, memoryview):
        return piece
    return memoryview(sys.modules["numpy"].ascontiguousarray(piece).reshape(-1).view("u1"))


def decode(payload: bytes | memoryview) -> Any:
    view = memoryview(payload)
    position = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES], "big")
    description, lengths = json.loads(bytes(view[_LENGTH_BYTES:position]))
    attachments = []
    for length in lengths:
        position += -position % _ALIGNMENT
        attachments.append(view[position : position + length])
        position += length
    try:
        return _build(description, attachments)
    except ImportError as error:
        raise PayloadError(f"Reading this value needs {error.name}, which is not installed here.") from None


def _describe(value: Any, attachments: list[Any]) -> Any:
    def attach(kind: str, data: list[Any], **details: Any) -> dict[str, Any]:
        attachments.append(data)
        return {_TAG: kind, "attachment": len(attachments) - 1, **details}

    def describe_cell(cell: Any) -> Any:
        return _describe_cell(cell, attachments)

    # A value of a library's type means that the library is loaded, so none is imported here.
    numpy, pandas, arrow = (sys.modules.get(name) for name in ("numpy", "pandas", "pyarrow"))
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        if value.dtype.hasobject or isinstance(value, numpy.ma.MaskedArray):
            raise PayloadError(
                "An array of Python objects, or with a mask, cannot be sent. Use a data frame."
            )
        data = [numpy.asarray(value)]
        dtype = repr(numpy.lib.format.dtype_to_descr(value.dtype))
        return attach("array", data, dtype=dtype, shape=value.shape, scalar=isinstance(value, numpy.generic))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_describe(item, attachments) for item in value]
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value) and _TAG not in value:
            return {key: _describe(item, attachments) for key, item in value.items()}
        if all(key is None or isinstance(key, int | float | str) for key in value):
            return {_TAG: "map", "items": _describe(list(value.items()), attachments)}
        raise PayloadError("A dictionary's keys must be text or numbers.")
    if isinstance(value, bytes | bytearray | memoryview):
        return attach("bytes", [memoryview(bytes(value))])
    if isinstance(value, datetime.date):
        return {_TAG: "datetime" if isinstance(value, datetime.datetime) else "date", "text": _iso(value)}
    if pandas and isinstance(value, pandas.Series):
        table, mends = frames.to_table(value.to_frame("values"), describe_cell)
        name = _describe(value.name, attachments)
        name = describe_cell(value.name) if isinstance(name, list) else name
        return attach("series", _to_arrow(table), mends=mends, name=name)
    if pandas and isinstance(value, pandas.DataFrame):
        table, mends = frames.to_table(value, describe_cell)
        return attach("frame", _to_arrow(table), mends=mends)
    if arrow and isinstance(value, arrow.Table):
        return attach("table", _to_arrow(value))
    raise PayloadError(f"A {type(value).__qualname__} cannot be sent by name. Use {_ALLOWED}.")


def _describe_cell(value: Any, attachments: list[Any]) -> Any:
    """Stricter than `_describe`: the value arrives with its own type, or is refused."""
    kind, pandas, numpy = type(value), sys.modules["pandas"], sys.modules["numpy"]
    if kind in (list, tuple):
        items = [_describe_cell(item, attachments) for item in value]
        return items if kind is list else {_TAG: "tuple", "items": items}
    if kind is dict:
        return {_TAG: "map", "items": _describe_cell([list(pair) for pair in value.items()], attachments)}
    if value is pandas.NA or value is pandas.NaT:
        return {_TAG: "missing", "name": "NA" if value is pandas.NA else "NaT"}
    if kind in _CELL_TYPES or kind is numpy.ndarray or isinstance(value, numpy.generic):
        return _describe(value, attachments)
    raise PayloadError(
        f"it holds a {kind.__qualname__}. Give it a dtype other than `object`, or JSON values."
    )


def _iso(moment: datetime.date) -> str:
    if isinstance(moment, datetime.datetime):
        return moment.isoformat(timespec="microseconds")
    return moment.isoformat()


class _Sink:
    """A file that keeps the buffers that it is given. Arrow's own would copy them."""

    closed = False

    def __init__(self) -> None:
        self.pieces: list[memoryview] = []

    def write(self, data: Any) -> None:
        if len(data):
            self.pieces.append(memoryview(data).cast("B"))


def _to_arrow(table: Any) -> list[memoryview]:
    import pyarrow

    with pyarrow.ipc.new_stream(sink := _Sink(), table.schema) as writer:
        writer.write_table(table)
    return sink.pieces


def _build(description: Any, attachments: list[memoryview]) -> Any:
    if isinstance(description, list):
        return [_build(item, attachments) for item in description]
    if not isinstance(description, dict):
        return description
    kind = description.get(_TAG)
    if kind is None:
        return {key: _build(item, attachments) for key, item in description.items()}
    if kind == "map":
        return dict(_build(description["items"], attachments))
    if kind == "tuple":
        return tuple(_build(description["items"], attachments))
    if kind == "missing":
        import pandas

        return pandas.NA if description["name"] == "NA" else pandas.NaT
    if kind in ("date", "datetime"):
        return getattr(datetime, kind).fromisoformat(description["text"])
    data = attachments[description["attachment"]]
    if kind == "bytes":
        return bytes(data)
    if kind == "array":
        import numpy

        dtype = numpy.lib.format.descr_to_dtype(ast.literal_eval(description["dtype"]))
        array = numpy.frombuffer(data, dtype).reshape(description["shape"])
        # A small array would keep the whole payload alive.
        if not (array.flags.aligned and array.flags.writeable and array.nbytes >= _LARGE_BYTES):
            array = array.copy()
        return array[()] if description["scalar"] else array
    import pyarrow

    table = pyarrow.ipc.open_stream(data).read_all()
    if kind == "table":
        return table
    frame = frames.from_table(table, _build(description.get("mends", {}), attachments), data)
    return frame["values"].rename(_build(description["name"], attachments)) if kind == "series" else frame
