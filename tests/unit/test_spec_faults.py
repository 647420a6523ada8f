"""Every fault of a stack file is told at once, with its place and its fix."""

from pathlib import Path

import pytest

from daskstack.errors import Problem, SpecError
from daskstack.spec import load_spec
from tests.unit.stack_files import assert_faults, faults, in_empty_folder, load  # noqa: F401

GROUP = "groups:\n  cpu:\n    "
MODEL = "groups: {cpu: {}, gpu: {}}\nmodels:\n  m:\n    "


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("modles: {}", "1: modles", "Did you mean 'models'?"),
        ("target: kubernets", "1: target", "Did you mean 'kubernetes'?"),
        ("extend: base.yaml", "1: extend", "Did you mean 'extends'?"),
        ("nodeSelector: {}", "1: nodeSelector", "Did you mean 'node_selector'?"),
        (GROUP + "memroy: 4Gi", "3: groups.cpu.memroy", "Did you mean 'memory'?"),
        (GROUP + "memroy:", "3: groups.cpu.memroy", "Did you mean 'memory'?"),
        (GROUP + "memory: lots", "3: groups.cpu.memory", "like 4Gi"),
        (GROUP + "memory: 4", "3: groups.cpu.memory", "Give a unit"),
        (GROUP + "memory: 500m", "3: groups.cpu.memory", "Write 500Mi"),
        (GROUP + "cpu: 1,5", "3: groups.cpu.cpu", "like 2, 1.5"),
        (GROUP + "max: -1", "3: groups.cpu.max", "greater than or equal to 0"),
        (GROUP + "max: 2.5", "3: groups.cpu.max", "whole number"),
        (GROUP + "gpus: true", "3: groups.cpu.gpus", "whole number"),
        (GROUP + "max: 2\n    min: 3", "4: groups.cpu.min", "min (3) is above max (2)"),
        (GROUP + "min: 11", "3: groups.cpu.min", "above max (10)"),
        (GROUP + "max: 2\n    max: 3", "4: groups.cpu.max", "already set on line 3"),
        (GROUP + "pool: smal\npools: {small: {}}", "3: groups.cpu.pool", "Did you mean 'small'?"),
        (GROUP + "drain_timeout: never", "3: groups.cpu.drain_timeout", "real duration"),
        (GROUP + "worker_args: [--nthreads, 2]", "3: groups.cpu.worker_args.0", "threads instead"),
        (GROUP + "worker_args: [--lifetime 1h]", "3: groups.cpu.worker_args.0", "--lifetime=VALUE"),
        (MODEL + "groups:\n    - cpu\n    - gpuu", "6: models.m.groups.gpuu", "Did you mean 'gpu'?"),
        (MODEL + "groups: {gpu: {mx: 1}}", "4: models.m.groups.gpu.mx", "Did you mean 'max'?"),
        (MODEL + "groups: {gpu: {min: 11}}", "4: models.m.groups.gpu.min", "above max"),
        (MODEL + "groups: []", "4: models.m.groups", "needs a worker group"),
        (MODEL + "local: {pyhton: 3.12}", "4: models.m.local.pyhton", "Did you mean 'python'?"),
        (MODEL + "env: {A: {secret: s, kye: k}}", "4: models.m.env.A.kye", "Did you mean 'key'?"),
        (MODEL + "env: {DASKSTACK_GROUP: x}", "4: models.m.env.DASKSTACK_GROUP", "daskstack's own"),
        (MODEL + "volumes: {a: {mount_path: /a}}", "4: models.m.volumes.a", "exactly one of"),
        ("tolerations:\n- {key: a}\n- {key: a, efect: x}", "3: tolerations.1.efect", "'effect'"),
        ("dask_config:\n  distributed.comm:\n    tls.ciphers: x", "3: dask_config", "daskstack sets"),
        ("dask_config:\n  distributed.comm: null", "2: dask_config", "daskstack sets"),
        (
            "dask_config:\n  array: {chunk_size: 1}\n  array.chunk-size: 2",
            "3: dask_config",
            "another spelling",
        ),
        ("dask_config:\n  array: 1\n  array.chunk-size: 2", "2: dask_config.array", "holds other settings"),
        ("dask_config:\n  array.chunk-size:1MiB: 2\n  A B: 1", "3: dask_config", "not a Dask setting"),
        ("certificates: {validity: 6M}", "1: certificates.validity", "minutes or months"),
        ("env: {HOSTS: one,two}", "1: env", "quotes around a value that holds a comma"),
        ("dask_config: {array.chunk-size:1MiB}", "1: dask_config", "space after each colon"),
        ("env:\n  A: \u201cx\u201d", "2: env.A", "curly quotes"),
        ("env:\n  A: &x", "2: env.A", "Put it in quotes"),
        ("env:\n  A: !x", "2", "Put it in quotes"),
        ("env:\n  A: {{ name }}", "2", "Quote a value"),
        ("env:\n  A: *x", "2", "anchor &x"),
        ("env: &x\n  A: *x", "2", "anchor &x"),
        ("env:\n  <<: text", "2", "takes a map"),
        ("env:\n\tA: b", "2", "tab"),
        ("env:\n  A: \x1b[2J", "2", "control character"),
        ("env: {A: b\n", "1", "not valid YAML"),
        ("target: local\n---\nenv: {}", "3", "second YAML document"),
        ("target:\N{NO-BREAK SPACE}local", "1", "no-break space"),
        ("env: {}\ntarget:\N{NO-BREAK SPACE}local\ngroups: {}", "2", "no-break space"),
        ("```yaml\ntarget: local\n```", "1", "Markdown"),
        ("target: KUBERNETES", "1: target", "Did you mean 'kubernetes'?"),
        ("env:\n  A:\N{NO-BREAK SPACE}b\n  C: d", "2", "no-break space"),
        ("'[key]': 1", "1: [key]", "unknown key"),
        ("- cpu", "1", "expected a map"),
        ("env:\n  A: Zürich".encode("cp1252"), "2", "Save it as UTF-8"),
    ],
)
def test_one_fault_gets_one_message_with_place_and_fix(text, place, words):
    assert_faults(faults(text), (f"stack.yaml:{place}", words))


def test_faults_of_every_kind_come_at_once_in_the_order_of_the_file():
    found = faults("""
        target: kubernetes
        target: kubernetes
        pools: {small: {}}
        groups:
          cpu: {pool: smal, memory: 4 bananas}
          gpu: {min: 3, max: 2, gpu: 1}
        models:
          a:
            groups: [cpu, gpuu]
            env: {TOKEN: {secret: hub}}
            volumes: {data: {claim: data, mount_path: data}}
    """)
    assert_faults(
        found,
        ("stack.yaml:2: target", "already set"),
        ("stack.yaml:5: groups.cpu.memory",),
        ("stack.yaml:5: groups.cpu.pool", "'small'"),
        ("stack.yaml:6: groups.gpu.gpu", "'gpus'"),
        ("stack.yaml:6: groups.gpu.m", "above max"),
        ("stack.yaml:8: models.a.image", "needs an image"),
        ("stack.yaml:9: models.a.groups.gpuu", "'gpu'"),
        ("stack.yaml:10: models.a.env.TOKEN.key", "required"),
        ("stack.yaml:11: models.a.volumes.data.mount_path", "absolute"),
    )


@pytest.mark.parametrize(
    "text",
    [
        "groups: {cpu: {min: 20, mx: 30}}",
        "groups: {cpu: {min: 20, max: many}}",
        "gruops: {cpu: {}}\nmodels: {m: {groups: [cpu]}}",
        "groups: {cpu: 4}\nmodels: {m: {groups: [cpu]}}",
        "target: kubernetes\ngroups: {cpu: {}}\nmodels: {m: {imgae: x}}",
    ],
)
def test_a_fault_is_not_followed_by_its_consequences(text):
    assert len(faults(text)) == 1


def test_a_repeated_block_hides_no_fault_and_invents_none():
    found = faults("""
        groups:
          cpu: {memory: lots}
        groups:
          gpu: {gpus: one}
        models:
          m: {groups: [cpu, gpu]}
    """)
    assert_faults(
        found,
        ("stack.yaml:2: groups.cpu.memory",),
        ("stack.yaml:3: groups", "already set on line 1"),
        ("stack.yaml:4: groups.gpu.gpus",),
    )


def test_a_fault_that_came_through_an_alias_is_placed_where_it_is_written():
    found = faults("x-shape: &shape\n  memory: lots\ngroups:\n  a: *shape\n  b: {<<: *shape, cpu: 2}")
    assert_faults(found, ("stack.yaml:2: groups.a.memory",), ("stack.yaml:2: groups.b.memory",))


def test_each_fault_names_the_file_that_gave_the_value():
    base = "groups:\n  cpu:\n    memory: lots\n    min: 5\ndask_config:\n  scheduler-address: x"
    stack = "extends: base.yaml\ngroups:\n  cpu:\n    memory:\n    max: 2\ndask_config: {a.b: 1}"
    assert_faults(
        faults(stack, base=base),
        ("base.yaml:3: groups.cpu.memory",),
        ("base.yaml:4: groups.cpu.min", "above max (2)"),
        ("base.yaml:6: dask_config.scheduler-address",),
    )


def test_files_that_cannot_be_read_hide_no_faulty_value_and_cause_no_undeclared_name():
    stack = "extends: [bsae.yaml, broken.yaml]\nmodels:\n  m: {groups: [cpu], imgae: x}"
    assert_faults(
        faults(stack, base="groups: {cpu: {}}", broken="a: 1\n\tb: 2"),
        ("broken.yaml:2", "tab"),
        ("stack.yaml:1: extends", "no file bsae.yaml", "Did you mean 'base.yaml'?"),
        ("stack.yaml:3: models.m.imgae", "'image'"),
    )


def test_a_cycle_is_spelt_out():
    found = faults("extends: a.yaml", a="extends: b.yaml", b="env: {}\nextends: ./a.yaml")
    assert_faults(found, ("b.yaml:2: extends", "a.yaml -> b.yaml -> a.yaml"))


@pytest.mark.parametrize(
    ("path", "words"),
    [("prd.yaml", "Did you mean 'prod.yaml'?"), (".", "not a file"), ("x" * 300, "too long")],
)
def test_a_path_that_is_no_file(path, words):
    Path("prod.yaml").write_text("target: local")
    with pytest.raises(SpecError, match=words):
        load_spec(path)


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n"])
def test_an_empty_file_is_not_taken_for_a_stack_without_models(text):
    assert_faults(faults(text), ("stack.yaml: the file is empty",))


@pytest.mark.parametrize(
    "env", ["TOKEN=hunter2", "[TOKEN=hunter2]", "{TOKEN=hunter2}", "{TOKEN: a,hunter2}", "{TOKEN: !hunter2 }"]
)
def test_a_miswritten_variable_is_not_echoed(env):
    assert "hunter2" not in "".join(faults(f"env: {env}"))


def test_messages_cannot_drive_a_terminal():
    assert "\x1b" not in "".join(faults('"\\e[2J": 1'))


def test_the_faults_of_a_callers_check_are_placed_too():
    def check(spec):
        raise SpecError([Problem(("groups", "cpu", "memory"), "too large.")])

    load(GROUP + "memory: 4Gi")
    with pytest.raises(SpecError, match=r"stack\.yaml:3: groups\.cpu\.memory: too large"):
        load_spec("stack.yaml", check=check)
