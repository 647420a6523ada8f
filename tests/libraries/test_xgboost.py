"""A `DaskDMatrix` that outlasts its group's `idle_timeout`."""

import contextlib

import dask.array as da
import pytest
from xgboost import collective
from xgboost import dask as dxgb

import daskstack
from daskstack.errors import RoutingError
from tests.inprocess.model import CPU, GPU
from tests.support.tasks import scale_and_wait

ADVICE = r"Make and use it inside `with client.cluster.reserve\("
each_group = pytest.mark.parametrize("group", ["cpu", "gpu"])


def block(group):
    return daskstack.on(group) if group == "gpu" else contextlib.nullcontext()


def make_matrix(client):
    X = da.random.default_rng(0).random((800, 2), chunks=(100, 2))
    return dxgb.DaskDMatrix(client, X, X[:, 0] > 0.5)


def train(client, matrix):
    parameters, loopback = {"objective": "binary:logistic"}, collective.Config(tracker_host_ip="127.0.0.1")
    return dxgb.train(client, parameters, matrix, 5, coll_cfg=loopback)


def predicts_well(client, matrix):
    expected = da.random.default_rng(0).random((800, 2), chunks=(100, 2))[:, 0] > 0.5
    return ((dxgb.predict(client, train(client, matrix), matrix) > 0.5) == expected).mean().compute() > 0.99


@each_group
def test_reserve_keeps_its_workers_through_a_pause(start, group):
    model = start(cpu=CPU, gpu=GPU)
    client = model.connect()
    with block(group), client.cluster.reserve(2) as addresses:
        matrix = make_matrix(client)
        for _ in range(5):
            model.advance(100)
        assert set(matrix.worker_map) == set(addresses)
        assert predicts_well(client, matrix)
    assert not model.pods("gpu" if group == "cpu" else "cpu")


@each_group
def test_without_reserve_it_works_at_once_and_after_a_pause_the_error_names_reserve(in_thread, start, group):
    model = start(cpu=CPU, gpu=GPU)
    client = model.connect()
    with block(group):
        assert predicts_well(client, make_matrix(client))
        scale_and_wait(client, 2, group)
        matrix = make_matrix(client)
        trained = train(client, matrix)
        client.cluster.close()
        model.advance_until(lambda: matrix.worker_map.keys() - model.scheduler.workers, "a worker to go")
        with pytest.raises(RuntimeError, match=f"Missing required workers.*{ADVICE}"):
            train(client, matrix)
        predicting = in_thread(dxgb.predict, client, trained, matrix)
        model.advance_until(predicting.done, "the wait for the absent worker to end")
        with pytest.raises(RoutingError, match=ADVICE):
            predicting.result()
