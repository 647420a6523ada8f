"""A quick check of `staging` and `prod`. The full one is `tests/cluster/test_upgrade.py`."""

import json

import pytest

from daskstack.components import DaskStack
from daskstack.protocol.outputs import SECRET_KEY
from daskstack.spec import load_spec
from tests.support.gcp_recording import record
from tests.upgrade import recorded

# Google's SDK warns of its own misspelt classes when it loads.
pytestmark = pytest.mark.filterwarnings("ignore:gcp.*has been deprecated:DeprecationWarning")

# These differ from one deployment to the next.
_OWN = ("/tls/", "/kubernetes/kubeconfig")


@pytest.fixture(scope="module", params=["staging", "prod"])
def env(request):
    return request.param


@pytest.fixture(scope="module")
def declared(env):
    spec = load_spec(recorded.PROJECT / "stacks" / f"{env}.yaml")
    return record(lambda: DaskStack(env, spec), env=env)


def leaves(value, path=""):
    if not isinstance(value, dict):
        return {path: None if path.startswith(_OWN) else value}
    return {name: leaf for key in value for name, leaf in leaves(value[key], f"{path}/{key}").items()}


def test_every_recorded_resource_is_still_declared(env, declared):
    names = {(one["type"], one["urn"].split("::")[3]) for one in recorded.resources(env) if "parent" in one}
    assert len(names) > 20
    assert names - {(token, name) for token, name, *_ in declared.asked} == set(), recorded.ADVICE


def test_the_outputs_keep_their_keys_and_addresses(env, declared):
    earlier = json.loads(recorded.outputs_files(env)[-1].read_text())
    secret = declared.inputs("Secret")[f"{env}-outputs"]["stringData"]
    now = leaves(json.loads(secret["value"][SECRET_KEY]))
    assert {path: now.get(path, "gone") for path in leaves(earlier)} == leaves(earlier), recorded.ADVICE
