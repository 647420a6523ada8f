"""Scripts that follow each other on one real worker: their kept values, output, uploads and errors."""

import json
import sys

import pytest

from tests.support.dask_config import NO_SAMPLING

JOB = """
import logging, os, sys, uuid, warnings, daskstack

def weights():
    return "first"

@daskstack.per_worker
def network():
    print("loading", weights())
    return uuid.uuid4().hex

def infer(_):
    warnings.warn("few rows")
    logging.getLogger("ranker").warning("logged")
    print(os.fsdecode(b"odd \\xff"), file=sys.stderr)
    return network()

client = daskstack.connect("dev", "model")
if "forward" in sys.argv:
    client.forward_logging()
(value,) = set(client.gather(client.map(infer, range(4), pure=False)))
print(value)
"""
UPLOADING_JOB = """
import daskstack, helpers
client = daskstack.connect("dev", "model")
client.upload_file(helpers.__file__)
print(client.submit(lambda: helpers.load(), pure=False).result())
"""
HELPERS = "import uuid, daskstack\n@daskstack.per_worker\ndef load(): return {!r} + uuid.uuid4().hex"


@pytest.fixture(scope="module")
def stack(module_workspace):
    groups = {"cpu": {"memory": "1Gi", "threads": 2, "max": 1, "idle_timeout": "10m"}}
    module_workspace.up({"dask_config": NO_SAMPLING, "groups": groups, "models": {"model": {}}})
    (file := module_workspace.root / "outputs.json").write_text(json.dumps(module_workspace.outputs))
    module_workspace.variables["DASKSTACK_OUTPUTS"] = str(file)
    return module_workspace


def test_scripts_share_a_value_until_an_edit_and_each_sees_its_own_output(stack):
    first = stack.run(sys.executable, "-c", JOB, "forward")
    second = stack.run(sys.executable, "-c", JOB)
    edited = stack.run(sys.executable, "-c", JOB.replace("first", "second"))
    loading, value = first.stdout.splitlines()
    assert loading == "[cpu] loading first" and second.stdout.splitlines() == [value]
    assert edited.stdout.startswith("[cpu] loading second\n") and value not in edited.stdout
    assert [job.stderr.count("UserWarning: few rows") for job in (first, second, edited)] == [1, 1, 1]
    assert second.stderr.count("[cpu] logged\n") == second.stderr.count("[cpu] odd \\udcff\n") == 4
    log = stack.cli("logs", "dev", "model", "--tail", "10000").stdout
    assert "loading first" in log and "few rows" in log


def test_an_uploaded_module_keeps_its_value_until_it_is_edited_and_ends_with_its_job(stack, tmp_path):
    values = []
    for word in ("a", "a", "edited"):
        (tmp_path / "helpers.py").write_text(HELPERS.format(word))
        script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}){UPLOADING_JOB}"
        values.append(stack.run(sys.executable, "-c", script).stdout)
    assert values[0] == values[1] and values[2].startswith("edited")
    with stack.connect() as client, pytest.raises(ModuleNotFoundError, match="'helpers'.*local.packages"):
        client.submit(__import__, "helpers").result()


def test_a_task_that_only_the_scheduler_can_load_fails_and_its_worker_lives(stack, tmp_path, monkeypatch):
    (tmp_path / "lopsided.py").write_text("def task(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    with stack.connect() as client:
        client.run_on_scheduler(exec, f"import sys; sys.path.append({str(tmp_path)!r})")
        (held := client.submit(abs, -1)).result()
        holders = client.who_has(held)
        with pytest.raises(ModuleNotFoundError, match="'lopsided'.*the group 'cpu' of 'model'"):
            client.submit(__import__("lopsided").task).result()
        assert client.who_has(held) == holders
