"""Dashboards are exposed only when asked, and then only behind Identity-Aware Proxy."""

import json

import pytest

from daskstack.components import DaskStack, ModelCluster
from daskstack.errors import SpecError
from daskstack.plan import StackPlan
from daskstack.plan.review import review
from daskstack.spec import StackSpec
from tests.gke.stacks import stack
from tests.support.gcp_recording import record
from tests.support.gcp_validators import Validators

pytestmark = pytest.mark.filterwarnings("ignore:gcp.*has been deprecated:DeprecationWarning")

DASHBOARDS = {"domain": "dask.example.com", "viewers": ["group:ml@example.com"]}


@pytest.fixture(scope="module")
def exposed():
    def program():
        made = DaskStack("prod", stack(gke={"dashboards": DASHBOARDS}, models={"first": {}}))
        ModelCluster("later", {}, stack=made)

    return record(program)


def test_nothing_is_exposed_by_default():
    recording = record(lambda: DaskStack("prod", stack()))
    assert not recording.inputs("Ingress") and not recording.inputs("GlobalAddress")
    assert "ipBlock" not in json.dumps(recording.inputs("NetworkPolicy"))
    assert all("type" not in service.get("spec", {}) for service in recording.inputs("Service").values())


def test_every_route_leads_through_the_proxy(exposed):
    (ingress,) = exposed.inputs("Ingress").values()
    routes = {
        rule["host"]: rule["http"]["paths"][0]["backend"]["service"] for rule in ingress["spec"]["rules"]
    }
    assert sorted(routes) == ["first.dask.example.com", "later.dask.example.com"]
    for backend in routes.values():
        annotations = exposed.inputs("Service")[backend["name"]]["metadata"]["annotations"]
        config = exposed.inputs("BackendConfig")[
            json.loads(annotations["cloud.google.com/backend-config"])["default"]
        ]
        assert (backend["port"], config["spec"]["iap"]) == ({"name": "http"}, {"enabled": True})
    annotations = ingress["metadata"]["annotations"]
    assert annotations["kubernetes.io/ingress.allow-http"] == "false"
    assert annotations["kubernetes.io/ingress.global-static-ip-name"] in exposed.inputs("GlobalAddress")
    certificate = exposed.inputs("ManagedCertificate")[annotations["networking.gke.io/managed-certificates"]]
    assert certificate["spec"]["domains"] == sorted(routes)
    (policy,) = exposed.inputs("NetworkPolicy").values()
    assert [port["port"] for port in policy["spec"]["ingress"][-1]["ports"]] == [8787]


def test_viewers_get_these_hosts_alone(exposed, tmp_path):
    (grant,) = exposed.inputs("WebIamMember").values()
    assert grant["member"] == "group:ml@example.com"
    assert grant["condition"]["expression"] == 'request.host.endsWith(".dask.example.com")'
    assert Validators(tmp_path).faults(exposed.of_google()) == []


@pytest.mark.parametrize(
    ("keys", "models", "told"),
    [
        ({"viewers": ["allUsers"]}, 1, "is not a viewer"),
        ({"domain": 'x") || true'}, 1, "is not a domain"),
        ({}, 101, "Give tls_secret"),
    ],
)
def test_what_is_unsafe_or_cannot_work_is_refused(keys, models, told):
    file = stack(gke={"dashboards": DASHBOARDS | keys}, models={f"m{index}": {} for index in range(models)})
    with pytest.raises(SpecError, match=told):
        review(StackPlan("prod", "prod", StackSpec.model_validate(file)))
