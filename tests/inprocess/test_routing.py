"""Every collection, with every way to route."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.utils import key_split

import daskstack
from daskstack import on
from daskstack.agent.dask_internals import patches
from daskstack.agent.routing import router, slices
from daskstack.protocol.units import Trouble
from tests.inprocess.model import Gate, Model
from tests.support import tasks
from tests.support.spy import Spy
from tests.support.tasks import scale_and_wait
from tests.support.waiting import until, until_equal

GROUPS = {
    "cpu": {"cpu": 2, "memory": "2Gi", "max": 3},
    "gpu": {"memory": "8Gi", "gpus": 1, "max": 1},
    "highmem": {"cpu": 2, "memory": "100Gi", "max": 1},
    "closed": {"max": 0},
}
DIGITS = {"cpu": 1, "gpu": 2, "highmem": 3}


@pytest.fixture(scope="module")
def warm():
    with Model(GROUPS | {"cpu": GROUPS["cpu"] | {"max": 2}}) as model:
        model.client = model.connect()
        for name, count in {"cpu": 2, "gpu": 1, "highmem": 1}.items():
            scale_and_wait(model.client, count, name)
        yield model


@pytest.fixture
def client(warm):
    with dask.config.set(scheduler=warm.client):
        yield warm.client


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.set()


@pytest.fixture(params=["small", "as if large"])
def any_size(request, monkeypatch):
    """As if large, each graph is held while it is routed, and the loop turns after every bit of that work."""
    if request.param == "as if large":
        monkeypatch.setattr(router, "LARGE_GRAPH", 0)
        monkeypatch.setattr(slices, "SLICE_SECONDS", 0)
        monkeypatch.setattr(patches, "_MANY_WORKERS", 0)


def new_step(name):
    """A function that appends its worker's group to each number, as a digit."""
    digits = DIGITS | {f"tag:{name}": 0}  # for the spy

    def step(value):
        import os

        return value * 10 + digits.get(os.environ.get("DASKSTACK_GROUP"), 0)

    step.__name__ = step.__qualname__ = name
    return step


def by_decorator(**route):
    return lambda apply, data, step: apply(data, on(*route.get("groups", ()), gpus=route.get("gpus"))(step))


def within(context):
    def route(apply, data, step):
        with context():
            return apply(data, step)

    return route


WAYS = {
    "decorator": by_decorator(groups=["gpu"]),
    "decorator by gpus": by_decorator(gpus=1),
    "context": within(lambda: on("gpu")),
    "context by gpus": within(lambda: on(gpus=1)),
    "annotated resources": within(lambda: dask.annotate(resources={"GPU": 1})),
    "annotated workers": within(lambda: dask.annotate(workers=["gpu"])),
}


def zeros():
    return da.zeros(8, chunks=2, dtype=int, name=f"zeros-{random.getrandbits(128):032x}")


def on_array(data, step):
    return data.map_blocks(step, dtype=int)


def on_frame(data, step):
    return data.map_partitions(step, meta=data._meta)


def on_xarray(data, step):
    return xr.apply_ufunc(step, data, dask="parallelized", output_dtypes=[int])


def on_delayed(data, step):
    return [dask.delayed(step)(one) for one in data]


def through_zarr(data, folder):
    data.to_dataset(name="value").to_zarr(folder / "store", compute=False, consolidated=False).compute()
    return xr.open_zarr(folder / "store", chunks=None, consolidated=False)["value"].values


def computed(data, folder):
    return dask.compute(data)[0]


def array_to_zarr(data, folder):
    data.to_zarr(folder / "store")
    return da.from_zarr(folder / "store").compute(scheduler="sync")


# How to make one, how to apply a step to it, and how to get its numbers out.
COLLECTIONS = {
    "delayed": (lambda: [0] * 4, on_delayed, computed),
    "array": (zeros, on_array, computed),
    "array, reduced": (zeros, on_array, lambda data, _: [data.max().compute(), data.min().compute()]),
    "array, persisted": (zeros, on_array, lambda data, _: data.persist().compute()),
    "array to delayed": (zeros, on_array, lambda data, _: dask.compute(*data.to_delayed())),
    "array into delayed": (zeros, on_array, lambda data, _: dask.delayed(list)(data).compute()),
    "array to frame": (zeros, on_array, lambda data, _: dd.from_dask_array(data).compute()),
    "array to zarr": (zeros, on_array, array_to_zarr),
    "delayed to array": (
        lambda: [np.zeros(2, int)] * 2,
        on_delayed,
        lambda data, _: da.concatenate([da.from_delayed(one, (2,), int) for one in data]).compute(),
    ),
    "delayed to frame": (
        lambda: [pd.Series([0, 0])] * 2,
        on_delayed,
        lambda data, _: dd.from_delayed(data, meta=(None, int)).compute(),
    ),
    "bag": (lambda: db.from_sequence([0] * 8, npartitions=4), db.Bag.map, computed),
    "bag, reduced": (
        lambda: db.from_sequence([0] * 8, npartitions=4),
        db.Bag.map,
        lambda data, _: [data.max().compute()],
    ),
    "bag to frame": (
        lambda: db.from_sequence([0] * 8, npartitions=4),
        db.Bag.map,
        lambda data, _: data.to_dataframe(meta={"value": int}).compute(),
    ),
    "frame": (lambda: dd.from_pandas(pd.Series([0] * 8), 4), on_frame, computed),
    "frame, reduced": (
        lambda: dd.from_pandas(pd.Series([0] * 8), 4),
        on_frame,
        lambda data, _: [data.max().compute()],
    ),
    "frame, persisted": (
        lambda: dd.from_pandas(pd.Series([0] * 8), 4),
        on_frame,
        lambda data, _: data.persist().compute(),
    ),
    "frame to array": (
        lambda: dd.from_pandas(pd.Series([0] * 8), 4),
        on_frame,
        lambda data, _: data.to_dask_array().compute(),
    ),
    "xarray apply_ufunc": (lambda: xr.DataArray(zeros()), on_xarray, computed),
    "xarray map_blocks": (
        lambda: xr.DataArray(zeros()),
        lambda data, step: data.map_blocks(step, template=data),
        computed,
    ),
    "xarray to zarr": (lambda: xr.DataArray(zeros()), on_xarray, through_zarr),
}
# Dask itself drops annotations on these paths, and the routing page says so.
ANNOTATIONS_ARE_LOST = ("frame", "array to frame", "delayed to frame", "bag to frame", "delayed to array")
CASES = [
    (collection, way)
    for collection in COLLECTIONS
    for way in WAYS
    if not (way.startswith("annotated") and collection.startswith(ANNOTATIONS_ARE_LOST))
]


@pytest.mark.parametrize(("collection", "way"), CASES)
def test_a_routed_step_runs_on_its_group_and_its_neighbours_do_not(client, collection, way, tmp_path):
    make, apply, finish = COLLECTIONS[collection]
    data = apply(make(), new_step("before"))
    data = apply(WAYS[way](apply, data, new_step("routed")), new_step("after"))
    with Spy(client) as spy:
        assert set(np.ravel(finish(data, tmp_path))) == {121}
    # Short tasks can land right by luck, so also look at where the scheduler would have let them go.
    assert spy.allowed_for("tag:routed") == {("gpu",)}
    assert spy.allowed_for("tag:before") == spy.allowed_for("tag:after") == {("cpu",)}


@pytest.mark.parametrize(
    "options",
    [{"resources": {"GPU": 1}}, {"workers": ["gpu"]}, {"workers": "gpu*"}, {"workers": ["gpu-worker*"]}],
)
def test_plain_dask_options_route_and_the_same_call_runs_on_both_groups(client, options):
    with Spy(client) as spy:
        plain, routed = client.submit(tasks.group), client.submit(tasks.group, **options)
        many_plain, many = client.map(tasks.group, range(4)), client.map(tasks.group, range(4), **options)
        assert client.gather([plain, *many_plain, routed, *many]) == ["cpu"] * 5 + ["gpu"] * 5
    assert spy.allowed_for("group") == {("cpu",), ("gpu",)}


def test_the_same_call_in_two_contexts_runs_on_both_and_contexts_nest(client):
    step, array = new_step("step"), zeros()

    def define():
        return (
            client.submit(step, 0),
            client.map(step, [0])[0],
            on_array(array, step)[0],
            dask.delayed(step, pure=True)(0),
        )

    with on("gpu"):
        with on(memory="70 GB"):
            inner = define()
        outer = define()
        with ThreadPoolExecutor() as pool:
            in_another_thread = pool.submit(define).result()
        assert client.submit(on("highmem")(step), 0).result() == 3
    for defined, digit in ((inner, 3), (outer, 2), (in_another_thread, 1)):
        assert [*client.gather(list(defined[:2])), defined[2].compute(), defined[3].compute()] == [digit] * 4


@pytest.mark.parametrize("second", ["gpu", "highmem", "cpu"])
def test_a_key_that_comes_again_is_routed_and_counted_afresh(client, second, gate):
    """Dask compares tasks by key, and a forgotten one lives on until Python collects it."""
    key = f"again-{second}"

    def keep(dask_scheduler):
        dask_scheduler.kept = dask_scheduler.tasks[key]

    def collect(dask_scheduler):
        import gc

        del dask_scheduler.kept
        gc.collect()

    def wait_until_known(expected):
        until_equal(
            lambda: client.run_on_scheduler(lambda dask_scheduler: key in dask_scheduler.tasks), expected
        )

    with daskstack.report(client) as report:
        earlier = client.submit(on("gpu")(tasks.group), key=key)
        assert earlier.result() == "gpu"
        client.run_on_scheduler(keep)
        earlier.release()
        wait_until_known(False)
        later = client.submit(on(second)(tasks.group), client.submit(tasks.blocked, gate), key=key)
        wait_until_known(True)
        client.run_on_scheduler(collect)
        gate.set()
        assert later.result() == second
    assert {group: usage.tasks for group, usage in report.groups.items()} == Counter(["gpu", "cpu", second])


def test_adjacent_steps_for_different_groups_are_not_fused_into_one(client):
    step = new_step("step")
    assert set(on_array(on_array(zeros(), on("gpu")(step)), on("highmem")(step)).compute()) == {23}


def test_computing_inside_a_context_routes_only_what_it_defined(client):
    before = on_array(zeros(), new_step("before"))
    with on("gpu"):
        assert set(on_array(before, new_step("routed")).compute()) == {12}
    with on("gpu"), pytest.raises(daskstack.RoutingError, match="only steps defined outside"):
        before.compute()


def test_a_decorated_function_is_ordinary_here_but_will_not_run_on_the_wrong_worker(client):
    @on("gpu")
    def infer(value, scale=2):
        """Documented."""
        return value * scale

    assert (infer(2, scale=3), infer.__name__, infer.__doc__) == (6, "infer", "Documented.")
    with pytest.raises(
        daskstack.RoutingError, match="infer must run on.'gpu'., but a task on the group 'cpu'"
    ):
        client.submit(lambda: infer(1)).result()


@pytest.mark.usefixtures("any_size")
def test_real_names_and_addresses_keep_their_meaning(client, gate):
    (address,) = tasks.instances(client, "highmem")
    name = client.run(lambda dask_worker: dask_worker.name)[address]
    assert [client.submit(tasks.group, workers=[one]).result() for one in (address, name)] == ["highmem"] * 2
    both = client.map(tasks.blocked, [gate] * 12, range(12), workers=["gpu", address])
    until(lambda: sum(map(bool, client.processing().values())) == 2, "the group and the worker to have tasks")
    gate.set()
    assert {name.partition("-")[0] for name in client.gather(both)} == {"gpu", "highmem"}


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (on("gpuu")(abs), {}, "no group 'gpuu'. Did you mean 'gpu'"),
        (abs, {"workers": ["gpuu"]}, "no group 'gpuu'. Did you mean 'gpu'"),
        (abs, {"resources": {"GPU": 2}}, "asks for GPU=2, and no worker has that much"),
        (abs, {"resources": {"gpu": 1}}, "declares the resource 'gpu'. Did you mean 'GPU'"),
        (on("gpu")(abs), {"resources": {"MEMORY": 70e9}}, "no worker of gpu has that much"),
        (on("gpu")(abs), {"workers": ["highmem"]}, "cannot run both"),
        (on("closed")(abs), {}, "'closed', whose max is 0"),
    ],
)
@pytest.mark.usefixtures("any_size")
def test_impossible_requests_fail_at_once_and_alone(client, function, options, message, gate):
    slow_input = client.submit(lambda gate: gate.wait(), gate)
    for arguments in (-1, slow_input):
        future = client.submit(function, arguments, **options)
        dependent = client.submit(str, future)
        for one in (future, dependent):
            with pytest.raises(daskstack.RoutingError, match=message) as caught:
                one.result()
        assert "gpu: 1 cores, MEMORY=8.59e+09 (8.00 GiB), GPU=1; up to 1 workers" in str(caught.value)
    gate.set()
    assert slow_input.result() is True


@pytest.mark.usefixtures("any_size")
def test_plain_work_scattered_data_and_queuing_keep_to_the_default_group(client, gate):
    cpu = set(tasks.instances(client, "cpu"))
    values = client.scatter(list(range(1000, 1040)))
    assert {address for holders in client.who_has(values).values() for address in holders} == cpu
    futures = client.map(tasks.blocked, [gate] * 100, range(100))
    until_equal(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.queued)), 94)
    gate.set()
    assert {name.partition("-")[0] for name in client.gather(futures)} == {"cpu"}


@pytest.mark.parametrize("route", ["plain", "resources", "context"])
@pytest.mark.usefixtures("any_size")
def test_p2p_rechunk_finishes_on_its_group(client, route):
    array = da.random.default_rng(len(route)).random((40, 40), chunks=(40, 5))
    with Spy(client) as spy:
        if route == "context":
            with on("highmem"):
                rechunked = array.rechunk((5, 40), method="p2p")
        else:
            rechunked = array.rechunk((5, 40), method="p2p")
        result = client.compute(
            rechunked, resources={"MEMORY": 20e9} if route == "resources" else None
        ).result()
    np.testing.assert_array_equal(result, array.compute(scheduler="sync"))
    assert spy.allowed_for("rechunk_unpack") == {("cpu",) if route == "plain" else ("highmem",)}


def test_a_p2p_shuffle_finishes_while_its_group_shrinks(start):
    def last_one_waits(part, gate):
        if 2999 in part.index:
            gate.wait()
        return part

    model = start(**GROUPS)
    frame, gate = pd.DataFrame({"key": np.arange(3000) % 97, "value": np.arange(3000)}), model.gate()
    with model.connect() as client:
        scale_and_wait(client, 3)
        parts = dd.from_pandas(frame, 18).map_partitions(last_one_waits, gate, meta=frame)
        shuffled = parts.shuffle("key", shuffle_method="p2p")
        with Spy(client) as spy:
            future = client.compute(shuffled.map_partitions(on("gpu")(lambda part: part)))
            until(lambda: model.scheduler.plugins["shuffle"].active_shuffles, "the shuffle to begin")
            client.cluster.scale(1)
            model.advance()
            gate.set()
            assert sorted(future.result()["value"]) == list(range(3000))
        assert spy.allowed_for("shuffle_unpack") == {("cpu",)}
        until_equal(lambda: len(model.pods("cpu")), 1)
        assert client.submit(len, future).result() == 3000


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.usefixtures("any_size")
def test_random_graphs_give_the_local_result_with_each_task_on_an_allowed_group(client, seed):
    dice = random.Random(seed)
    routes = [(), (), ("cpu",), ("gpu",), ("highmem",), ("gpu", "highmem")]

    def new_node(groups):
        salt = dice.randrange(1000)

        def node(*blocks):
            assert daskstack.current_group() in (None, *(groups or ["cpu"]))
            return (sum(blocks) * 7 + salt) % 10007

        return node

    arrays = [da.arange(12, chunks=4) + seed]
    for _ in range(14):
        groups, inputs = dice.choice(routes), dice.sample(arrays[-4:], min(len(arrays), dice.randint(1, 2)))
        inputs = [dice.choice([one, one[::-1], one + one.sum(), one.rechunk(6).rechunk(4)]) for one in inputs]
        if groups and dice.random() < 0.5:
            with on(*groups):
                arrays.append(da.map_blocks(new_node(groups), *inputs, dtype=int))
        else:
            arrays.append(
                da.map_blocks(
                    on(*groups)(new_node(groups)) if groups else new_node(groups), *inputs, dtype=int
                )
            )
    outputs = [arrays[-1], dice.choice(arrays)]
    np.testing.assert_array_equal(dask.compute(*outputs), dask.compute(*outputs, scheduler="sync"))


@pytest.mark.usefixtures("any_size")
def test_loaders_wait_for_a_slow_consumer_and_everything_finishes(client, gate):
    loads = [dask.delayed(np.ones)(500_000) for _ in range(60)]
    slow = on("gpu")(lambda block, gate: gate.wait() and block.sum())
    with daskstack.report(client) as report:
        total = client.compute(dask.delayed(sum)([dask.delayed(slow)(block, gate) for block in loads]))

        def loaded_when_all_is_still(dask_scheduler):
            states = [task.state for task in dask_scheduler.tasks.values() if task.prefix.name == "ones"]
            return "processing" not in states and states.count("memory")

        assert until(lambda: client.run_on_scheduler(loaded_when_all_is_still), "the loaders to stop") <= 12
        gate.set()
        assert total.result() == 60 * 500_000
    assert (report.groups["cpu"].tasks, report.groups["gpu"].tasks) == (61, 60)
    assert report.groups["gpu"].bytes_moved == 60 * 4_000_000
    assert report.groups["gpu"].busy_seconds > 0
    assert "228.88 MiB" in repr(report) and "<td" in report._repr_html_()


@pytest.mark.usefixtures("any_size")
def test_backpressure_does_not_deadlock_a_step_that_needs_every_load(client):
    loads = [dask.delayed(np.ones)(500_000) for _ in range(30)]
    back_and_forth = [
        dask.delayed(on("gpu")(np.negative))(
            dask.delayed(np.negative)(dask.delayed(on("gpu")(np.negative))(one))
        )
        for one in loads
    ]
    assert dask.delayed(on("highmem")(np.sum))([*loads, *back_and_forth]).compute() == 0


@pytest.mark.usefixtures("any_size")
def test_names_start_a_group_that_has_no_workers_and_any_of_takes_the_next_when_full(start, gate):
    with start(**GROUPS).connect() as client:
        assert client.submit(tasks.group, workers=["highmem"], allow_other_workers=True).result() == "highmem"
        with on("highmem", "gpu"):
            futures = client.map(tasks.blocked, [gate] * 6, range(6))
        until(lambda: sum(map(bool, client.processing().values())) == 2, "both groups to have tasks")
        gate.set()
        assert {name.partition("-")[0] for name in client.gather(futures)} == {"highmem", "gpu"}
        assert tasks.running(client)["cpu"] == 0


def test_a_preferred_group_grows_first_and_overflows_only_when_full(start, gate):
    with start(**GROUPS).connect() as client, on("gpu", fallback="cpu"):
        assert client.submit(tasks.group).result() == "gpu"
        assert client.cluster.groups()["cpu"]["wanted"] == 0
        hog = client.submit(tasks.blocked, gate)
        until(lambda: any(client.processing().values()), "the GPU to be busy")
        assert client.submit(tasks.group, "second").result() == "cpu"
        gate.set()
        assert hog.result().startswith("gpu")


def test_work_takes_its_fallback_when_its_group_has_not_delivered_in_time(start):
    model = start(**GROUPS)
    model.controller.unavailable["gpu"] = None
    with model.connect() as client, on("gpu", fallback="cpu", wait="2m"):
        future = client.submit(tasks.group)
        until(lambda: model.pods("gpu"), "a GPU to be asked for")
        model.advance(119)
        assert not model.pods("cpu")
        model.advance(1)
        assert future.result() == "cpu"
        assert client.cluster.groups()["gpu"]["starting"] == 1


@pytest.mark.usefixtures("any_size")
def test_loaders_fill_the_threads_of_a_fallback(start, gate):
    model = start(cpu={"fallback": "wide"}, wide={"cpu": 8, "max": 1}, gpu={"gpus": 1})
    model.controller.unavailable["cpu"] = Trouble("capacity", "NotTriggerScaleUp")
    loads = [dask.delayed(tasks.blocked)(gate, index) for index in range(30)]
    with model.connect() as client:
        futures = client.compute([dask.delayed(on("gpu")(str))(load) for load in loads])
        until_equal(lambda: list(model.executing().values()), [8], seconds=30)
        gate.set()
        assert {name.partition("-")[0] for name in client.gather(futures)} == {"wide"}


def test_a_restricted_call_keeps_one_key_for_one_result(client):
    def key(**options):
        return client.submit(round, 1.25, **{"workers": ["gpu"], "ndigits": 1} | options).key

    assert key() == key(priority=3) and key_split(key()) == "round"
    assert len({key(), key(ndigits=0), key(workers=["highmem"]), key(pure=False), key(pure=False)}) == 5
    assert key(key="mine") == "mine"
    (mapped,) = client.map(round, [1.25], key="prefix", workers=["gpu"])
    assert key_split(mapped.key) == "prefix"
