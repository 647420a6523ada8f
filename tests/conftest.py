import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from daskstack.deploy.pulumi_stack import find_pulumi
from tests.support.edited_code import EditedCode
from tests.support.workspace import LocalWorkspace

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would every process that a test interrupts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps Python's garbage collector from walking all that the test modules import, now and later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _sealed_off(tmp_path_factory):
    """No test sees the developer's Pulumi login, cluster or cloud account, or calls home."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            is_ours = name.startswith("DASKSTACK_") and not name.startswith("DASKSTACK_TEST")
            if is_ours or name.startswith(("PULUMI_", "DASK_", "AWS_", "GOOGLE_", "KUBERNETES_")):
                patch.delenv(name)
        patch.setenv("PULUMI_HOME", str(tmp_path_factory.mktemp("pulumi-home")))
        patch.setenv("PULUMI_SKIP_UPDATE_CHECK", "true")
        patch.setenv("PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION", "true")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_GCE_CHECK", "true")
        patch.setenv("KUBECONFIG", "/nonexistent/kubeconfig")
        yield


@pytest.fixture(scope="session", autouse=True)
def _quick_processes():
    """The tests start hundreds of processes, so each one's start counts."""
    with pytest.MonkeyPatch.context() as patch:
        # Python compiles only what is imported, and only once.
        patch.setenv("UV_COMPILE_BYTECODE", "0")
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        # OpenBLAS's threads spin when numpy is imported.
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        # Pulumi collects garbage less often.
        patch.setenv("GOGC", "400")
        yield


@pytest.fixture(scope="session")
def workspace_type():
    return LocalWorkspace


@pytest.fixture(scope="session")
def pulumi_cli():
    return find_pulumi()


@pytest.fixture
def workspace(tmp_path, pulumi_cli, workspace_type):
    with workspace_type(tmp_path / "project") as project:
        yield project


@pytest.fixture
def code(stack, tmp_path):
    """A user's project, whose jobs connect to the test module's `stack`."""
    with EditedCode(stack, tmp_path / "code") as project:
        yield project


@pytest.fixture(scope="module")
def module_workspace(tmp_path_factory, pulumi_cli, workspace_type):
    with workspace_type(tmp_path_factory.mktemp("module") / "project") as project:
        yield project
