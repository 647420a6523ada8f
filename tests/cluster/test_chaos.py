"""One long computation with a known answer, through seeded faults."""

import os
import random
import signal
import time

import dask
import pytest
from distributed.client import FutureCancelledError

import daskstack
from tests.support import tasks
from tests.support.waiting import until

FAULTS = int(os.environ.get("DASKSTACK_TEST_FAULTS", "7"))
SEED = int(os.environ.get("DASKSTACK_TEST_SEED", "1"))
SPOT = {"cloud.google.com/gke-nodepool": "cpu"}
GROUPS = {
    "cpu": {"pool": "cpu", "memory": "1Gi", "max": 3, "idle_timeout": "5s"},
    "gpu": {"pool": "gpu", "memory": "1Gi", "gpus": 1, "max": 1, "idle_timeout": "5s"},
}
PARTS = 24


def computation(values):
    def load(number):
        # Not `assert`, which pytest rewrites into code that the image could not load.
        if os.environ["DASKSTACK_GROUP"] != "cpu":
            raise RuntimeError("a plain task strayed while its worker was replaced")
        time.sleep(0.2)
        return number

    def square(number, offset):
        time.sleep(0.05)
        return number**2 + offset

    loads = [dask.delayed(load)(number) for number in range(PARTS)]
    squares = [
        dask.delayed(daskstack.on("gpu")(square))(one, value)
        for one, value in zip(loads, values, strict=True)
    ]
    return dask.delayed(sum)(squares)


class Faults:
    """Each returns whether the workers got notice, in which case no scattered value may be lost."""

    def __init__(self, client, testbed, namespace, dice):
        self.client, self.testbed, self.namespace, self.dice = client, testbed, namespace, dice

    def kubectl(self, *arguments, stdin=""):
        return self.testbed.kubectl("-n", self.namespace, *arguments, stdin=stdin)

    def pod(self):
        return self.dice.choice(sorted(self.pods()))

    def pods(self):
        return [*tasks.instances(self.client, "cpu").values(), *tasks.instances(self.client, "gpu").values()]

    def signal(self, number):
        """From outside the container, whose first process would not get SIGKILL from within."""
        import psutil

        pod = self.pod()
        for process in psutil.Process(1).children(recursive=True):
            try:
                variables = process.environ()
            except psutil.Error:
                continue
            if (
                variables.get("DASKSTACK_INSTANCE") == pod
                and self.namespace in variables["DASK_SCHEDULER_ADDRESS"]
            ):
                process.send_signal(number)
                return
        raise AssertionError(f"{pod} has no process")

    def scale_down(self):
        self.client.cluster.scale(self.dice.randint(1, 2))
        return True

    def eviction(self):
        pod = self.pod()
        body = f'{{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {{"name": "{pod}"}}}}'
        self.kubectl(
            "create",
            "--raw",
            f"/api/v1/namespaces/{self.namespace}/pods/{pod}/eviction",
            "-f",
            "-",
            stdin=body,
        )
        return True

    def sigterm(self):
        self.signal(signal.SIGTERM)
        return True

    def sigkill(self):
        self.signal(signal.SIGKILL)
        return False

    def controller_kill(self):
        self.kubectl("delete", "pod", "-l", "daskstack/role=controller", "--force")
        return True

    def api_server_restart(self):
        self.testbed.restart_api_server()
        return True

    def lost_node(self):
        self.testbed.remove_node("doomed")
        return False

    def prepare_lost_node(self):
        self.testbed.add_node("doomed", labels=SPOT)
        self.kubectl("cordon", "cpu")
        self.kubectl("delete", "pod", min(tasks.instances(self.client, "cpu").values()))
        selector = ("get", "pods", "-o", "name", "--field-selector=spec.nodeName=doomed")
        until(
            lambda: any(pod in self.kubectl(*selector) for pod in self.pods()), "a worker on the doomed node"
        )
        self.kubectl("uncordon", "cpu")


COMMON = ("scale_down", "eviction", "sigterm", "sigkill", "controller_kill")
SLOW = ("api_server_restart", "lost_node")


def schedule(dice):
    """Every kind at least once; the slow ones about once in twenty-five."""
    kinds = [*COMMON, *SLOW * max(FAULTS // 25, 1)]
    kinds += dice.choices(COMMON, k=max(FAULTS - len(kinds), 0))
    dice.shuffle(kinds)
    return kinds


@pytest.mark.timeout(300 + 40 * FAULTS)
def test_the_answer_is_right_through_every_fault(workspace, cluster, namespace, testbed):
    file = cluster.stack(namespace, groups=GROUPS, models={"chaos": {}})
    file["scheduler"] |= {"pool": "highmem", "idle_timeout": "10s"}  # time to save its log after a failure
    workspace.up(file)
    dice, reloaded = random.Random(SEED), 0
    with workspace.connect("chaos") as client:
        faults = Faults(client, testbed, namespace, dice)
        for number, kind in enumerate(schedule(dice)):
            client.cluster.scale(3)
            client.cluster.scale(1, group="gpu")
            until(
                lambda: all(
                    (one["running"], one["draining"]) == (one["wanted"], 0)
                    for one in client.cluster.groups().values()
                ),
                "calm",
                180,
            )
            if kind == "lost_node":
                faults.prepare_lost_node()
            offsets = [dice.randrange(10**6) for _ in range(PARTS)]
            values = client.scatter(offsets, hash=False)
            future = client.compute(computation(values))
            until(lambda: any(client.processing().values()), "the work to start")
            time.sleep(dice.uniform(0, 1))  # not a wait: it varies the moment of the fault
            had_notice = getattr(faults, kind)()
            try:
                answer = future.result(timeout=240)
                assert not had_notice or client.gather(values) == offsets
            except (FutureCancelledError, KeyError):
                assert not had_notice, f"fault {number} ({kind}) gave notice, and a scattered value was lost"
                reloaded += 1
                answer = client.compute(computation(offsets)).result(timeout=240)
            assert answer == sum(part**2 for part in range(PARTS)) + sum(offsets), f"fault {number} ({kind})"
            print(f"fault {number + 1}: {kind}, answer right")
            del future, values
    print(f"{FAULTS} faults; {reloaded} without notice lost scattered values, which were sent again")
    until(lambda: len(cluster.get(namespace, "pods")) == 1, "every pod but the controller to go")
