"""Data frames in `with on(...)`, which Dask plans only after the block has ended."""

import contextlib

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import futures_of, wait

import daskstack
from daskstack import current_group, on
from tests.inprocess.model import CPU, GPU, HIGHMEM, Model
from tests.support import tasks

TABLE = pd.DataFrame({"a": np.arange(40) * 7 % 5, "b": np.arange(40) * 13 % 41, "c": np.arange(40) / 4})
PLACES = []


@pytest.fixture(scope="module")
def connected():
    with Model({"cpu": CPU | {"max": 1}, "gpu": GPU | {"max": 1}, "highmem": HIGHMEM | {"max": 1}}) as model:
        yield model.connect()


@pytest.fixture
def client(connected):
    PLACES.clear()
    with dask.config.set(scheduler=connected):
        yield connected


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    dd.from_pandas(TABLE, 4).to_parquet(path := tmp_path_factory.mktemp("table"), compute=False).compute(
        scheduler="sync"
    )
    return path


def noted(part):
    PLACES.append(current_group())
    return part


def note(frame):
    return frame.map_partitions(noted, meta=frame._meta)


def changed_in_place(frame):
    frame = frame.copy()
    frame["d"] = frame.a + 1
    frame.columns = list("wxyz")
    return frame


# Each is in two halves, so that a block can begin or end between them.
PIPELINES = {
    "columns": (lambda rows: rows[rows.a > 1], lambda rows, _: rows[["c", "b"]]),
    "assign": (lambda rows: rows.b * 2, lambda new, rows: rows.assign(new=new)),
    "in place": (changed_in_place, lambda rows, _: rows.z + rows.x.sum()),
    "group by a column": (lambda rows: rows.a, lambda key, rows: rows.groupby(key).sum()),
    "index by a column": (lambda rows: rows.b, lambda key, rows: rows.set_index(key)),
    "two levels": (lambda rows: rows.groupby("a").agg({"b": ["min", "max"]}), lambda rows, _: rows["b"]),
    "head of a sort": (lambda rows: rows.sort_values("b"), lambda rows, _: rows.head(15, compute=False)),
    "merge": (lambda rows: rows[["b", "c"]], lambda right, rows: rows.merge(right, on="b").sort_values("b")),
    "array": (lambda rows: rows[["a", "b"]], lambda rows, _: dd.from_dask_array(rows.values, ["a", "b"])),
}


@pytest.mark.parametrize("halves", ["first", "second", "both"])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_block_may_begin_or_end_anywhere_in_a_pipeline(client, folder, name, halves):
    def block(half):
        return on("gpu") if halves in (half, "both") else contextlib.nullcontext()

    first, second = PIPELINES[name]
    expected = second(first(rows := dd.read_parquet(folder)), rows).compute()
    with daskstack.report(client) as report:
        with block("first"):
            middle = first(rows := dd.read_parquet(folder))
        with block("second"):
            result = second(middle, rows).compute()
    assert result.to_csv() == expected.to_csv()
    assert "gpu" in report.groups and (halves != "both" or "cpu" not in report.groups)


@pytest.mark.parametrize("chosen", ["inside", "outside"])
def test_only_the_chosen_columns_are_read(chosen):
    def read(part, columns=None):
        asked.append(columns)
        return TABLE[columns or TABLE.columns]

    asked = []
    with on("gpu"):
        rows = dd.from_map(read, [chosen] * 2, meta=TABLE)
        inside = rows[["b"]]
    assert (inside if chosen == "inside" else rows[["b"]]).compute(scheduler="sync").shape == (80, 1)
    assert asked == [["b"], ["b"]]


def test_what_dask_computes_to_plan_a_sort_runs_on_the_group_too(client):
    with on("gpu"):
        rows = note(dd.from_pandas(TABLE + 1000, 4)).set_index("b")
    assert list(rows[["a"]].compute().index) == sorted(TABLE.b + 1000)
    assert PLACES == ["gpu"] * 8


@pytest.mark.filterwarnings("ignore:Running on a single-machine")
def test_a_block_can_repartition_by_size():
    """Without a cluster: in one process, Dask's client and scheduler would deadlock over this plan."""
    with dask.config.set(scheduler="sync"), on("gpu"):
        rows = note(dd.from_pandas(TABLE, 4))
        assert rows.repartition(partition_size=200).compute().equals(TABLE)
        with on("highmem"):
            smaller = rows.repartition(partition_size=100)
    assert smaller.compute(scheduler="sync").equals(TABLE)


@pytest.mark.parametrize("is_inside", [True, False])
def test_an_array_can_become_a_column_of_a_routed_frame(client, is_inside):
    with on("gpu"):
        rows = note(dd.from_pandas(TABLE, 4))
    with on("gpu") if is_inside else contextlib.nullcontext():
        rows["score"] = rows.b.values * 2
    assert rows.compute().equals(TABLE.assign(score=TABLE.b * 2))
    assert set(PLACES) == {"gpu"}


@pytest.mark.parametrize("before", [None, "highmem"])
def test_a_later_step_that_changes_nothing_leaves_each_earlier_one_on_its_group(client, before):
    """Here that is Dask's joining of the result's only part."""
    with on(before) if before else contextlib.nullcontext():
        rows = note(dd.from_pandas(TABLE + 2000, 2))
    with on("gpu"):
        totals = note(rows.groupby("a").b.sum())
    assert totals.compute().sum() == (TABLE.b + 2000).sum()
    assert [before or "cpu"] * 2 + ["gpu"] == PLACES


def test_a_step_runs_once_however_many_groups_use_it_and_once_on_each_that_defines_it(client):
    rows = note(dd.from_pandas(TABLE, 2))
    with on("gpu"):
        on_gpu = note(rows)
    with on("highmem"):
        on_highmem = note(rows)
    totals = dask.compute(rows.b.sum(), on_gpu.a.sum(), on_gpu.c.sum(), on_highmem.a.sum())
    assert totals == (TABLE.b.sum(), TABLE.a.sum(), TABLE.c.sum(), TABLE.a.sum())
    assert sorted(PLACES) == ["cpu", "cpu", "gpu", "gpu", "highmem", "highmem"]


def test_columns_that_a_block_persists_lie_on_its_group_in_order(client, folder):
    rows = dd.read_parquet(folder)
    with on("gpu"):
        wait(kept := client.persist(rows[["a", "b"]]))
    holders = {address for some in client.who_has(futures_of(kept)).values() for address in some}
    assert holders == set(tasks.instances(client, "gpu"))
    assert pd.concat(client.gather(futures_of(kept))).equals(TABLE[["a", "b"]])


@pytest.mark.filterwarnings("ignore:Computing mixed collections")
def test_the_head_of_a_routed_frame_can_be_computed_with_an_array(client):
    """Dask takes any task that nothing uses for a result here."""
    with on("gpu"):
        head = note(dd.from_pandas(TABLE, 4)).head(3, compute=False)
    rows, total = dask.compute(head, da.ones(3).sum())
    assert rows.equals(TABLE.head(3)) and total == 3
