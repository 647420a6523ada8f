"""One model's futures in the client of another."""

import operator

import dask
import dask.dataframe as dd
import pandas as pd
import pytest

import daskstack
from tests.inprocess.model import CPU, Model


@pytest.fixture(scope="module")
def models():
    with Model({"cpu": CPU}) as first, Model({"cpu": CPU}) as second:
        yield first, second


@pytest.fixture(scope="module")
def clients(models):
    """Of two models of one stack."""
    addresses = {name: {"address": one.scheduler.address} for name, one in zip("ab", models, strict=True)}
    outputs = models[0].outputs | {"models": addresses}
    with (
        daskstack.connect("dev", "a", outputs=outputs, code=False) as a,
        daskstack.connect("dev", "b", outputs=outputs, code=False) as b,
    ):
        yield a, b


USES = {
    "argument": lambda client, future: client.submit(abs, future).result(),
    "nested": lambda client, future: client.submit(lambda x: x["y"][0], x={"y": [future]}).result(),
    "map": lambda client, future: client.map(abs, [future])[0].result(),
    "gather": lambda client, future: client.gather([future])[0],
    "delayed": lambda client, future: client.compute(dask.delayed(abs)(future)).result(),
    "graph": lambda client, future: client.get({"sum": (operator.add, future, 0)}, "sum"),
}


@pytest.mark.parametrize("use", USES)
def test_a_future_is_refused_by_another_model_that_has_the_same_key(clients, use):
    a, b = clients
    of_a, of_b = a.submit(int, 1, key="shared"), b.submit(int, 2, key="shared")
    with pytest.raises(daskstack.RoutingError, match=r"'shared' belongs to the model 'a'.* the model 'b'"):
        USES[use](b, of_a)
    assert (USES[use](a, of_a), USES[use](b, of_b)) == (1, 2)


def test_another_model_neither_computes_on_persisted_data_nor_cancels_it(clients):
    a, b = clients
    frame = a.persist(dd.from_pandas(pd.DataFrame({"y": [1, 2]}), npartitions=2))
    for misuse in (lambda: b.compute(frame.y.sum()), lambda: b.cancel(frame)):
        with pytest.raises(daskstack.RoutingError, match=r"model 'a'.* model 'b'"):
            misuse()
    assert a.compute(frame.y.sum()).result() == 3


def test_two_clients_of_one_model_share_futures(models):
    first, second = models[1].connect(), models[1].connect()
    future = first.submit(int, -3)
    assert future.result() == -3
    assert second.submit(abs, future).result() == 3
