"""Outputs files outlive releases: jobs keep them in Secrets, and images keep an old daskstack."""

import json

import pytest

from daskstack.components import pki
from daskstack.protocol.outputs import VERSION
from daskstack.runtime.transport.discovery import find_stacks
from tests.upgrade import recorded


@pytest.mark.parametrize(
    "stored", recorded.outputs_files(), ids=lambda file: f"{file.parent.name}-{file.stem}"
)
def test_recorded_outputs_are_read(stored, tmp_path):
    document = json.loads(stored.read_text())
    document["tls"]["key"] = pki.issue("any seed", "client", "client", 2e9, 1).key
    (tmp_path / "outputs.json").write_text(json.dumps(document))

    (found,) = find_stacks(stored.stem, tmp_path / "outputs.json")

    assert (found.target, found.controller) == (document["target"], document["controller"])
    assert found.models == {name: model["address"] for name, model in document["models"].items()}
    assert found.kubernetes == document.get("kubernetes")
    assert list(found.credentials.files().values()) == [document["tls"][key] for key in ("ca", "cert", "key")]


@pytest.mark.parametrize("env", recorded.ENVIRONMENTS)
def test_every_version_of_the_format_is_recorded(env):
    versions = [json.loads(file.read_text())["version"] for file in recorded.outputs_files(env)]
    assert versions == list(range(1, VERSION + 1)), recorded.ADVICE
