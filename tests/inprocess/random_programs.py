"""Random programs over every kind of collection. Each value is twelve integers in three parts."""

import contextlib
import itertools
import operator
import random
from dataclasses import dataclass

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import xarray as xr

from daskstack import current_group, on

# For each step that has run a probe on a worker, the groups of those workers.
ran_on = {}
_runs = itertools.count()


class Probe:
    """The functions that one step gives to Dask. Each tells where it ran."""

    def __init__(self, name, salt):
        def note():
            # Through the module, since a copy of this closure is what runs.
            from tests.inprocess.random_programs import ran_on

            if group := current_group():
                ran_on.setdefault(name, set()).add(group)

        self.each = lambda value: note() or (value * 7 + salt) % 101
        self.pair = lambda one, other: note() or (one * 3 + other) % 101
        self.add = lambda one, other: note() or one + other
        self.same = lambda value: note() or value
        self.total = lambda value, axis=None, keepdims=False: note() or value.sum(axis, keepdims=keepdims)
        # xarray's `map_blocks` tells functions apart only by name.
        self.each.__name__ = f"each_{salt}"


def _start(number):
    return np.arange(12) * number % 13


def _series(part):
    return pd.Series(part, name="v", dtype="int64")


def _by_position(data):
    """Frames are added part by part, whatever their index."""
    return data.map_partitions(
        lambda part: part.reset_index(drop=True), meta=data._meta, clear_divisions=True
    )


def _shuffled(data, probe, method):
    rows = data.to_frame().assign(key=data % 3).shuffle("key", shuffle_method=method)
    return data + rows.map_partitions(probe.same, meta=rows._meta).v.sum()


def _joined(data, probe):
    rows = data.to_frame().assign(w=data.map_partitions(probe.each, meta=data._meta))
    return data + rows.merge(rows[rows.w > 20], on="v").w_x.sum()


def _indexed(data, probe):
    rows = data.to_frame().assign(key=data.map_partitions(probe.each, meta=data._meta))
    return data + rows.set_index(rows.key).v.max()


SOURCES = {
    "array": lambda number: da.from_array(_start(number), chunks=4),
    "bag": lambda number: db.from_sequence(_start(number).tolist(), npartitions=3),
    "delayed": lambda number: [dask.delayed(part) for part in np.split(_start(number), 3)],
    "xarray": lambda number: xr.DataArray(_start(number), dims="x").chunk(4),
    "frame": lambda number: dd.from_pandas(_series(_start(number)), 3),
}
MAPS = {
    "array": lambda data, function: data.map_blocks(function, dtype=int),
    "bag": db.Bag.map,
    "delayed": lambda data, function: [dask.delayed(function)(part) for part in data],
    "xarray": lambda data, function: xr.apply_ufunc(function, data, dask="parallelized", output_dtypes=[int]),
    "frame": lambda data, function: data.map_partitions(function, meta=data._meta),
}
# Each takes a value, another of its kind, and a probe.
STEPS = {
    "array": {
        "pair": lambda a, b, p: da.map_blocks(p.pair, a, b, dtype=int),
        "reverse": lambda a, b, p: a[::-1],
        "sum": lambda a, b, p: a + b.sum(split_every=2),
        "reduction": lambda a, b, p: a + da.reduction(b, p.total, p.total, dtype=int, split_every=2),
        "rechunk": lambda a, b, p: a.rechunk(5).rechunk(4),
        "p2p": lambda a, b, p: a.rechunk(5, method="p2p").rechunk(4),
        "concatenate": lambda a, b, p: da.concatenate([a[8:], b[:8]]),
        "overlap": lambda a, b, p: a.map_overlap(p.each, depth=1, boundary="reflect", dtype=int),
        "cumsum": lambda a, b, p: a.cumsum(axis=0) % 101,
        "outer": lambda a, b, p: (a[:, None] * b).max(axis=1) % 101,
        "optimize": lambda a, b, p: dask.optimize(a)[0],
        "whole": lambda a, b, p: da.from_delayed(dask.delayed(p.each)(a), (12,), int).rechunk(4),
    },
    "bag": {
        # Given one bag twice, Dask itself reads one iterator for both.
        "pair": lambda a, b, p: db.map(p.pair, a, b.map(int)),
        "zip": lambda a, b, p: db.zip(a, b.map(int)).starmap(p.pair),
        "sum": lambda a, b, p: a.map(operator.add, b.sum(split_every=2)),
        "fold": lambda a, b, p: a.map(operator.add, b.fold(p.add, split_every=2)),
        "count": lambda a, b, p: a.map(operator.add, b.filter(p.each).count()),
        "foldby": lambda a, b, p: a.map(operator.add, b.foldby(p.each, p.add, split_every=2).pluck(1).max()),
        "groupby": lambda a, b, p: a.map(operator.add, b.groupby(p.each, shuffle="tasks").count()),
        "distinct": lambda a, b, p: a.map(operator.add, db.concat([a, b]).distinct().count()),
        "accumulate": lambda a, b, p: a.accumulate(p.pair),
        "flatten": lambda a, b, p: a.map(lambda n: [n]).flatten(),
        "optimize": lambda a, b, p: dask.optimize(a)[0],
    },
    "delayed": {
        "pair": lambda a, b, p: list(map(dask.delayed(p.pair, pure=True), a, b)),
        "dict": lambda a, b, p: [dask.delayed({"x": part, "y": b})["x"] for part in a],
        "list": lambda a, b, p: list(dask.delayed(a[::-1], nout=3)),
        "sum": lambda a, b, p: [part + dask.delayed(sum)(b).max() for part in a],
        "attribute": lambda a, b, p: [part.T for part in a],
    },
    "xarray": {
        "pair": lambda a, b, p: xr.apply_ufunc(p.pair, a, b, dask="parallelized", output_dtypes=[int]),
        "map_blocks": lambda a, b, p: a.map_blocks(p.each, template=a),
        "sum": lambda a, b, p: a + b.sum(),
        "roll": lambda a, b, p: a.roll(x=4),
        "dataset": lambda a, b, p: xr.Dataset({"a": a, "b": b}).to_dataarray().max("variable"),
    },
    "frame": {
        "pair": lambda a, b, p: _by_position(a).map_partitions(
            p.pair, _by_position(b), meta=a._meta, align_dataframes=False
        ),
        "sum": lambda a, b, p: a + b.sum(split_every=2),
        "columns": lambda a, b, p: a.to_frame().assign(w=a * 2, u=1)[["w", "u"]].w.rename("v"),
        "filter": lambda a, b, p: a + b[b.map_partitions(p.each, meta=b._meta) > 30].count(),
        "groupby": lambda a, b, p: a + b.groupby(b % 3).sum().max(),
        "cumsum": lambda a, b, p: a.cumsum() % 101,
        "same parts": lambda a, b, p: a.repartition(npartitions=3),
        "tasks": lambda a, b, p: _shuffled(a, p, "tasks"),
        "p2p": lambda a, b, p: _shuffled(a, p, "p2p"),
        "merge": lambda a, b, p: _joined(a, p),
        "set_index": lambda a, b, p: _indexed(a, p),
    },
}
CONVERSIONS = {
    ("array", "delayed"): lambda data: list(data.to_delayed()),
    ("array", "frame"): lambda data: dd.from_dask_array(data, columns="v"),
    ("array", "xarray"): lambda data: xr.DataArray(data, dims="x"),
    ("bag", "delayed"): lambda data: [dask.delayed(np.array)(part) for part in data.to_delayed()],
    ("bag", "frame"): lambda data: data.to_dataframe(meta={"v": int}).v,
    ("delayed", "array"): lambda data: da.concatenate([da.from_delayed(part, (4,), int) for part in data]),
    ("delayed", "bag"): lambda data: db.from_delayed([part.tolist() for part in data]),
    ("delayed", "frame"): lambda data: dd.from_delayed(list(map(dask.delayed(_series), data)), ("v", int)),
    ("frame", "array"): lambda data: data.to_dask_array(lengths=(4, 4, 4)),
    ("frame", "bag"): lambda data: data.to_bag(),
    ("frame", "delayed"): lambda data: [part.to_numpy() for part in data.to_delayed()],
    ("xarray", "array"): lambda data: data.data,
}


@dataclass
class Step:
    kind: str
    action: str
    inputs: tuple[int, ...]
    # The blocks around it, from the outermost.
    blocks: tuple[str, ...]
    decorator: str | None = None

    @property
    def group(self):
        return self.decorator or (self.blocks[-1] if self.blocks else "cpu")


@dataclass
class Program:
    steps: list[Step]
    outputs: list[int]

    def __str__(self):
        return "\n".join(
            [*(f"{number}: {step}" for number, step in enumerate(self.steps)), str(self.outputs)]
        )

    def run(self, routed):
        """The outputs, and the groups that each step's probes ran on. The last step's blocks also compute."""
        values, opened, run = [], [], next(_runs)
        with contextlib.ExitStack() as closing:
            for number, step in enumerate(self.steps):
                blocks = step.blocks if routed else ()
                while tuple(group for group, _ in opened) != blocks[: len(opened)]:
                    opened.pop()[1].close()
                for group in blocks[len(opened) :]:
                    opened.append((group, closing.enter_context(contextlib.ExitStack())))
                    opened[-1][1].enter_context(on(group))
                values.append(_take(step, values, Probe((run, number), number), number + 2, routed))
            # Dask itself mixes the results up if frames are computed with others, or if kinds alternate.
            outputs = sorted((self.steps[number].kind, number) for number in self.outputs)
            results = [
                *dask.compute(*(values[number] for kind, number in outputs if kind == "frame")),
                *dask.compute(*(values[number] for kind, number in outputs if kind != "frame")),
            ]
        places = {number: groups for (one, number), groups in list(ran_on.items()) if one == run}
        return [np.hstack(list(result)).tolist() for result in results], places


def _take(step, values, probe, number, routed):
    inputs = [values[one] for one in step.inputs]
    if step.action == "source":
        return SOURCES[step.kind](number)
    if step.action == "map":
        return MAPS[step.kind](
            *inputs, on(step.decorator)(probe.each) if routed and step.decorator else probe.each
        )
    if step.action == "persist":
        # A block refuses to compute if it has defined nothing.
        mapped = MAPS[step.kind](*inputs, probe.each)
        return list(dask.persist(*mapped)) if step.kind == "delayed" else mapped.persist()
    if step.action.startswith("from "):
        return CONVERSIONS[step.action.removeprefix("from "), step.kind](*inputs)
    return STEPS[step.kind][step.action](*inputs, probe)


def random_program(seed):
    dice, steps = random.Random(seed), []
    # Half of the programs are in blocks throughout, so that none of their tasks belongs on the default group.
    groups = ["gpu", "highmem"]
    least = dice.randrange(2)
    blocks = tuple(dice.choices(groups, k=least))

    def add(kind, action, *inputs):
        nonlocal blocks
        if dice.random() < 0.45:
            blocks = blocks[: dice.randint(0, len(blocks))]
            blocks += tuple(dice.choices(groups, k=max(dice.randrange(2), least - len(blocks))))
        decorator = dice.choice([None, None, *groups]) if action == "map" else None
        steps.append(Step(kind, action, inputs, blocks, decorator))
        return len(steps) - 1

    last = add(dice.choice(list(SOURCES)), "source")
    for _ in range(dice.randint(4, 9)):
        source = last if dice.random() < 0.8 else dice.randrange(len(steps))
        kind, choice = steps[source].kind, dice.random()
        if choice < 0.3:
            # Dask itself cannot run a P2P shuffle in a bag's graph.
            has_p2p = any(step.action in ("p2p", "merge", "set_index") for step in steps)
            kinds = [to for one, to in CONVERSIONS if one == kind and not (has_p2p and to == "bag")]
            last = add(dice.choice(kinds), f"from {kind}", source)
        elif choice < 0.55:
            last = add(kind, "map" if choice < 0.49 else "persist", source)
        else:
            other = dice.choice([number for number, step in enumerate(steps) if step.kind == kind])
            last = add(kind, dice.choice(list(STEPS[kind])), source, other)
    last = add(steps[last].kind, "map", last)
    return Program(steps, [last, *dice.sample(range(last), dice.randrange(3))])
