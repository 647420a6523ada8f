"""A module that is missing is named, with the image that lacks it and what to do."""

import importlib

import pytest

import daskstack
from tests.inprocess.model import CPU, Model


class Foreign:
    """Unpickles only where a module is installed."""

    def __reduce__(self):
        return importlib.import_module, ("absent_library",)


@pytest.fixture(scope="module")
def model():
    with Model({"cpu": CPU}) as model:
        yield model


@pytest.fixture
def image(monkeypatch):
    monkeypatch.setenv("DASKSTACK_IMAGE", "registry/ranker:2")


def test_a_tasks_error_names_the_image_and_keeps_its_class(model, image):
    error = model.connect().submit(importlib.import_module, "absent_library").exception()
    assert type(error) is ModuleNotFoundError and error.name == "absent_library"
    assert str(error) == (
        "No module named 'absent_library'. The image registry/ranker:2, which runs the group 'cpu', "
        "lacks it. Install it in that image. If it is your own module, name it with `connect(code=...)`."
    )


def test_a_graph_that_the_scheduler_cannot_load_names_the_module(model, image):
    error = model.connect().submit(repr, Foreign(), key="foreign").exception()
    assert isinstance(error, ModuleNotFoundError) and isinstance(error, RuntimeError)
    assert "'absent_library'. The image registry/ranker:2, which runs the scheduler, lacks it" in str(error)


def test_without_an_image_a_call_by_name_is_told_of_the_local_packages(model):
    with daskstack.model("dev", "model", outputs=model.outputs) as handle:
        error = handle.submit("absent_library:f").exception()
    assert all(part in error.summary for part in ("'absent_library'", "`local.packages`", "model(code=...)"))
