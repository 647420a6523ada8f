"""The calls by which libraries find workers, inside and outside `with on(...)`."""

import asyncio

import dask
from dask.tokenize import tokenize

import daskstack
from tests.inprocess.model import CPU, GPU
from tests.support.tasks import group, instances, scale_and_wait


def test_a_block_shows_libraries_only_its_own_workers(start):
    client = start(cpu=CPU | {"max": 6}, gpu=GPU | {"threads": 2}).connect()
    scale_and_wait(client, 6)
    scale_and_wait(client, 1, "gpu")
    (gpu,) = instances(client, "gpu")
    for block in (daskstack.on("gpu"), daskstack.on(gpus=1)):
        with block:
            assert list(client.scheduler_info()["workers"]) == [gpu]
            assert client.nthreads() == client.ncores() == {gpu: 2}
            assert list(client.run(lambda: 1)) == [gpu]
            assert len(client.run(lambda: 1, workers=list(instances(client, "cpu")))) == 6
    with daskstack.on("gpu", fallback="cpu"):
        assert len(client.nthreads()) == 7
    assert len(client.scheduler_info()["workers"]) == len(client.ncores()) == len(client.run(lambda: 1)) == 7


def test_data_scattered_in_a_block_starts_only_its_group(start):
    model = start(cpu=CPU, gpu=GPU)
    client = model.connect()
    with daskstack.on("gpu"):
        data = client.scatter(7)
        assert client.submit(group, data).result() == "gpu"
    assert set(client.who_has(data)[data.key]) == set(instances(client, "gpu")) and not model.pods("cpu")


def test_a_graph_that_a_library_writes_as_a_dict_follows_the_block(start):
    client = start(cpu=CPU, gpu=GPU).connect()
    earlier = dask.delayed(group)()
    with daskstack.on("gpu"):
        data, fit = f"data-{tokenize(7)}", (f"fit-{tokenize(7)}", 0)
        graph = {**earlier.dask, data: 7, fit: (group, data, earlier.key)}
        futures = client.get(graph, [earlier.key, data, fit], allow_other_workers=True, sync=False)
    assert client.gather(futures) == ["cpu", 7, "gpu"]
    assert set(client.who_has(futures)[data]) <= set(instances(client, "gpu"))


def test_run_says_when_it_ran_nowhere(start, caplog):
    client = start(cpu=CPU, gpu=GPU).connect()
    assert client.run(lambda: 1) == {}
    assert "client.run found no worker in model" in caplog.text
    scale_and_wait(client, 1)
    caplog.clear()
    assert list(client.run(lambda n, *, m: n + m, 1, m=2).values()) == [3]
    assert "client.run" not in caplog.text
    with daskstack.on("gpu"):
        assert client.run(lambda: 1) == {}
    assert "client.run found no worker for on('gpu')" in caplog.text


def test_an_asynchronous_client_awaits_the_same(start):
    model = start(cpu=CPU, gpu=GPU)

    async def job():
        async with model.connect(asynchronous=True) as client:
            await client.submit(group)
            with daskstack.on("gpu"):
                await client.submit(group)
                inside = await client.nthreads(), await client.run(lambda: 1)
            return [len(one) for one in (*inside, await client.nthreads(), await client.run(lambda: 1))]

    assert asyncio.run(job()) == [1, 1, 2, 2]
