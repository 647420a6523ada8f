"""Refusing one model's futures in another's client. Only a future's key is sent, and B may have A's key."""

import contextlib
import copyreg
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from distributed import Client, Future, futures_of

from daskstack.errors import RoutingError


class Place(NamedTuple):
    """One scheduler of a stack."""

    controller: str
    env: str
    model: str
    generation: str


_places: "WeakKeyDictionary[Client, Place]" = WeakKeyDictionary()
_pickled: "ContextVar[list[Future[Any]] | None]" = ContextVar("daskstack_pickled_futures", default=None)


def settle(client: Client, place: Place) -> None:
    _places[client] = place
    if len(_places) > 1:
        copyreg.pickle(Future, _note_and_reduce)


def refuse_among(client: Client, values: Any) -> None:
    """Looks inside lists, dicts and Dask's collections."""
    if len(_places) > 1:
        _refuse(client, futures_of(values))


@contextlib.contextmanager
def noting_pickled() -> Iterator[None]:
    """Pickling a graph is the one walk that reaches all of its futures."""
    token = _pickled.set([])
    try:
        yield
    finally:
        _pickled.reset(token)


def refuse_pickled(client: Client) -> None:
    _refuse(client, _pickled.get() or ())


def _note_and_reduce(future: "Future[Any]") -> Any:
    if (pickled := _pickled.get()) is not None:
        pickled.append(future)
    return future.__reduce__()


def _refuse(client: Client, futures: "Iterable[Future[Any]]") -> None:
    ours = _places.get(client)
    for future in futures:
        theirs = _places.get(future.client) if future.client else None
        if ours and theirs and theirs != ours:
            raise RoutingError(
                f"The future {future.key!r} belongs to {_name(theirs, ours)}, and cannot be used with the "
                f"client of {_name(ours, theirs)}. Pass its `.result()`, or keep the data on the workers "
                "with `daskstack.model(...).defer`."
            )


def _name(place: Place, other: Place) -> str:
    name = f"the model {place.model!r}"
    if place.controller != other.controller:
        return f"{name} of {place.env!r}"
    if place.model == other.model:
        return f"the generation {place.generation or 'of its own'} of {name}"
    return name
