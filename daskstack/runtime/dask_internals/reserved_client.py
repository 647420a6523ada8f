"""Has a client tell its scheduler which reservations each graph and each scatter is for."""

import functools
from collections.abc import Callable
from typing import Any

import dask

from daskstack.protocol.reservations import RESERVATION


def follow_blocks(client: Any, names: Callable[[], str], scatter_to: Callable[[Any], Any]) -> None:
    """`names` gives those of the caller's blocks. `scatter_to` rewrites a scatter's `workers`."""
    if "_graph_to_futures" in vars(client):
        return
    graph_to_futures, scatter = client._graph_to_futures, client.scatter

    def annotated(*args: Any, **kwargs: Any) -> Any:
        if not (reservations := names()):
            return graph_to_futures(*args, **kwargs)
        # Only around the submission: on layers, an annotation would hinder fusion and make data frames warn.
        with dask.annotate(**{RESERVATION: reservations}):
            return graph_to_futures(*args, **kwargs)

    @functools.wraps(scatter)
    def scatter_within(data: Any, workers: Any = None, *args: Any, **kwargs: Any) -> Any:
        return scatter(data, scatter_to(workers), *args, **kwargs)

    client._graph_to_futures, client.scatter = annotated, scatter_within
