"""Valid files read as meant, however they were saved and however they are put together."""

import codecs
import json
from pathlib import Path

import pytest
import yaml

from daskstack.protocol.quantities import GIB
from daskstack.spec import SecretRef, StackSpec
from tests.unit.stack_files import REALISTIC, in_empty_folder, load  # noqa: F401

SAVED_AS = {
    "BOM": REALISTIC.encode("utf-8-sig"),
    "two BOMs": codecs.BOM_UTF8 + REALISTIC.encode("utf-8-sig"),
    "CRLF": REALISTIC.replace("\n", "\r\n").encode(),
    "CR": REALISTIC.replace("\n", "\r").encode(),
    "UTF-16 from PowerShell": REALISTIC.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": codecs.BOM_UTF16_BE + REALISTIC.encode("utf-16-be"),
    "UTF-16 without BOM": REALISTIC.encode("utf-16-le"),
    "UTF-32": REALISTIC.encode("utf-32"),
    "no last line break": REALISTIC.rstrip().encode(),
    "trailing spaces": REALISTIC.replace("\n", "  \n\n").encode(),
    "document markers": f"%YAML 1.2\n---\n{REALISTIC}...\n---\n".encode(),
    "JSON": json.dumps(yaml.load(REALISTIC, yaml.BaseLoader), indent=2)
    .replace('"0.7"', "0.7")
    .replace('"false"', "false")
    .encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_way_of_saving_changes_nothing(form):
    assert load(SAVED_AS[form]) == load(REALISTIC)


def test_a_realistic_file():
    spec = load(REALISTIC)
    model = spec.models["gluonts"]
    assert model.local.python == "3.10"
    token = SecretRef(secret="hub", key="token")
    assert model.env == {"REGION": "Zürich", "COUNTRY": "NO", "RELEASE": "1.10", "TOKEN": token}
    gpu = spec.groups_of(model)["gpu"]
    assert (gpu.memory, gpu.gpus, gpu.max) == (24 * GIB, 1, 2)
    assert spec.dask_config == {
        "distributed.worker.memory.target": 0.7,
        "distributed.worker.memory.spill": False,
        "array.chunk-size": "64MiB",
    }


@pytest.mark.parametrize(
    "text", ["007", "1e3", "0x1F", "12:30", "2026-01-02", "off", "True", "$HOME", "1_000"]
)
def test_unquoted_text_stays_as_typed(text):
    assert load(f"env:\n  A: {text}").env == {"A": text}


def test_names_that_look_like_other_things_stay_names():
    spec = load("groups: {no: {}, 1.10: {}, null: {}, env: {}}\nmodels: {007: {groups: [no, 1.10, env]}}")
    assert list(spec.groups) == ["no", "1.10", "null", "env"]
    assert list(spec.models["007"].groups) == ["no", "1.10", "env"]


@pytest.mark.parametrize("groups", ["[b, a]", "{b, a}", "{b: {}, a: }", "\n      b:\n      a:"])
def test_a_models_groups_keep_their_order_in_any_form(groups):
    spec = load(f"groups: {{a: {{}}, b: {{}}}}\nmodels:\n  m:\n    groups: {groups}")
    assert list(spec.groups_of(spec.models["m"])) == ["b", "a"]


def test_anchors_and_merge_keys():
    groups = load("""
        x-small: &small {cpu: 1, memory: 2Gi, max: 3}
        x-gpu: &gpu {gpus: 1, max: 5}
        groups:
          same: *small
          own-wins: {cpu: 2, <<: *small}
          first-wins:
            <<: [*gpu, *small]
    """).groups
    assert {name: (one.cpu, one.memory, one.gpus, one.max) for name, one in groups.items()} == {
        "same": (1, 2 * GIB, 0, 3),
        "own-wins": (2, 2 * GIB, 0, 3),
        "first-wins": (1, 2 * GIB, 1, 5),
    }


def test_extends_merges_maps_and_replaces_lists():
    spec = load(
        "extends: base.yaml\ngroups: {cpu: {max: 9, cpu: }}\nenv: {B: 2}\nimage_pull_secrets: [new]",
        base="groups: {cpu: {cpu: 2, max: 3}}\nenv: {A: 1, B: 1}\nimage_pull_secrets: [old]",
    )
    assert (spec.groups["cpu"].cpu, spec.groups["cpu"].max) == (2, 9)
    assert (spec.env, spec.image_pull_secrets) == ({"A": "1", "B": "2"}, ["new"])


def test_a_shared_base_does_not_undo_the_first_file_that_extends_it():
    spec = load(
        "extends: [left.yaml, right.yaml]",
        left="extends: base.yaml\nenv: {A: left, B: left}",
        right="extends: base.yaml\nenv: {B: right}",
        base="env: {A: base, B: base, C: base}",
    )
    assert spec.env == {"A": "left", "B": "right", "C": "base"}


@pytest.mark.parametrize(("nearer", "names"), [("{gpu: {max: 2}}", ["cpu", "gpu"]), ("[gpu]", ["gpu"])])
def test_a_map_overrides_the_groups_that_a_base_lists_and_a_list_replaces_them(nearer, names):
    base = "groups: {cpu: {}, gpu: {}}\nmodels: {m: {groups: [cpu, gpu]}}"
    spec = load(f"extends: base.yaml\nmodels: {{m: {{groups: {nearer}}}}}", base=base)
    assert list(spec.models["m"].groups) == names


def test_a_nearer_file_can_blank_a_variable_and_null_a_dask_setting_in_any_spelling():
    spec = load(
        "extends: base.yaml\nenv: {A: }\ndask_config: {a: {worker_ttl: null, c: 2}}",
        base="env: {A: base}\ndask_config: {a: {b: 1}, a.worker-ttl: 5m, a.c: 1}",
    )
    assert (spec.env, spec.dask_config) == ({"A": ""}, {"a.b": 1, "a.worker-ttl": None, "a.c": 2})


def test_a_nearer_file_can_change_a_volumes_source():
    volume = load(
        "extends: base.yaml\nvolumes: {data: {source: {emptyDir: {}}}}",
        base="volumes: {data: {claim: data, mount_path: /data}}",
    ).volumes["data"]
    assert (volume.claim, volume.source, volume.mount_path) == (None, {"emptyDir": {}}, "/data")


def test_paths_are_relative_to_the_file_that_holds_them():
    Path("shared").mkdir()
    files = {"shared/a": "extends: b.yaml", "shared/b": "kubernetes: {kubeconfig: config}"}
    spec = load("extends: shared/a.yaml", **files)
    assert spec.kubernetes.kubeconfig == str(Path("shared/config").resolve())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["python", "json"])
def test_a_dump_reads_back_with_the_same_meaning(mode):
    spec = load(REALISTIC)
    again = StackSpec.model_validate(spec.model_dump(mode=mode))
    assert again == spec
    for name, model in spec.models.items():
        assert again.groups_of(again.models[name]) == spec.groups_of(model)


def test_a_dump_is_a_stack_file():
    spec = load(REALISTIC)
    assert load(yaml.safe_dump(spec.model_dump())) == load(spec.model_dump_json()) == spec


@pytest.mark.filterwarnings("error")
def test_pulumi_outputs_pass_through_a_dump():
    class Output:
        def apply(self, func): ...
        def is_secret(self): ...

    output = Output()
    dump = StackSpec(image=output, env={"A": output}).model_dump()
    assert dump == {"image": output, "env": {"A": output}}
