"""`worker: cuda` and `pod_template`: from a stack file to the worker's pod."""

import copy
from pathlib import Path

import pytest
import yaml

from daskstack.errors import SpecError
from daskstack.plan import StackPlan
from daskstack.plan.kubernetes import entrypoint_probe
from daskstack.plan.kubernetes.objects import render
from daskstack.spec import GroupSpec, StackSpec, load_spec

RAPIDS_POD = """
kind: Pod
metadata:
  labels: {team: 7, daskstack/role: theirs}
spec:
  restartPolicy: Never
  priorityClassName: batch
  securityContext: {fsGroup: 100}
  tolerations: [{key: dedicated, operator: Exists}]
  initContainers: [{name: weights, image: fetch}]
  containers:
    - name: dask-cuda
      image: rapidsai/base:26.10
      args: [dask-cuda-worker, $(DASK_SCHEDULER_ADDRESS), --rmm-managed-memory, --nthreads, 2, --no-dashboard,
             --local-directory, /scratch/$(NODE)]
      env:
        - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: OMP_NUM_THREADS, value: 7}
        - {name: SHARED, value: theirs}
        - {name: DASK_SCHEDULER_ADDRESS, value: "tcp://old:8786"}
      livenessProbe: {tcpSocket: {port: 1}}
      resources:
        limits: {cpu: "4", memory: 30G, nvidia.com/gpu: 2, ephemeral-storage: 9G}
      volumeMounts: [{name: shm, mountPath: /dev/shm}]
    - {name: exporter, image: exporter}
  volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}]
"""


def stack(group, **keys):
    return {"target": "kubernetes", "image": "model", "groups": {"g": group}, "models": {"m": {}}} | keys


def pod_of(spec):
    return render(StackPlan("dev", "dev", spec))[-1]["spec"]["template"]


def options(container):
    words = container["args"]
    return dict(zip(words, [*words[1:], None], strict=True))


@pytest.fixture
def load(tmp_path):
    def load(group, pod=RAPIDS_POD, **keys):
        (tmp_path / "pods").mkdir(exist_ok=True)
        (tmp_path / "pods" / "gpu.yaml").write_text(pod)
        (tmp_path / "dev.yaml").write_text(
            yaml.safe_dump(stack({"pod_template": "pods/gpu.yaml"} | group, **keys))
        )
        return load_spec(tmp_path / "dev.yaml")

    return load


def test_a_cuda_worker_divides_itself_among_its_gpus():
    group = {"worker": "cuda", "gpus": 4, "cpu": 8, "memory": "40G", "resources": {"LICENCE": 8}}
    (worker,) = pod_of(StackSpec.model_validate(stack(group)))["spec"]["containers"]
    given = options(worker)
    assert worker["args"][2:6] == ["with-gpu-driver", "dask", "cuda", "worker"]
    assert "command" not in worker
    assert (given["--nthreads"], given["--memory-limit"]) == ("1", "10000000000")
    assert given["--resources"] == "MEMORY=10000000000,GPU=1,LICENCE=2"
    assert worker["resources"]["limits"] == {"cpu": "8", "memory": "40G", "nvidia.com/gpu": "4"}
    assert {"name": "OMP_NUM_THREADS", "value": "2"} in worker["env"]


def test_a_models_cuda_options_add_to_the_groups():
    group = {"worker": "cuda", "gpus": 1, "cuda": {"rmm_pool_size": 1}}
    models = {"m": {"groups": {"g": {"cuda": {"device_memory_limit": "1Gi"}}}}}
    (worker,) = pod_of(StackSpec.model_validate(stack(group, models=models)))["spec"]["containers"]
    assert {"--rmm-pool-size=1.0", "--device-memory-limit=1073741824"} <= set(worker["args"])


@pytest.mark.parametrize(
    ("group", "told"),
    [
        ({"worker": "cuda"}, "g.worker: a cuda worker needs a GPU"),
        ({"gpus": 1, "cuda": {"rmm_async": True}}, "g.cuda: these options need worker: cuda"),
        ({"cuda": {"rmm_pool_size": 20}}, "rmm_pool_size: '20' is neither a share"),
        ({"cuda": {"device_memory_limit": "auto"}}, "device_memory_limit: 'auto' is not a size"),
        (
            {"worker": "cuda", "gpus": 1, "cuda": {"rmm_async": True, "rmm_managed_memory": True}},
            "one of the two",
        ),
        ({"worker": "cuda", "gpus": 1, "cuda": {"rmm_maximum_pool_size": 0.5}}, "Give rmm_pool_size too"),
    ],
)
def test_cuda_options_that_would_fail_in_the_pod_are_refused(group, told):
    with pytest.raises(SpecError, match=told):
        StackSpec.model_validate(stack(group))


def test_a_template_gives_the_shape_and_keeps_the_rest_of_its_pod(load):
    spec = load({"env": {"SHARED": "ours"}})
    group = spec.groups["g"]
    assert (group.worker, group.cpu, group.memory, group.gpus, group.threads) == ("cuda", 4, 30e9, 2, 4)
    template = pod_of(spec)
    pod, labels = template["spec"], template["metadata"]["labels"]
    worker, sidecar = pod["containers"]
    assert (labels["team"], labels["daskstack/role"]) == ("7", "worker")
    assert (pod["priorityClassName"], pod["initContainers"][0]["name"]) == ("batch", "weights")
    assert pod["securityContext"]["fsGroup"] == 100
    assert [one["key"] for one in pod["tolerations"]][:2] == ["nvidia.com/gpu", "dedicated"]
    assert "restartPolicy" not in pod and worker["livenessProbe"] == entrypoint_probe.probe()
    assert (worker["name"], worker["image"]) == ("dask", "rapidsai/base:26.10")
    assert sidecar == {"name": "exporter", "image": "exporter"}
    assert worker["args"][3:7] == ["dask", "cuda", "worker", "tls://dev-m-scheduler.dask-dev.svc:8786"]
    assert worker["args"][-3:] == ["--rmm-managed-memory", "--local-directory", "/scratch/$(NODE)"]
    assert (worker["args"].count("--nthreads"), options(worker)["--nthreads"]) == (1, "2")
    assert worker["resources"]["limits"]["ephemeral-storage"] == "9G"
    assert [mount["name"] for mount in worker["volumeMounts"] if mount["mountPath"] == "/dev/shm"] == ["shm"]
    env = {variable["name"]: variable.get("value") for variable in worker["env"]}
    assert len(env) == len(worker["env"])
    assert (env["OMP_NUM_THREADS"], env["SHARED"], env["NODE"]) == ("7", "ours", None)
    assert env["DASK_SCHEDULER_ADDRESS"].startswith("tls://")


def test_the_groups_own_keys_win_and_a_spec_survives_being_dumped(load):
    spec = load({"memory": "8Gi", "image": "newer"}, kubernetes={"pod_security": "restricted"})
    pod = pod_of(spec)["spec"]
    assert (pod["containers"][0]["image"], pod["containers"][0]["resources"]["limits"]["memory"]) == (
        "newer",
        "8Gi",
    )
    for container in (*pod["containers"], *pod["initContainers"]):
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert pod_of(StackSpec.model_validate(spec.model_dump(mode="json")))["spec"] == pod


def test_what_starts_the_worker_stays_its_command():
    container = {"command": ["tini", "--", "python", "-m", "dask", "worker"], "args": ["--memory-limit=2GB"]}
    spec = StackSpec.model_validate(stack({"pod_template": {"containers": [container]}}))
    (worker,) = pod_of(spec)["spec"]["containers"]
    assert (worker["command"], worker["args"][:2]) == (["tini", "--"], ["dask", "worker"])
    assert spec.groups["g"].memory == 2e9


@pytest.mark.parametrize(
    ("pod", "told"),
    [
        ("kind: DaskCluster", "not Pod.*`daskstack import`"),
        ("spec: {containers: []}", "needs spec.containers"),
        ("containers: [{args: [sh, -c, dask worker]}]", "without a shell"),
        ("containers: [{args: [dask-worker, --nworkers, 4]}]", "--nworkers 4"),
        ("containers: [{resources: {limits: {memory: 500m}}}]", "gives memory as '500m'"),
        ("containers: [{env: {A: b}}]", "env must be a list"),
        ("containers:\n\t- a", "gpu.yaml:2: .*tab"),
    ],
)
def test_a_faulty_template_is_named_with_its_place(load, pod, told):
    with pytest.raises(SpecError, match=rf"dev.yaml:\d+: groups.g.*{told}"):
        load({}, pod)


def test_a_missing_template_is_named():
    with pytest.raises(SpecError, match="pod_template: cannot read absent.yaml"):
        GroupSpec(pod_template=Path("absent.yaml"))


def paths(value, path=()):
    yield path
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, child in children:
        yield from paths(child, (*path, key))


@pytest.mark.parametrize("damage", [None, 3, "text", [], {}, ["text"], [None], [{}], {"name": []}], ids=repr)
def test_no_damage_to_a_template_ends_in_a_traceback(damage):
    whole = yaml.safe_load(RAPIDS_POD)
    for path in list(paths(whole))[1:]:
        holder = pod = copy.deepcopy(whole)
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = damage
        try:
            spec = StackSpec.model_validate(
                stack({"pod_template": pod}, kubernetes={"pod_security": "restricted"})
            )
        except SpecError as error:
            assert error.problems[0].path[:2] == ("groups", "g")
        else:
            assert pod_of(spec)["spec"]["containers"][0]["name"] == "dask"
