"""Images whose ENTRYPOINT ignores its arguments or is only slow, and a scheduler with a GPU."""

import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import daskstack
from daskstack.errors import ConnectError, WorkerStartError
from daskstack.plan.kubernetes.entrypoint_probe import VERDICT
from tests.support import tasks
from tests.support.waiting import until
from tests.testbed.images import program_images

ADVICE = r"`entrypoint: \[\]`"
BROKEN, SLOW = ("exits", "fails", "serves"), ("slow-python", "slow-shell")


@pytest.fixture(scope="module")
def stack(module_workspace, cluster, module_namespace, testbed):
    images = program_images()
    for image in images.values():
        testbed.load_image(image.archive)
    serves = images["serves"].name
    models = {name: {"image": image.name, "groups": ["cpu"]} for name, image in images.items()} | {
        "groups": {"groups": {name: {"image": images[name].name} for name in ("exits", "serves")}},
        "mended": {
            "image": serves,
            "entrypoint": [],
            "groups": {"cpu": {}, "serves": {"entrypoint": ["env", "TEXT=$(DASKSTACK_MODEL) $$"]}},
            "scheduler": {"pool": "gpu", "gpus": 1},
        },
    }
    groups = {name: {"pool": "cpu", "memory": "1Gi", "max": 1} for name in ("cpu", "exits", "serves")}
    file = cluster.stack(module_namespace, groups=groups, models=models)
    file["kubernetes"]["pod_security"] = "restricted"
    (module_workspace.root / "script.py").write_text("print('The script ran.')")
    module_workspace.write_stack(file)
    module_workspace.cli("up", "dev", "--yes")
    assert module_workspace.outputs
    return module_workspace


@pytest.fixture(scope="module")
def attempts(stack):
    """Each of these takes tens of seconds, so all are begun at once."""

    def timed(name, attempt, *arguments):
        began = time.monotonic()
        try:
            return attempt(*arguments)
        finally:
            print(f"{name} ended after {time.monotonic() - began:.0f} s")

    def connect(model):
        with stack.connect(model, timeout=200, set_as_default=False) as client:
            return client.run_on_scheduler(lambda: os.environ["DASKSTACK_MODEL"])

    with ThreadPoolExecutor(10) as pool, stack.connect("groups", set_as_default=False) as client:
        plans = {model: (connect, model) for model in (*SLOW, *BROKEN)}
        for group in ("exits", "serves"):
            plans[f"group {group}"] = (
                client.submit(daskstack.on(group)(tasks.group), pure=False).result,
                200,
            )
        for model in ("exits", "serves"):
            plans[f"run {model}"] = (
                functools.partial(stack.cli, check=False),
                "run",
                "dev",
                model,
                "script.py",
            )
        yield {name: pool.submit(timed, name, *plan) for name, plan in plans.items()}


@pytest.mark.parametrize("model", BROKEN)
def test_connect_and_status_name_the_key(stack, attempts, model):
    with pytest.raises(ConnectError, match=ADVICE):
        attempts[model].result()
    until(lambda: "`entrypoint: []`" in tasks.status(stack)[model]["reason"], "the status to say so")


@pytest.mark.parametrize("group", ["exits", "serves"])
def test_tasks_that_wait_for_a_group_fail_with_the_key(attempts, group):
    with pytest.raises(WorkerStartError, match=ADVICE):
        attempts[f"group {group}"].result()


@pytest.mark.parametrize("model", ["exits", "serves"])
def test_a_job_ends_with_the_key(attempts, model):
    result = attempts[f"run {model}"].result()
    assert result.returncode and "`entrypoint: []`" in result.stderr
    assert (VERDICT in result.stdout) == (model == "serves")


def test_the_key_makes_the_image_work_and_its_words_stay_text(stack):
    with stack.connect("mended") as client:
        text = client.submit(daskstack.on("serves")(lambda: os.environ["TEXT"]))
        assert client.submit(abs, -1).result() == 1
        assert text.result() == "$(DASKSTACK_MODEL) $$"


def test_a_scheduler_holds_a_gpu_and_its_job_does_not(stack, cluster, module_namespace):
    with stack.connect("mended") as client:
        assert client.run_on_scheduler(lambda: os.environ["PATH"]).endswith(":/usr/local/nvidia/bin")
        stack.cli("run", "--detach", "dev", "mended", "script.py")

        def ended():
            pods = cluster.get(module_namespace, "pods", "daskstack/model=mended,daskstack/role!=worker")
            return any(pod["status"]["phase"] == "Succeeded" for pod in pods.values()) and pods

        specs = {
            one["metadata"]["labels"]["daskstack/role"]: one["spec"]
            for one in until(ended, "the job").values()
        }
    gpus = {
        role: one["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") for role, one in specs.items()
    }
    assert gpus == {"scheduler": "1", "job": None} and specs["scheduler"]["nodeName"] == "gpu"


@pytest.mark.parametrize("model", SLOW)
def test_a_slow_entrypoint_outlives_the_probe_and_then_works(cluster, module_namespace, attempts, model):
    attempts["serves"].exception()
    ((name, pod),) = cluster.get(module_namespace, "pods", f"daskstack/model={model}").items()
    # Run once more, since the kubelet does not say whether it has probed this pod yet.
    probe = [
        word.replace("$$", "$") for word in pod["spec"]["containers"][0]["livenessProbe"]["exec"]["command"]
    ]
    cluster.kubectl(module_namespace, "exec", name, "--", *probe)
    cluster.kubectl(module_namespace, "exec", name, "--", "touch", "/tmp/go")
    assert attempts[model].result() == model
    pod = cluster.get(module_namespace, "pods", f"daskstack/model={model}")[name]
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
