import json
import re
from pathlib import Path

import pytest
import typer
import yaml
from jsonschema import Draft7Validator
from typer.testing import CliRunner

from daskstack.cli.init import init
from daskstack.cli.schema import schema
from daskstack.errors import DaskStackError
from daskstack.spec import PodSettings, load_spec
from daskstack.spec.schema import stack_schema
from tests.unit.stack_files import REALISTIC, in_empty_folder  # noqa: F401

SCHEMA = stack_schema()
EXAMPLES = sorted((Path(__file__).parents[2] / "stacks").glob("[a-z]*.yaml"))

app = typer.Typer()
app.command()(schema)


def complaints(text, against=SCHEMA):
    return [error.message for error in Draft7Validator(against).iter_errors(yaml.safe_load(text))]


def test_it_is_a_schema():
    assert Draft7Validator(Draft7Validator.META_SCHEMA).is_valid(SCHEMA)


@pytest.mark.parametrize(
    "text",
    [
        REALISTIC,
        *(file.read_text(encoding="utf-8") for file in EXAMPLES),
        "extends: base.yaml",
        "extends: [a.yaml, b.yaml]\nvolumes: {data: {claim: only-this-differs}}",
        "x-shape: &shape {cpu: 2}\ngroups: {a: *shape, b: {<<: *shape, memory: 4.0e+9, idle_timeout: 60}}",
        "groups:\n  cpu:\nmodels:\n  a:\n  b: {groups: cpu, image: }\n  c: {groups: {cpu: }}",
        "env: {A: 1, B: true, C: , D: {secret: s, key: k, optional: true}}",
        "image_pull_secrets: [a, {name: b}]\nlabels: {version: 2}",
    ],
    ids=lambda text: text[:20],
)
def test_what_users_type_passes(text):
    assert complaints(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "modles: {}",
        "target: kubernets",
        "groups: {cpu: {memroy: 4Gi}}",
        "groups: {cpu: {max: many}}",
        "groups: {cpu: {memory: [4Gi]}}",
        "groups: [cpu]",
        "models: {m: {groups: {cpu: {mx: 1}}}}",
        "models: {m: {local: {pyhton: '3.12'}}}",
        "env: {A: {secret: s, kye: k}}",
    ],
)
def test_a_slip_fails(text):
    assert complaints(text)


def test_editors_get_descriptions_and_defaults():
    group = SCHEMA["$defs"]["GroupSpec"]["properties"]
    assert all(group[key]["description"] for key in (*PodSettings.model_fields, "cpu", "idle_timeout"))
    assert (group["memory"]["default"], group["max"]["default"]) == ("4Gi", 10)


def test_a_new_project_points_editors_at_its_schema():
    init(Path("project"))
    file = Path("project/stacks/dev.yaml")
    text = file.read_text()
    written = json.loads(
        (file.parent / re.match(r"# yaml-language-server: \$schema=(.+)", text)[1]).read_text()
    )
    assert written == SCHEMA
    assert complaints(text, written) == []
    assert list(load_spec(file).models) == ["example"]


def test_the_command_prints_or_writes_it():
    assert json.loads(CliRunner().invoke(app).stdout) == SCHEMA
    CliRunner().invoke(app, ["--output", "schema.json"])
    assert json.loads(Path("schema.json").read_text()) == SCHEMA


def test_the_command_spares_a_stack_file():
    Path("prod.yaml").write_text("target: local")
    assert isinstance(CliRunner().invoke(app, ["--output", "prod.yaml"]).exception, DaskStackError)
    assert Path("prod.yaml").read_text() == "target: local"
