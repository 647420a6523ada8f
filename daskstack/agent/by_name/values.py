"""The forms in which a worker stores the result of a call, and how Dask weighs, spills and moves them."""

from dataclasses import dataclass
from typing import Any

from dask.sizeof import sizeof
from distributed.protocol import dask_deserialize, dask_serialize, deserialize, serialize
from distributed.utils import nbytes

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
    # The task's key, and the address of the worker that ran it.
    origin: tuple[str, str]
    # Set in a copy that arrived without the value.
    obstacle: str = ""
    # What this worker could not unpickle, and the next may: a drain hands GPU results to workers without one.
    pickled: _Frames | None = None


class StrandedError(RefError):
    """A task has been given a copy without the value."""

    origin: tuple[str, str]


def keep(value: Any, origin: tuple[str, str]) -> Any:
    # dask-cuda spills by type, so it must see what lies on a GPU.
    is_on_gpu = type(value).__module__.partition(".")[0] in ("cupy", "cudf")
    return value if is_on_gpu else Kept(value, origin)


def value_of(stored: Any) -> Any:
    if not isinstance(stored, Kept):
        return stored
    if stored.pickled:
        raise RefError(f"A Ref's value lies on a worker that cannot unpickle it ({stored.obstacle}).")
    if stored.obstacle:
        error = StrandedError(
            f"A Ref's value cannot leave the worker that made it: {stored.obstacle}. Make it picklable, "
            "or make and use it in a group with `max: 1`, or load it with `daskstack.per_worker`."
        )
        error.origin = stored.origin
        raise error
    return stored.value


def pieces_of(stored: Any) -> list[Any]:
    return stored.pieces if isinstance(stored, Packed) else payload.pieces(value_of(stored))


def _dump_kept(kept: Kept, context: Any = None) -> _Frames:
    obstacle, pickled = kept.obstacle, kept.pickled
    try:
        pickled = pickled if obstacle else serialize(kept.value, on_error="raise", context=context)
    except Exception as error:
        if context is None:  # for a spill, and then Dask keeps the value in memory
            raise
        obstacle = f"a {type(kept.value).__qualname__} has no pickle ({_reason(error)})"
    if pickled:
        return {"origin": kept.origin, "value": pickled[0]}, list(pickled[1])
    return {"origin": kept.origin, "obstacle": obstacle}, []


def _load_kept(header: dict[str, Any], frames: list[Any]) -> Kept:
    if "obstacle" in header:
        return Kept(None, header["origin"], header["obstacle"])
    try:
        return Kept(deserialize(header["value"], frames), header["origin"])
    except Exception as error:
        return Kept(None, header["origin"], _reason(error), (header["value"], frames))


def _reason(error: Exception) -> str:
    cause = error.__cause__ or error
    return f"{type(cause).__name__}: {cause!s:.300}"


def _dump_packed(packed: Packed) -> _Frames:
    return {}, [payload.flat(piece) for piece in packed.pieces]


def _load_packed(header: dict[str, Any], frames: list[Any]) -> Packed:
    return Packed([memoryview(frame).cast("B") for frame in frames])


sizeof.register(Kept, lambda kept: sum(map(nbytes, kept.pickled[1])) if kept.pickled else sizeof(kept.value))
sizeof.register(Packed, lambda packed: transfers.size_of(packed.pieces))
dask_serialize.register(Kept, _dump_kept)
dask_deserialize.register(Kept, _load_kept)
dask_serialize.register(Packed, _dump_packed)
dask_deserialize.register(Packed, _load_packed)
