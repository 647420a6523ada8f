"""What `connect`, `model` and `on` do to the process that uses them. Each job is a process of its own."""

import json
import subprocess
import sys
import textwrap

import pytest

import daskstack
from tests.inprocess.model import CPU, GPU, Model
from tests.support.waiting import until


@pytest.fixture(scope="module")
def model():
    with Model({"cpu": CPU, "gpu": GPU}) as model:
        yield model


@pytest.fixture
def job(model, tmp_path, monkeypatch):
    (outputs := tmp_path / "outputs.json").write_text(json.dumps(model.outputs))
    monkeypatch.setenv("DASKSTACK_OUTPUTS", str(outputs))

    def run(source):
        command = [sys.executable, "-c", "import daskstack\n" + textwrap.dedent(source)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return run


def test_calls_by_name_work_in_a_forked_child_and_go_on_in_its_parent(job, tmp_path):
    printed = job(f"""
        import gc, os, signal

        inherited = daskstack.model("dev", "model")
        print(inherited.submit("builtins:abs", -1).result(), flush=True)
        os.mkfifo(pipe := {str(tmp_path / "pipe")!r})
        pending = inherited.submit("os:open", pipe, os.O_RDONLY, group="gpu")
        if (child := os.fork()) == 0:
            signal.alarm(30)
            for handle in (inherited, daskstack.model("dev", "model")):
                print(len(handle.submit("builtins:bytes", bytes(20 * 2**20)).result()) >> 20, flush=True)
            try:
                pending.result()
            except daskstack.ConnectError as error:
                print(error, flush=True)
            inherited.close()
            del inherited, handle, pending
            gc.collect()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        os.open(pipe, os.O_WRONLY)
        print(pending.result(30) > 0, inherited.submit("builtins:abs", -2).result(30))
    """)
    refusal = "This call was made before a fork, so only the parent gets its result. Call again."
    assert printed == ["1", "20", "20", refusal, "True 2"]


def test_a_ref_is_its_own_processs_and_goes_with_it(model, job):
    printed = job("""
        import os

        handle = daskstack.model("dev", "model")
        ref = handle.defer("operator:neg", 1).wait()
        if os.fork() == 0:
            for use in (ref.result, lambda: handle.submit("builtins:abs", ref)):
                try:
                    use()
                except daskstack.RefError as error:
                    print(str(error).partition(" was ")[2], flush=True)
            ref.release()
            os._exit(0)
        os.wait()
        print(ref.result(30), flush=True)
        os._exit(0)
    """)
    assert printed == [*["made before a fork, so only the parent can use it."] * 2, "-1"]
    until(lambda: not model.scheduler.tasks, "the Ref's release")


def test_a_call_outlives_its_handle(model):
    assert daskstack.model("dev", "model", outputs=model.outputs).submit("builtins:abs", -1).result() == 1


@pytest.mark.parametrize(
    "options", [{"resources": {"GPU": "one"}}, {"resources": {"GPU": -1}}, {"group": ["gpu"]}]
)
def test_a_call_with_a_malformed_route_is_refused_before_it_is_sent(model, options):
    with pytest.raises(daskstack.RoutingError):
        daskstack.model("dev", "model", outputs=model.outputs).submit("builtins:abs", -1, **options)


def test_submit_and_map_leave_dask_unpatched_so_they_work_where_a_block_cannot(job):
    printed = job("""
        import importlib, distributed

        tokenizing = importlib.import_module("dask.tokenize")
        before = tokenizing._tokenize, distributed.Client.submit
        with daskstack.connect() as client:
            futures = [client.submit(abs, -1), *client.map(abs, [-2], workers=["gpu"])]
            print(client.gather([*futures, client.submit(abs, -3, resources={"GPU": 1})]))
        print(before == (tokenizing._tokenize, distributed.Client.submit))
        del tokenizing._tokenize
        try:
            daskstack.on("gpu").__enter__()
        except daskstack.RoutingError as error:
            print(str(error).rpartition(". ")[2])
    """)
    assert printed == ["[1, 2, 3]", "True", "Decorate the function with @on(...)."]


def test_data_frames_may_be_imported_inside_a_block(job):
    printed = job("""
        import sys

        with daskstack.on("gpu"):
            assert "dask.dataframe" not in sys.modules
            import dask.dataframe as dd
            print(dd.from_dict({"a": [1]}, npartitions=1).npartitions == 1)
        print("left the block")
    """)
    assert printed == ["True", "left the block"]
