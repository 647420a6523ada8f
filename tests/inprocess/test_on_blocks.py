"""What a `with on(...)` block defines runs on its group, and needs no worker of any other."""

import subprocess
import sys

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pytest
import xarray as xr
from distributed import futures_of, wait

import daskstack
from daskstack import on
from tests.inprocess.model import CPU, GPU, Model
from tests.support import tasks


@pytest.fixture(scope="module")
def connected():
    with Model({"cpu": CPU | {"max": 1}, "gpu": GPU | {"max": 1}}) as model:
        yield model.connect()


@pytest.fixture
def client(connected):
    with dask.config.set(scheduler=connected):
        yield connected


def numbers(parts=3):
    return db.from_sequence(range(10), npartitions=parts)


def matrix():
    return da.from_array(np.arange(24.0).reshape(8, 3) ** 2, chunks=(4, 3))


def part():
    return dask.delayed(abs)(-2)


STEPS = {
    "bag sum": lambda: numbers().sum(),
    "bag fold": lambda: numbers().fold(max),
    "bag count": lambda: numbers().count(),
    "bag tree": lambda: numbers(10).sum(split_every=2),
    "bag mean": lambda: numbers().mean(),
    "bag foldby": lambda: numbers(10).foldby(lambda n: n % 2, max, split_every=2),
    "bag groupby": lambda: numbers().groupby(lambda n: n % 2, shuffle="tasks").map(lambda pair: sum(pair[1])),
    "bag concat": lambda: db.concat([numbers(), numbers(2)]),
    "dict": lambda: dask.delayed({"x": part()}),
    "list": lambda: dask.delayed([part()]),
    "tuple and set": lambda: dask.delayed((part(), {part()})),
    "data": lambda: dask.delayed(np.arange(3)),
    "attribute": lambda: part().real,
    "array from memory": matrix,
    "array from a store": lambda: da.from_array(np.arange(6), chunks=2, lock=True),
    "array concatenate": lambda: da.concatenate([matrix(), matrix() + 1]),
    "array into delayed": lambda: dask.delayed(np.sum)(matrix()[::-1] + 1),
    "array to delayed": lambda: dask.delayed(list((matrix()[::-1] + 1).to_delayed().ravel())),
    "array svd": lambda: da.linalg.svd(matrix())[1],
    "array p2p": lambda: matrix().rechunk((8, 1), method="p2p"),
    "xarray map_blocks": lambda: xr.DataArray(matrix()).map_blocks(np.negative).data,
}


@pytest.mark.parametrize("name", STEPS)
def test_a_block_gives_the_same_answer_on_its_group_alone(client, name):
    expected = STEPS[name]().compute()
    with daskstack.report(client) as report, on("gpu"):
        result = STEPS[name]().compute()
    np.testing.assert_equal(result, expected)
    assert set(report.groups) == {"gpu"}


def test_a_value_that_dask_plans_at_each_use_keeps_the_group_of_its_definition(client):
    outside = dask.delayed(np.arange(5)).size
    with on("gpu"):
        inside = dask.delayed(np.arange(7)).size
        both = dask.delayed(max)(outside, inside)
    for value, expected in ((inside, {"gpu": 2}), (both, {"cpu": 2, "gpu": 3})):
        with daskstack.report(client) as report:
            assert value.compute() == 7
        assert {group: usage.tasks for group, usage in report.groups.items()} == expected


def test_persisted_parts_and_their_containers_lie_on_the_group_as_training_libraries_need(client):
    with on("gpu"):
        data = client.persist(matrix()[::-1] + 1)
        parts = client.compute([dask.delayed({"data": one}) for one in futures_of(data)])
        wait(parts)
        holders = {
            address for some in client.who_has([*parts, *futures_of(data)]).values() for address in some
        }
        assert holders == set(tasks.instances(client, "gpu"))
        assert client.submit(len, parts, workers=list(holders)).result() == 2


def test_a_fused_result_stays_where_its_last_step_ran(client):
    data = client.persist(matrix()[::-1].map_blocks(on("gpu")(np.negative))[::-1])
    routed = client.persist((matrix() * 3)[::-1].map_blocks(on("gpu")(np.negative)))
    for one, group in ((data, "cpu"), (routed, "gpu")):
        wait(one)
        holders = client.who_has(futures_of(one)).values()
        assert {address for some in holders for address in some} == set(tasks.instances(client, group))


def test_importing_data_frames_in_a_block_is_harmless_and_they_are_routed_at_once():
    program = (
        "import daskstack, pandas\n"
        "from daskstack.runtime.dask_internals.task_marks import marks_in\n"
        "with daskstack.on('gpu'):\n"
        "    import dask.dataframe\n"
        "    total = dask.dataframe.from_pandas(pandas.Series([1, 2]), 2).sum()\n"
        "print(total.compute(), *{str(next(marks_in(task), None)) for task in total.dask.values()})"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.stdout == "3 on('gpu')\n", result.stderr
