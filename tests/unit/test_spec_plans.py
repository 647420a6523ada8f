"""What a stack file says is what its pods get: settings, names, threads, memory and Dask's config."""

import re

import dask.config
import dask.utils
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskstack.plan import StackPlan, commands
from daskstack.plan.kubernetes.manifests import Manifests
from daskstack.plan.kubernetes.names import label_value, object_name
from daskstack.plan.kubernetes.pod_spec import Mounts
from daskstack.spec import PodSettings, StackSpec
from daskstack.spec.pod_settings import nearest
from tests.unit.stack_files import in_empty_folder, load  # noqa: F401

DNS_LABEL = re.compile(r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?")
LEVELS = ("stack", "model", "group", "override")
# For each key, a value that tells the levels apart.
SETTINGS = {
    "entrypoint": lambda level: [level],
    "image": lambda level: level,
    "image_pull_policy": dict(zip(LEVELS, ["Always", "Never", "IfNotPresent", "Always"], strict=True)).get,
    "image_pull_secrets": lambda level: [level],
    "env": lambda level: {"SHARED": level, level: "1"},
    "dask_config": lambda level: {"a": {"shared": level, level: 1}},
    "node_selector": lambda level: {"shared": level, level: "1"},
    "tolerations": lambda level: [{"key": level}],
    "volumes": lambda level: {name: {"claim": level, "mount_path": f"/{name}"} for name in ("shared", level)},
    "labels": lambda level: {"shared": level, level: "1"},
    "annotations": lambda level: {"shared": level, level: "1"},
    "service_account": lambda level: level,
    "worker_args": lambda level: ["--preload", level],
}


def plan_group(stack=(), model=(), group=(), override=()):
    models = {"m": dict(model, groups={"g": dict(override)})}
    spec = StackSpec.model_validate(dict(stack, groups={"g": dict(group)}, models=models))
    plan = StackPlan("dev", "dev", spec)
    return plan, plan.groups("m", spec.models["m"])[0]


def worker_container(**group):
    plan, unit = plan_group(group=group)
    return Manifests(plan).group(unit, Mounts("code", "tls"))["spec"]["template"]["spec"]["containers"][0]


def argument(container, flag):
    return container["args"][container["args"].index(flag) + 1]


@pytest.mark.parametrize("key", PodSettings.model_fields)
def test_the_nearest_level_wins_whichever_levels_speak(key):
    for mask in range(1, 2 ** len(LEVELS)):
        written = {level: {key: SETTINGS[key](level)} for bit, level in enumerate(LEVELS) if mask >> bit & 1}
        values = [getattr(PodSettings(**keys), key) for keys in written.values()]
        expected = values[-1]
        if isinstance(expected, dict):
            expected = {name: entry for value in values for name, entry in value.items()}
        assert getattr(plan_group(**written)[1].settings, key) == expected, list(written)


def test_an_empty_list_clears_and_an_empty_key_says_nothing():
    stack = {"tolerations": [{"key": "a"}], "image": "stack"}
    settings = plan_group(stack, override={"tolerations": [], "image": None})[1].settings
    assert (settings.tolerations, settings.image) == ([], "stack")


def test_an_override_may_return_to_a_default():
    shape = plan_group(group={"gpus": 1, "min": 1, "cpu": 4}, override={"gpus": 0, "min": 0})[1].shape
    assert (shape.gpus, shape.min, shape.cores) == (0, 0, 4)


@pytest.mark.parametrize(
    ("group", "threads"),
    [
        ({"cpu": "500m"}, "1"),
        ({"cpu": 1.5}, "1"),
        ({"cpu": 8}, "8"),
        ({"cpu": 8, "threads": 1}, "1"),
        ({}, "1"),
    ],
)
def test_the_thread_count_is_whole_and_never_the_nodes(group, threads):
    assert argument(worker_container(**group), "--nthreads") == threads


@pytest.mark.parametrize(
    ("memory", "quantity", "size"),
    [("4G", "4G", 4e9), ("4GB", "4G", 4e9), ("4Gi", "4Gi", 2**32), ("4 GiB", "4Gi", 2**32)],
)
def test_pod_and_dask_limits_come_from_one_byte_count(memory, quantity, size):
    container = worker_container(memory=memory)
    assert {amounts["memory"] for amounts in container["resources"].values()} == {quantity}
    assert dask.utils.parse_bytes(argument(container, "--memory-limit")) == size
    assert argument(container, "--resources") == f"MEMORY={size:.0f}"


def test_long_names_that_differ_at_the_end_give_valid_and_distinct_objects():
    stem = "compute_time.series_forecasting.with_a_very.long_name_for.the_model_v"
    spec = StackSpec(groups={"high_mem": {}}, models={f"{stem}1": {}, f"{stem}2": {}})
    plan = StackPlan("prod", "prod", spec)
    manifests, mounts = Manifests(plan), Mounts("code", "tls")
    objects = []
    for name, model in spec.models.items():
        assert len(name) == 70
        objects.append(manifests.scheduler(plan.scheduler(name, model), mounts))
        objects += [manifests.group(group, mounts) for group in plan.groups(name, model)]
    names = {one["metadata"]["name"] for one in objects}
    assert len(names) == 4 and all(map(DNS_LABEL.fullmatch, names))
    assert all(len(value) <= 63 for one in objects for value in one["metadata"]["labels"].values())


@pytest.mark.parametrize(
    ("parts", "role", "name"),
    [
        (("prod",), "controller", "prod-controller"),
        (("prod", "prophet"), "scheduler", "prod-prophet-scheduler"),
        (("prod", "gluonts", "gpu"), "worker", "prod-gluonts-gpu-worker"),
        (("prod", "my-model"), "scheduler", "prod-my-model-fae4ab36-scheduler"),
        (("prod", "My_Model.v2", "high-mem"), "worker", "prod-my-model-v2-high-mem-8f3ef7b6-worker"),
        (("2026", "m"), "", "d2026-m-760cd44a"),
        (("prod", "20260101"), "scheduler", "prod-20260101-08108595-scheduler"),
        (
            ("prod", "compute-times-series-prophet-with-holidays"),
            "scheduler",
            "prod-comp-phet-with-holidays-b6b6e992-scheduler",
        ),
    ],
)
def test_these_names_never_change_since_that_would_replace_deployed_objects(parts, role, name):
    assert object_name(*parts, role=role) == name


names = st.builds(
    "{}{}{}".format,
    st.sampled_from(["a", "A", "1", "a" * 60]),
    st.text("aB1-_.", max_size=3),
    st.sampled_from(["", "a" * 60]),
)


@given(st.sets(st.lists(names, min_size=1, max_size=3).map(tuple), min_size=2, max_size=8))
def test_distinct_parts_give_distinct_valid_names(tuples):
    # Also the parts that spell another's result.
    tuples |= {tuple(object_name(*parts).split("-")) for parts in tuples}
    results = {object_name(*parts, role="scheduler") for parts in tuples}
    assert len(results) == len(tuples)
    assert all(map(DNS_LABEL.fullmatch, results))


@given(names)
def test_any_name_gives_a_valid_label(name):
    assert re.fullmatch(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", label_value(name))


def as_dask_reads(config):
    return dask.config.collect_env(commands.config_variables(config))


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("distributed.worker.memory.target", "0.80", 0.8),
        ("distributed.worker.memory.spill", "false", False),
        ("distributed.scheduler.worker-ttl", "null", None),
        ("distributed.scheduler.allowed_failures", "10", 10),
        ("array.chunk-size", "1e8", 1e8),
        ("distributed.comm.timeouts.connect", "60s", "60s"),
        ("temporary-directory", '"123"', "123"),
        ("temporary-directory", '"None"', "None"),
        ("temporary-directory", "/it's/$HOME", "/it's/$HOME"),
        ("distributed.worker.preload", "[a.b, c]", ["a.b", "c"]),
        ("distributed.nanny.environ.MY_VAR", "x", "x"),
        ("distributed.worker.resources", "{GPU: 1, Big_Disk: 2}", {"GPU": 1, "Big_Disk": 2}),
        ("distributed.worker.resources", "{disk: 1, GPU: 1}", {"disk": 1, "GPU": 1}),
        ("distributed.scheduler.default_task_durations", "{a-b: 1s, c_d: 2s}", {"a-b": "1s", "c_d": "2s"}),
        ("logging", "{distributed.worker: debug}", {"distributed.worker": "debug"}),
        ("distributed.logging", "{distributed.worker: debug}", {"distributed.worker": "debug"}),
    ],
)
def test_dask_reads_back_what_the_file_says(key, written, value):
    read = dask.config.get(key, config=as_dask_reads(load(f"dask_config:\n  {key}: {written}").dask_config))
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize(
    ("farther", "nearer", "expected"),
    [
        ({"a": None}, {"a.B": 1}, {"a": {"B": 1}}),
        ({"a.b": 1}, {"a": None}, {"a": None}),
        ({"a.b": 1}, {"a": {}}, {"a": {"b": 1}}),
        ({"logging": {"x": "info"}}, {"logging.x.y": "debug"}, {"logging": {"x": "info", "x.y": "debug"}}),
    ],
)
def test_levels_of_dask_config_merge_into_something_that_dask_can_read(farther, nearer, expected):
    settings = nearest(PodSettings(dask_config=farther), PodSettings(dask_config=nearer))
    assert as_dask_reads(settings.dask_config) == expected
