"""Large files load, absurd ones are refused, and no input raises anything but a SpecError."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskstack.errors import SpecError
from daskstack.spec import StackSpec
from daskstack.spec.loading import MAX_FILES
from daskstack.spec.yaml_reader import MAX_BYTES, MAX_DEPTH, MAX_PROBLEMS, MAX_VALUES
from tests.unit.stack_files import REALISTIC, faults, in_empty_folder, load, mutations  # noqa: F401


def many_models(count, image="image", gpu="gpu"):
    entry = f"    {image}: registry/m:1\n    groups: {{cpu: {{}}, {gpu}: {{max: 2}}}}\n    env: {{A: b}}\n"
    return "groups: {cpu: {}, gpu: {}}\nmodels:\n" + "".join(f"  m{n}:\n{entry}" for n in range(count))


def doubling(first, pattern):
    return f"x-0: &a0 {first}\n" + "".join(f"x-{n + 1}: &a{n + 1} {pattern.format(n)}\n" for n in range(25))


def test_a_thousand_models_load():
    assert len(load(many_models(1000)).models) == 1000


def test_every_misspelling_of_600_models_is_told():
    found = faults(many_models(600, image="imgae", gpu="gpuu"))
    assert len(found) == 1200
    assert found[-2].startswith("stack.yaml:2400: models.m599.imgae") and "'image'" in found[-2]
    assert found[-1].startswith("stack.yaml:2401: models.m599.groups.gpuu") and "'gpu'" in found[-1]


PAST_A_LIMIT = {
    "size": (b"#" * (MAX_BYTES + 1), "4 MiB"),
    "nested lists": (b"env: " + b"[" * 1_000_000, f"{MAX_DEPTH} levels"),
    "nested maps": (b"{a: " * 100_000, f"{MAX_DEPTH} levels"),
    "nested by aliases": (doubling("[a]", "[[[*a{0}]]]"), f"{MAX_DEPTH} levels"),
    "alias bomb": (doubling("[a]", "[*a{0}, *a{0}]"), f"{MAX_VALUES:,} values"),
    "merge bomb": (doubling("{a: b}", "{{<<: [*a{0}, *a{0}, *a{0}]}}"), f"{MAX_VALUES:,} values"),
    "repeated text": (f"x-a: &a {'x' * 10**6}\nx-b: [{'*a, ' * 99}]", f"{MAX_VALUES:,} values"),
    "repeated key": (f"x-a: &a\n  ? {'x' * 10**6}\n  : 1\nx-b: [{'*a, ' * 99}]", f"{MAX_VALUES:,} values"),
    "duplicates": (b"a: 1\n" * 100_000, f"after {MAX_PROBLEMS:,} faults"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_past_a_limit_the_message_states_it(case):
    text, limit = PAST_A_LIMIT[case]
    assert limit in faults(text)[-1]


def test_the_list_of_faults_has_an_end():
    found = faults("groups:\n" + "".join(f"  g{n}: {{cpu: x}}\n" for n in range(MAX_PROBLEMS + 50)))
    assert len(found) == MAX_PROBLEMS + 1
    assert "more faults" in found[0]


def test_a_tower_of_diamonds_reads_each_file_once():
    files = {f"f{n}": f"extends: [f{n + 1}.yaml, ./f{n + 1}.yaml, f{n + 2}.yaml]" for n in range(28)}
    assert load("extends: f0.yaml", **files, f28="env: {A: b}", f29="").env == {"A": "b"}


def test_the_number_of_files_is_limited():
    files = {f"f{n}": f"extends: f{n + 1}.yaml" for n in range(MAX_FILES)}
    assert f"{MAX_FILES} files at most" in faults("extends: f0.yaml", **files)[0]


def test_the_files_share_one_limit_on_values(monkeypatch):
    monkeypatch.setattr("daskstack.spec.loading.MAX_VALUES", 10)
    half = "x-a: [1, 2, 3, 4]"
    assert "together" in faults(f"extends: base.yaml\n{half}", base=half)[0]


def assert_spec_or_placed_faults(text, **others):
    try:
        spec = load(text, **others)
    except SpecError as error:
        assert error.problems and all(problem.file and problem.message for problem in error.problems)
    else:
        assert StackSpec.model_validate(spec.model_dump()) == spec


@given(
    st.binary(max_size=60) | st.text("ab:-[]{},&*!|>'\"#?%<\\ \n\t\r\x85\ufeff", max_size=30).map(str.encode)
)
def test_any_bytes(raw):
    assert_spec_or_placed_faults(raw)


@settings(max_examples=150)
@given(mutations(REALISTIC), st.booleans())
def test_any_slip_in_a_real_file_or_in_its_base(raw, as_base):
    if as_base:
        assert_spec_or_placed_faults(f"extends: base.yaml\n{REALISTIC}", base=raw)
    else:
        assert_spec_or_placed_faults(raw)
