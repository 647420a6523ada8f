"""Tasks for tests, and views of a running model."""

import os
import urllib.request

from distributed import get_worker

from daskstack.protocol.messages import to_data
from daskstack.runtime.transport.controller_client import ask_status
from daskstack.runtime.transport.discovery import find_stacks


def by_value(function):
    """Pickle a function whole, as a script's would be: workers cannot import the tests."""
    function.__module__ = "__main__"
    return function


@by_value
def group(*_):
    return os.environ["DASKSTACK_GROUP"]


@by_value
def instance(*_):
    return os.environ["DASKSTACK_INSTANCE"]


@by_value
def blocked(event, *_):
    """Runs until the test sets the event."""
    event.wait()
    return get_worker().name


def running(client):
    return {name: state["running"] for name, state in client.cluster.groups().items()}


def instances(client, name):
    """The instances of a group's workers, by worker address."""
    workers = client.run_on_scheduler(
        lambda dask_scheduler: {
            address: one.extra["daskstack"] for address, one in dask_scheduler.workers.items()
        }
    )
    return {address: worker["instance"] for address, worker in workers.items() if worker["group"] == name}


def status(workspace):
    """What `daskstack status --json` has under `models`, without starting a process."""
    return to_data(ask_status(find_stacks(None, workspace.outputs)[0]).models)


def metrics(workspace):
    """Those of a local stack, by name and labels."""
    port = ask_status(find_stacks(None, workspace.outputs)[0]).metrics_port
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        lines = [line.rsplit(" ", 1) for line in response.read().decode().splitlines() if line[0] != "#"]
    return {name.removeprefix("daskstack_"): float(figure) for name, figure in lines}


def wanted(client):
    return {name: state["wanted"] for name, state in client.cluster.groups().items()}


def scale_and_wait(client, count, group="cpu"):
    client.cluster.scale(count, group=group)
    client.cluster.wait_for_workers(count, group=group, timeout=180)
