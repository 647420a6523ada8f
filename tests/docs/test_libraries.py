"""The recipes of the libraries page, from zero workers, on the default group and inside `on("gpu")`."""

import functools
import re
import socket
import subprocess
from pathlib import Path

import dask
import httpx
import pytest
import yaml

import daskstack
from tests.docs.pages import LIBRARIES, blocks
from tests.support.dask_config import NO_SAMPLING
from tests.support.tasks import by_value, running, status
from tests.support.waiting import until, until_equal

ON_GPU = ', daskstack.on("gpu"):'
# By a word that only its recipe has, a task that does the recipe's work.
RECIPES = {
    "xgboost": "fn",
    "lightgbm": "train_part",
    "joblib": "batch_of__fit_and_score_1_calls",
    "dask_ml": "sgdclassifier-fit-score",
    "optuna": "run_trial",
    "per_worker": "predict",
}
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "false",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_API_KEY": "",
}


def recipe(word, group):
    (text,) = (block.text for block in blocks(LIBRARIES, "python") if word in block.text)
    assert text.count(ON_GPU) == 1
    return text if group == "gpu" else text.replace(ON_GPU, ":")


@pytest.fixture(scope="module")
def prefect_settings(tmp_path_factory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    return OFFLINE | {
        "PREFECT_HOME": str(tmp_path_factory.mktemp("prefect")),
        "PREFECT_SERVER_API_PORT": port,
        "PREFECT_API_URL": f"http://127.0.0.1:{port}/api",
    }


@pytest.fixture(scope="module")
def stack(module_workspace, prefect_settings):
    declared = yaml.safe_load(blocks(LIBRARIES, "yaml")[0].text)
    for group in declared["groups"].values():
        # The tests see who ran what, so only they send workers away.
        group |= {"idle_timeout": "1h", "dask_config": NO_SAMPLING}
    # Prefect needs an older dateutil than the other tests have, so its model has an environment of its own.
    flows = declared["models"]["flows"]
    pins = Path(__file__).with_name("prefect.txt").read_text().splitlines()
    flows["local"]["packages"] += [line for line in pins if not line.startswith("#")]
    flows["env"] = prefect_settings
    module_workspace.up(declared)
    return module_workspace


@pytest.fixture(scope="module")
def watcher(stack):
    with stack.connect("example", set_as_default=False) as client:
        yield client


@pytest.fixture
def run(stack, watcher, monkeypatch):
    """Runs a script in this process, which imports each library only once. Returns the tasks by worker."""
    for group in running(watcher):
        watcher.cluster.scale(0, group)
    until_equal(watcher.nthreads, {})
    watcher.cluster.close()
    monkeypatch.setattr(
        daskstack, "connect", functools.partial(daskstack.connect, outputs=stack.outputs, code=False)
    )

    def run_script(text):
        # Left to itself, xgboost's tracker listens on the machine's outer address.
        with dask.config.set({"xgboost.scheduler_address": "127.0.0.1"}):
            exec(text, {"__name__": "__main__"})
        return list(watcher.run(take_tasks).values())

    return run_script


@by_value
def take_tasks(dask_worker):
    from dask.utils import key_split

    log = list(dask_worker.state.log)
    dask_worker.state.log.clear()
    return dask_worker.name.partition("-")[0], {key_split(one[0]) for one in log if one[1] == "compute-task"}


@pytest.mark.filterwarnings("ignore:Use `coll_cfg`", "ignore:Parameter n_jobs", "ignore:DaskStorage is")
@pytest.mark.parametrize("word", RECIPES)
def test_a_recipe_runs_on_its_group_alone(word, run):
    # The workers of the first run are still up in the second, for a library to pick by mistake.
    for group in ("cpu", "gpu"):
        text = recipe(word, group)
        workers = run(text)
        assert {name for name, tasks in workers if tasks} == {group}
        working = sum(any(task.startswith(RECIPES[word]) for task in tasks) for _, tasks in workers)
        assert working >= (2 if "reserve(2)" in text else 1), workers


def test_every_recipe_but_pytorchs_is_run():
    run_here = {recipe(word, "gpu") for word in (*RECIPES, "prefect")}
    (left,) = {block.text for block in blocks(LIBRARIES, "python")} - run_here
    assert "import torch" in left
    compile(left, "pytorch", "exec")


@pytest.fixture
def prefect_python(stack, prefect_settings, tmp_path):
    """That of the model's environment, with a Prefect server running."""
    (program,) = stack.root.glob(".daskstack/**/bin/prefect")
    command = [program, "server", "start", "--host", "127.0.0.1", "--no-services"]
    log = tmp_path / "server.log"

    def answers():
        assert server.poll() is None, log.read_text()
        try:
            return httpx.get(f"{prefect_settings['PREFECT_API_URL']}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with (
        log.open("w") as output,
        subprocess.Popen(command, env=prefect_settings, cwd=tmp_path, stdout=output, stderr=output) as server,
    ):
        try:
            until(answers, "Prefect's server", 240)
            yield program.with_name("python")
        finally:
            server.kill()


def test_prefect(stack, prefect_python, prefect_settings):
    stack.cli("outputs", "dev", "--output", outputs := stack.root / "outputs.json")
    decorated = recipe("prefect", "cpu").replace("@task\n", '@task\n@daskstack.on("gpu")\n')
    script = "\n".join([recipe("prefect", "gpu"), decorated, recipe("prefect", "cpu")])
    assert not any(group["running"] for group in status(stack)["flows"]["groups"].values())
    variables = {"DASKSTACK_OUTPUTS": str(outputs), "PYTHONPATH": str(Path(daskstack.__file__).parents[1])}
    result = stack.run(prefect_python, "-c", script, **prefect_settings | variables)
    printed = re.findall(r"^\[\(.*", result.stdout, re.M)
    assert printed == [str([(n, group) for n in (10, 20, 30)]) for group in ("gpu", "gpu", "cpu")]
    assert "Traceback" not in result.stderr
