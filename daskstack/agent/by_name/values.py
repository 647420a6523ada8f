"""The forms in which a worker stores the result of a call, and how Dask weighs, spills and moves them."""

from dataclasses import dataclass
from typing import Any

from dask.sizeof import sizeof
from distributed.protocol import dask_deserialize, dask_serialize, deserialize, serialize

from daskstack.errors import RefError
from daskstack.protocol import payload, transfers

_Frames = tuple[dict[str, Any], list[Any]]


@dataclass(eq=False, repr=False)
class Packed:
    """The result of `submit`, ready to be sent."""

    pieces: list[Any]


@dataclass(eq=False, repr=False)
class Kept:
    """The result of `defer`. If it were bare and had no pickle, a task on another worker would hang."""

    value: Any
    # Set in a copy that arrived without the value.
    obstacle: str = ""


def keep(value: Any) -> Any:
    # dask-cuda spills by type, so it must see what lies on a GPU.
    is_on_gpu = type(value).__module__.partition(".")[0] in ("cupy", "cudf")
    return value if is_on_gpu else Kept(value)


def value_of(stored: Any) -> Any:
    if not isinstance(stored, Kept):
        return stored
    if stored.obstacle:
        raise RefError(
            f"A Ref's value cannot leave the worker that made it: {stored.obstacle}. Make it picklable, "
            "or make and use it in a group with `max: 1`, or load it with `daskstack.per_worker`."
        )
    return stored.value


def pieces_of(stored: Any) -> list[Any]:
    return stored.pieces if isinstance(stored, Packed) else payload.pieces(value_of(stored))


def _dump_kept(kept: Kept, context: Any = None) -> _Frames:
    if kept.obstacle:
        return {"obstacle": kept.obstacle}, []
    try:
        header, frames = serialize(kept.value, on_error="raise", context=context)
    except Exception as error:
        if context is None:  # for a spill, and then Dask keeps the value in memory
            raise
        return {"obstacle": f"a {type(kept.value).__qualname__} has no pickle ({_reason(error)})"}, []
    return {"value": header}, list(frames)


def _load_kept(header: dict[str, Any], frames: list[Any]) -> Kept:
    if "obstacle" in header:
        return Kept(None, header["obstacle"])
    try:
        return Kept(deserialize(header["value"], frames))
    except Exception as error:
        return Kept(None, f"another worker cannot unpickle it ({_reason(error)})")


def _reason(error: Exception) -> str:
    cause = error.__cause__ or error
    return f"{type(cause).__name__}: {cause!s:.300}"


def _dump_packed(packed: Packed) -> _Frames:
    return {}, [payload.flat(piece) for piece in packed.pieces]


def _load_packed(header: dict[str, Any], frames: list[Any]) -> Packed:
    return Packed([memoryview(frame).cast("B") for frame in frames])


sizeof.register(Kept, lambda kept: sizeof(kept.value))
sizeof.register(Packed, lambda packed: transfers.size_of(packed.pieces))
dask_serialize.register(Kept, _dump_kept)
dask_deserialize.register(Kept, _load_kept)
dask_serialize.register(Packed, _dump_packed)
dask_deserialize.register(Packed, _load_packed)
