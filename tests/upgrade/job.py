"""Uses each of the stack's protocols, through nothing but what the last release offers."""

import contextlib
import importlib.util
import io
import json
import sys

import dask
import dask.array as da

import daskstack
from daskstack.cli import main


def version():
    return "today" if importlib.util.find_spec("daskstack.protocol") else "release"


def step(block):
    return block * 10 + {"cpu": 1, "gpu": 2}.get(daskstack.current_group(), 0)


def error_of(function):
    try:
        function()
    except daskstack.DaskStackError as error:
        return type(error).__name__


def command(*arguments):
    sys.argv[1:] = arguments
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main()
    return printed.getvalue()


seen = {"client": version()}
with daskstack.connect("dev", "model") as client, daskstack.model("dev", "model") as model:
    seen["stack"] = client.run_on_scheduler(version)
    assert client.run_on_scheduler(importlib.util.find_spec, "unsent") is None
    for group in ("cpu", "gpu"):
        client.cluster.scale(1, group=group)
    client.wait_for_workers(2)
    where = daskstack.current_group
    futures = [
        client.submit(where),
        client.submit(where, resources={"GPU": 1}),
        client.submit(daskstack.on("gpu")(where)),
        client.submit(daskstack.on(gpus=1)(lambda: where())),
    ]
    seen["routed"] = client.gather(futures)

    array = da.zeros(4, chunks=2, dtype=int).map_blocks(step, dtype=int)
    with daskstack.on("gpu"):
        array = array.map_blocks(step, dtype=int)
    array = array.map_blocks(step, dtype=int)
    with dask.annotate(workers=["gpu"]):
        array = array.map_blocks(step, dtype=int)
    with daskstack.report() as report:
        seen["array"] = array.compute().tolist()
    seen["report"] = list(report.groups)

    value = client.scatter("value", workers=["gpu"])
    (holder,) = client.who_has([value])[value.key]
    seen["scattered"] = client.run(where, workers=[holder])[holder]
    seen["groups"] = {name: group["running"] for name, group in client.cluster.groups().items()}
    calls = [model.submit("math:sqrt", 9, group="gpu"), model.submit("builtins:len", bytes(2_000_000))]
    seen["calls"] = [call.result() for call in calls]
    seen["errors"] = [
        error_of(client.submit(abs, 1, workers=["gpuu"]).result),
        error_of(model.submit("math:sqrt", -1).result),
        error_of(model.submit("math:sqrt", 1, group="gpuu").result),
        error_of(lambda: daskstack.connect("dev", "modle")),
    ]
    status = json.loads(command("status", "dev", "--json"))["models"]["model"]
    seen["status"] = [status["state"], status["groups"]["gpu"]["running"]]
    seen["scale"] = command("scale", "dev", "model", "1", "--for", "1s").partition(" until")[0]
    client.cluster.close()
print(json.dumps(seen))
