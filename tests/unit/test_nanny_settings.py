"""Settings that only a nanny reads."""

import pytest

from tests.gke.stacks import warnings_of
from tests.unit.test_entrypoints import stack

ENVIRON = {"dask_config": {"distributed": {"nanny": {"environ": {"A": "1"}}}}}
TERMINATE = "distributed.worker.memory.terminate"
TEMPLATE = {"containers": [{"args": ["dask", "worker", "--preload-nanny", "setup"]}]}


@pytest.mark.parametrize(
    ("data", "place", "advice"),
    [
        (stack(**ENVIRON, models={"a": {}, "b": {}}), "dask_config", "under env"),
        (stack(**ENVIRON, target="local"), "dask_config", "under env"),
        (
            stack({"dask_config": {"distributed.nanny.pre_spawn_environ.A": 1}}),
            "groups.work.dask_config",
            "under env",
        ),
        (stack(model={"dask_config": {TERMINATE: 0.9}}), "models.model.dask_config", "its group's memory"),
        (
            stack(model={"groups": {"work": {"worker_args": ["--preload-nanny=setup"]}}}),
            "models.model.groups.work.worker_args",
            "Use --preload",
        ),
        (stack({"pod_template": TEMPLATE}), "groups.work.pod_template", "Use --preload"),
    ],
)
def test_each_is_warned_of_once_where_it_is_written(data, place, advice):
    (warning,) = warnings_of(data)
    assert warning.startswith(f"{place}: only a nanny reads") and advice in warning


@pytest.mark.parametrize(
    "data",
    [
        stack({"worker": "cuda", "gpus": 1, "worker_args": ["--preload-nanny", "setup"]}, **ENVIRON),
        stack(dask_config={TERMINATE: False}),
        stack({"worker_args": []}, worker_args=["--preload-nanny", "setup"]),
    ],
)
def test_one_that_is_read_or_not_in_force_is_not_warned_of(data):
    assert warnings_of(data) == []
