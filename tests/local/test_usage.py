"""Usage on real processes: jobs of each kind, a controller that is away, and a model's removal."""

import json
import time

import pytest

from daskstack.runtime.identity import own_identity
from daskstack.runtime.transport.controller_client import ask_status
from daskstack.runtime.transport.discovery import find_stacks
from tests.support.waiting import has_ended, until, until_equal

PLAIN_CLIENT = """
import time
from distributed import Client

with Client() as client:
    client.submit(time.sleep, 0.5).result()
"""


def test_usage_adds_up_by_job_and_user_and_outlives_the_controller_and_the_model(workspace):
    groups = {"gpu": {"gpus": 2, "threads": 1, "max": 1, "idle_timeout": "10m"}}
    workspace.up({"groups": groups, "models": {"ranker": {}, "other": {}}})
    (outputs,), me = find_stacks("dev", workspace.outputs), own_identity()
    (workspace.root / "outputs.json").write_text(json.dumps(workspace.outputs))
    (workspace.root / "plain.py").write_text(PLAIN_CLIENT)

    def cli(line, **variables):
        return workspace.cli(*line.split(), DASKSTACK_OUTPUTS="outputs.json", **variables).stdout

    def usage(by):
        return json.loads(cli(f"usage dev --since 2h --by {by} --json"))

    def counter():
        return ask_status(outputs).models["ranker"].groups["gpu"].worker_seconds

    keeper, controller = sorted(workspace.processes(), key=lambda one: "keeper" not in one.cmdline())
    not_yet = time.time()
    with workspace.connect("ranker") as client:
        joined = client.submit(time.time).result()
        client.submit(lambda: len(b"x" * 200 * 2**20)).result()
        (worker,) = workspace.processes("gpu")
        (listed,) = json.loads(cli("jobs dev --json"))
        assert (listed["id"], listed["model"], listed["state"]) == (me.job, "ranker", "running")
        cli("run --name daily dev ranker plain.py", DASKSTACK_USER="ann")
        counted = until(counter, "the counter to move")

        # The last task and the worker's end are known only to the scheduler.
        keeper.suspend()
        try:
            controller.terminate()
            until(lambda: has_ended(controller), "the controller to end")
            client.submit(time.sleep, 1).result()
            alive = time.time()
            client.cluster.scale(0)
            worker.terminate()
            until_equal(client.nthreads, {})
            dead = time.time()
        finally:
            keeper.resume()
        until(lambda: ask_status(outputs).models["ranker"].state == "awake", "the scheduler to attach")
        assert counter() >= counted
    log = "".join(one.read_text() for one in workspace.root.glob(".daskstack/local/dev/logs/*ranker*/*.log"))
    assert f"{me} has connected" in log
    assert "plain.py of ann (job job-" in log

    workspace.up({"groups": groups, "models": {"other": {}}})
    views = {by: usage(by) for by in ("model", "job", "user")}
    total = views["model"]["total"]
    assert alive - joined < total["worker_hours"] * 3600 < dead - not_yet
    assert (total["gpu_hours"], total["usd"]) == (pytest.approx(2 * total["worker_hours"], abs=1e-7), None)
    for view in views.values():
        hours = sum(row["worker_hours"] for row in view["rows"])
        assert hours == pytest.approx(total["worker_hours"], abs=1e-7)
    jobs = {(row["name"], row["user"]): row for row in views["job"]["rows"] if row["kind"] == "job"}
    assert jobs.keys() == {(me.script, me.user), ("daily", "ann")}
    assert jobs["daily", "ann"]["worker_hours"] * 3600 >= 0.5
    assert jobs[me.script, me.user]["worker_hours"] * 3600 >= 1
    assert jobs[me.script, me.user]["peak_memory_bytes"] > 200 * 2**20
